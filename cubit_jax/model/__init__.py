"""Flax NNX modules: the mixers, the block and the language model."""

from cubit_jax.config.model import ModelConfig
from cubit_jax.model.context import Context
from cubit_jax.model.language_model import Block, LanguageModel
from cubit_jax.model.layers import linear
from cubit_jax.model.local_linear import LocalLinear
from cubit_jax.model.mixers import Attention, Cubit, DeltaFormer, register_mixer
from cubit_jax.model.roles import Role

__all__ = [
    "Attention",
    "Block",
    "Context",
    "Cubit",
    "DeltaFormer",
    "LanguageModel",
    "LocalLinear",
    "ModelConfig",
    "Role",
    "linear",
    "register_mixer",
]
