"""Pretraining for Cubit, a language model whose token mixer is kernel ridge regression."""

__version__ = "0.1.0"
