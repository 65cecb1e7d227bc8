"""The one place that calls the `tokenizers` library, whose interface changed at version 1.0.

Version 1 is some thirty times as fast. transformers pins an earlier one, so both are served, with the same ids.
"""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import tokenizers

COMPILES = not tokenizers.__version__.startswith("0.")
CUT = re.compile(r"(?<=[A-Za-z]) (?=[A-Za-z])")
CUT_EVERY = 2**16


class _Compiled:
    """`tokenizers` from 1.0 on. To encode a special token is, in the library's words, to read it as ordinary text."""

    def __init__(self, definition: str):
        self.library = tokenizers.Tokenizer.from_str(definition).compile()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self.library.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
        return [np.from_dlpack(row.ids_dlpack).astype(np.int32) for row in encoded]

    def encode_marked(self, text: str, framed: bool) -> list[int]:
        """A special token that is spelled out is that token. If `framed`, the post-processor adds its own."""
        return list(self.library.encode(text, add_special_tokens=framed, encode_special_tokens=False).ids)


class _Earlier:
    """`tokenizers` before 1.0. It spends one core and some 100 bytes a character on a text, so books are cut up."""

    def __init__(self, definition: str):
        self.library = tokenizers.Tokenizer.from_str(definition)
        self.library.encode_special_tokens = True
        self.cuts, self._definition = self._splits_at_spaces(), definition

    @cached_property
    def _marking(self) -> Any:
        return tokenizers.Tokenizer.from_str(self._definition)

    def encode_marked(self, text: str, framed: bool) -> list[int]:
        return self._marking.encode(text, add_special_tokens=framed).ids

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        parts = [list(_cut(text)) if self.cuts else [text] for text in texts]
        encoded = self.library.encode_batch_fast(list(chain.from_iterable(parts)), add_special_tokens=False)
        arrays = (np.fromiter(part.ids, np.int32, len(part)) for part in encoded)
        return [next(arrays) if len(own) == 1 else np.concatenate(list(islice(arrays, len(own)))) for own in parts]

    def _splits_at_spaces(self) -> bool:
        """Whether cutting a text before a space between two letters leaves its tokens as they were."""
        words, normalizer = self.library.pre_tokenizer, self.library.normalizer
        if words is None or not isinstance(normalizer, tokenizers.normalizers.NFC | None):
            return False
        added = [token for token in self.library.get_added_tokens_decoder().values() if not token.special]
        whole, left, right = ([word for word, _ in words.pre_tokenize_str(text)] for text in ("a b", "a", " b"))
        return whole == left + right and not any(
            token.rstrip or re.search("[A-Za-z] | [A-Za-z]", token.content) for token in added
        )


def _cut(text: str) -> Iterator[str]:
    start = 0
    while match := CUT.search(text, start + CUT_EVERY):
        yield text[start : match.start()]
        start = match.start()
    yield text[start:]


def encoder(definition: str) -> _Compiled | _Earlier:
    """From the text of a tokenizer.json. Its `library` has `encode`, `decode` and `get_vocab` in either version."""
    return _Compiled(definition) if COMPILES else _Earlier(definition)


def limit_threads(threads: int) -> None:
    """Call this before the first text is encoded."""
    if COMPILES:
        tokenizers.set_max_threads(threads)
    else:
        os.environ["RAYON_NUM_THREADS"] = str(threads)
