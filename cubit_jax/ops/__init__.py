"""Functions of arrays: the solves, attention and the loss."""

from cubit_jax.config.model import Implementation
from cubit_jax.ops.api import attention, delta_solve, krr_solve
from cubit_jax.ops.common import SAVED
from cubit_jax.ops.loss import cross_entropy, token_losses

__all__ = ["SAVED", "Implementation", "attention", "cross_entropy", "delta_solve", "krr_solve", "token_losses"]
