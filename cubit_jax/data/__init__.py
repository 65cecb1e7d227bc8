"""Sources, tokenizers, the token store and batches."""

from cubit_jax.data.config import DataConfig
from cubit_jax.data.corpus import Corpus, corpus_tokenizer, open_corpus, read_tokens
from cubit_jax.data.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Corpus", "DataConfig", "Tokenizer", "corpus_tokenizer", "load_tokenizer", "open_corpus", "read_tokens"]
