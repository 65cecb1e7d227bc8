"""Hugging Face models, brought in."""
