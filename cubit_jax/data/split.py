"""Which documents are held out for validation, and which of their tokens are scored."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

SMALL = 500_000  # A corpus whose share would fall below this holds out up to five times its share.


def threshold(fraction: float) -> int:
    """Documents whose hash is below this are held out."""
    return int(fraction * 2**63)


def wanted(total: int, fraction: float) -> int:
    """The least that is worth holding out."""
    return int(min(5 * fraction * total, SMALL))


def held_out(keys: np.ndarray, sizes: np.ndarray, fraction: float) -> np.ndarray:
    """A mask of the documents with the lowest hashes: enough to score, and never more than half of the text."""
    distinct, inverse = np.unique(keys, return_inverse=True)
    weights, total = np.bincount(inverse, sizes), int(sizes.sum())
    mask, held, enough = np.zeros(len(distinct), bool), 0, wanted(total, fraction)
    for index, key in enumerate(distinct):
        if key >= threshold(fraction) and (held > enough or not fraction):
            break
        if held + weights[index] <= total / 2:
            mask[index] = True
            held += int(weights[index])
    return mask[inverse]


def shares(lengths: np.ndarray, limit: int) -> np.ndarray:
    """How many tokens to take from the start of each document: `limit` in all, from 16 documents or more."""
    cap = bisect_left(range(limit), limit, lo=limit // 16, key=lambda cap: np.minimum(lengths, cap).sum())
    return np.diff(np.minimum(np.minimum(lengths, cap).cumsum(), limit), prepend=0)


def join(documents: Sequence[np.ndarray], eot: int, dtype: np.dtype | type = np.int32) -> np.ndarray:
    """The token stream: each document after an end-of-text token."""
    parts = [part for document in documents for part in (np.array([eot]), document)]
    return np.concatenate(parts or [np.empty(0)], dtype=dtype, casting="unsafe")
