"""AdamW or Muon, and the learning rate's schedule."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cubit_jax.config.schema import OptimizerConfig
from cubit_jax.model.language_model import Params


class Custom(NamedTuple):
    """What a caller of `train` gives in place of the config's."""

    optimizer: optax.GradientTransformation | None = None
    schedule: optax.Schedule | None = None


def schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """From a step, counted from 1, to its rate. It rises linearly, and its decay ends on the last step."""
    peak = config.learning_rate
    if config.schedule == "cosine":
        rise = max(round(config.warmup * steps), 1)
        return optax.warmup_cosine_decay_schedule(0, peak, rise, max(steps, rise + 1), config.final_rate * peak)
    held = config.last_undecayed(steps)

    def rate(step: Any) -> jax.Array:
        decayed = jnp.clip((step - held) / max(steps - held, 1), 0, 1)
        return peak * jnp.minimum(step / config.warmup_steps, 1) * (1 - (1 - config.final_rate) * decayed)

    return rate


def optimizer(config: OptimizerConfig, roles: Params) -> optax.GradientTransformation:
    """Updates for a rate of 1. The step scales them, so that skipping one does not shift the schedule."""

    def matrix_axes(path: Any, _: Any) -> Any:
        suits = dict(jax.tree.leaves_with_path(roles))[path].suits_muon
        return optax.contrib.MuonDimensionNumbers(1, 2) if suits else None  # Axis 0 is the layers.

    if config.name == "adamw":
        direction = optax.adam(1.0, config.beta1, config.beta2)
    else:
        direction = optax.contrib.muon(
            1.0,
            adam_b1=config.beta1,
            adam_b2=config.beta2,
            consistent_rms=0.2,  # AdamW's usual size of update, so that one rate serves both.
            muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(matrix_axes, params),
        )
    decay = optax.add_decayed_weights(-config.weight_decay, jax.tree.map(lambda role: role.decays, roles))
    return optax.chain(optax.clip_by_global_norm(config.clip), direction, decay)
