"""The training step, the optimizer, the loop and the plan."""

from cubit_jax.train.job import train

__all__ = ["train"]
