"""Turns trained attention layers into Cubit layers that compute nearly the same.

With a ridge λ that outweighs P, and a rescale of 1 + λ, the solve returns nearly V.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from cubit_jax.config.model import ModelConfig
from cubit_jax.model.language_model import Params
from cubit_jax.model.stacks import row

RIDGE = 5.0  # The least whole one that keeps SmolLM2-135M's loss within 0.02. See benchmarks/from_attention.py.


def applies(old: ModelConfig, new: ModelConfig) -> bool:
    return old.mixers == ("attention",) and "cubit" in new.mixers and set(new.mixers) <= {"attention", "cubit"}


def starting_ridge(config: ModelConfig) -> float:
    """The default of `model.ridge` suits only new weights."""
    return RIDGE if config.ridge == ModelConfig.ridge else config.ridge


def as_cubit(config: ModelConfig) -> ModelConfig:
    """The Cubit model that is nearest to an attention model. It solves with the keys, so it has no new projection."""
    return replace(config, mixer="cubit", reference="key", ridge=RIDGE)


def converted(params: Params, config: ModelConfig) -> Params:
    """An attention model's weights, as those of `config`."""
    stacks = {}
    for name in config.mixers:
        blocks = params["blocks"] if len(config.mixers) == 1 else row(params["blocks"], config.places(name))
        stacks[name] = blocks | {"mixer": _cubit(blocks["mixer"], config)} if name == "cubit" else blocks
    return params | {"blocks": stacks if len(stacks) > 1 else stacks["cubit"]}


def _cubit(mixer: Params, config: ModelConfig) -> Params:
    ridge, layers = starting_ridge(config), len(mixer["q"]["kernel"])

    def logarithm(value: float) -> jax.Array:
        return jnp.log(jnp.full((layers, config.key_heads), value, jnp.float32))

    mixer = mixer | {"log_scale": logarithm(1), "log_ridge": logarithm(ridge)}
    if config.reference == "separate":
        mixer["r"] = {"kernel": mixer["k"]["kernel"]}
    if not config.lrr:
        return mixer | {"v": jax.tree.map(lambda x: (1 + ridge) * x, mixer["v"])}
    gain = (1 + ridge) / (config.lrr_lower + config.lrr_range / 2)  # The rescale starts in the middle of its range.
    bounds = {"log_lower": logarithm(gain * config.lrr_lower), "log_range": logarithm(gain * config.lrr_range)}
    return mixer | bounds | {"rescale": {"kernel": jnp.zeros((layers, config.width, config.key_heads), jnp.float32)}}
