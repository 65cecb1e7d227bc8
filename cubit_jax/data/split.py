"""Which text is held out for validation, and which of its tokens are scored."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from cubit_jax.data.rules import Rules

SHORTEST = 1024  # A shorter passage is cut only from a corpus so small that this is over a twentieth of it.


def threshold(fraction: float) -> int:
    """The hash below which this fraction of documents falls."""
    return int(fraction * 2**63)


def wanted(total: float, fraction: float, rules: Rules) -> int:
    """How much to hold out of `total`."""
    return int(min(rules.multiple * fraction * total, rules.most))


def held_shares(keys: np.ndarray, sizes: np.ndarray, total: float, fraction: float, rules: Rules) -> np.ndarray:
    """The share of each document to hold out, from a corpus of `total` bytes: 0, 1, or a passage's share.

    Documents are taken in order of hash until there is enough, and never more than half of the text.
    """
    distinct, inverse = np.unique(keys, return_inverse=True)
    weights, shares = np.bincount(inverse, sizes), np.zeros(len(distinct))
    if not fraction:
        return shares[inverse]
    certain, enough = threshold(fraction) if rules.by_hash else 0, wanted(total, fraction, rules)
    passage, held = _passage(weights, enough, total, rules.passages), 0.0
    for index, (key, weight) in enumerate(zip(distinct, weights, strict=True)):
        if key >= certain and held > enough:
            break
        taken = weight if weight <= 2 * passage else passage
        if held + taken <= total / 2:
            shares[index], held = taken / weight, held + taken
    return shares[inverse]


def _passage(weights: np.ndarray, enough: int, total: float, passages: int) -> float:
    """The bytes to cut from a long document: more than its even part if the long documents are few."""
    if not passages:
        return np.inf
    least = max(enough // passages + 1, int(min(SHORTEST, total / 20)))
    return _cap(weights, enough + 1, least)


def _cap(lengths: np.ndarray, total: int, least: int) -> int:
    """The lowest cap on each length, from `least` up, under which they still add up to `total`."""
    return bisect_left(range(max(total, least)), total, lo=least, key=lambda cap: np.minimum(lengths, cap).sum())


def middle(lengths: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and length of the tokens held out of each document. Its ends often hold notices that others repeat."""
    held = np.ceil(lengths * shares).astype(np.int64)
    return (lengths - held + 1) // 2, held


def scored_lengths(lengths: np.ndarray, limit: int) -> np.ndarray:
    """How many tokens to take from the start of each document: `limit` in all, from 16 documents or more."""
    return np.diff(np.minimum(np.minimum(lengths, _cap(lengths, limit, limit // 16)).cumsum(), limit), prepend=0)


def join(documents: Sequence[np.ndarray], eot: int, dtype: np.dtype | type = np.int32) -> np.ndarray:
    """The token stream: each document after an end-of-text token."""
    mark = np.array([eot], np.int32)
    parts = [part for document in documents for part in (mark, document)]
    return np.concatenate(parts or [np.empty(0)], dtype=dtype, casting="unsafe")


def join_passages(passages: Sequence[np.ndarray], eot: int, limit: int) -> np.ndarray:
    """The stream that is scored. A passage from within a document starts a segment too."""
    return join([passage[1:] if passage[0] == eot else passage for passage in passages], eot)[:limit]
