"""Flax NNX modules: the mixers, the block and the language model."""

from cubit_jax.model.config import ModelConfig
from cubit_jax.model.context import Context
from cubit_jax.model.language_model import Block, LanguageModel
from cubit_jax.model.mixers import Attention, Cubit, DeltaFormer

__all__ = ["Attention", "Block", "Context", "Cubit", "DeltaFormer", "LanguageModel", "ModelConfig"]
