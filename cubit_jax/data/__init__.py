"""Sources, tokenizers, the token store and batches."""
