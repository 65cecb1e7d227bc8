"""Functions of arrays: the solves, attention and the loss."""

from cubit_jax.ops.api import Implementation, attention, delta_solve, krr_solve, resolve_implementation
from cubit_jax.ops.loss import cross_entropy, token_losses
from cubit_jax.ops.xla import SAVED

__all__ = [
    "SAVED",
    "Implementation",
    "attention",
    "cross_entropy",
    "delta_solve",
    "krr_solve",
    "resolve_implementation",
    "token_losses",
]
