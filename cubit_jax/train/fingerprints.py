"""Names for a caller's own optimizer and schedule, which no config can describe."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cubit_jax.data.tokenizer import digest
from cubit_jax.model.language_model import Params
from cubit_jax.run.checkpoint import names
from cubit_jax.train.step import Trainer


def custom_fingerprints(trainer: Trainer) -> dict[str, str]:
    """By the config key that each of a caller's functions stands in for. They tell runs apart in a comparison.

    An optimizer's is that of its state's layout, a hyphen, and that of its program.
    """
    found = {}
    if trainer.custom.optimizer:
        update = optax.with_extra_args_support(trainer.custom.optimizer).update

        def program(params: Params) -> Any:
            extras = {"value": jnp.zeros(()), "grad": params, "value_fn": optax.tree.norm}
            return update(params, trainer.optimizer.init(params), params, **extras)

        state = [(x.shape, str(x.dtype)) for x in jax.tree.leaves(trainer.shapes.optimizer)]
        code = jax.jit(program).lower(trainer.model.params()).as_text()
        found["optimizer.name"] = f"{digest(names(trainer.shapes.optimizer), state)[:6]}-{digest(code)[:6]}"
    if trainer.custom.schedule:
        steps = np.linspace(1, trainer.config.train.steps, 16).astype(np.int32)
        rates = [f"{float(trainer.custom.schedule(step)):.4g}" for step in steps]
        found["optimizer.learning_rate"] = digest(rates)[:8]
    return found
