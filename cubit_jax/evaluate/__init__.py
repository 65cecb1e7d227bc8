"""Perplexity by length, zero-shot tasks and comparison of runs."""
