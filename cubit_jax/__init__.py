"""Pretraining for Cubit, a language model whose token mixer is kernel ridge regression."""

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cubit_jax.config.schema import Config
    from cubit_jax.run.weights import Trained

__version__ = "0.1.0"


def load(path: str | PathLike[str], step: int | None = None) -> "Trained":
    """The model, tokenizer and config of a run folder or an export."""
    from cubit_jax.run import weights  # Here, so that importing the package does not import JAX.

    return weights.load(path, step)


def load_config(name: str, overrides: Sequence[str] = ()) -> "Config":
    """Presets or YAML files joined by `+`, and then `key=value` overrides, as on the command line."""
    from cubit_jax.config import schema  # Here, so that the model can be imported without pydantic.

    return schema.load_config(name, overrides)
