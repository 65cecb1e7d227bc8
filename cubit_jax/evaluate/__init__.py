"""Perplexity by length, zero-shot tasks and generation."""
