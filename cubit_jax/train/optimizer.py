"""AdamW or Muon, and the learning rate's schedule."""

from typing import Any

import jax
import optax

from cubit_jax.config import OptimizerConfig
from cubit_jax.train.mesh import leaf_names


def schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """From a step, counted from 1, to its rate: a linear rise, then a cosine that ends on the last step."""
    peak, rise = config.learning_rate, max(round(config.warmup * steps), 1)
    return optax.warmup_cosine_decay_schedule(0, peak, rise, max(steps, rise + 1), config.final_rate * peak)


def optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    """Updates for a rate of 1. The step scales them, so that skipping one does not shift the schedule."""

    def decays(path: Any, _: Any) -> bool:
        return leaf_names(path)[-1] in ("kernel", "embedding", "head")

    def matrix_axes(path: Any, _: Any) -> Any:
        *rest, name = leaf_names(path)
        gate = rest[-1:] in (["rescale"], ["beta"])  # One output a head: vectors side by side, not a matrix.
        return optax.contrib.MuonDimensionNumbers(1, 2) if name == "kernel" and not gate else None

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
    decay = optax.add_decayed_weights(-config.weight_decay, lambda params: jax.tree.map_with_path(decays, params))
    return optax.chain(optax.clip_by_global_norm(config.clip), direction, decay)
