"""The training step, the optimizer, the loop and the plan."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cubit_jax.train.job import train

__all__ = ["train"]


def __getattr__(name: str) -> Any:
    """`train` loads late, so that `cubit check` can take steps without the libraries for data and checkpoints."""
    if name != "train":
        raise AttributeError(name)
    from cubit_jax.train.job import train

    return train
