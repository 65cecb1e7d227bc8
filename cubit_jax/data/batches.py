"""Batches from stores: each a function of the seed and the step alone."""

import os
from collections.abc import Callable, Generator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from cubit_jax.data.store import Store
from cubit_jax.data.tokenizer import digest
from cubit_jax.data.workers import ahead


class Batch(NamedTuple):
    tokens: np.ndarray  # int32 [rows, seq_len + 1]
    cursors: np.ndarray  # int64 [rows, K]: where each row's streams stand after this batch. K is 0 for stores.


def seed_of(*values: Any) -> int:
    """Grain adds the epoch to the seed, so that seed 0 would go on as seed 1 began. A hash keeps them apart."""
    return int(digest(*values)[:8], 16)


@lru_cache(maxsize=64)
def permutation(length: int, seed: int) -> Callable[[int], int]:
    """Of range(length), in bounded memory."""
    if length <= 2**16:  # Grain takes 2**16 / length tries for each entry.
        return np.random.RandomState(seed).permutation(length).item  # The generator whose output NumPy has frozen.
    import grain

    # At a length of 4**k + 1, Grain repeats one entry and drops another. So shuffle an even length, and skip the spare.
    order: Any = grain.MapDataset.range(length + length % 2).shuffle(seed=seed)
    return lambda index: entry if (entry := order[index]) < length else order[length]


def windows_taken(weights: Sequence[float], total: int) -> list[int]:
    """Each corpus's part of the first `total` windows. No part shrinks as the total grows."""
    exact, counts = [Fraction(str(weight)) for weight in weights], []
    for index, weight in enumerate(exact):
        counts.append(int(total * weight / sum(exact[index:])))
        total -= counts[-1]
    return counts


def store_batches(
    stores: Sequence[Store],
    weights: Sequence[float],
    seq_len: int,
    size: int,
    seed: int,
    step: int,
    rows: Sequence[int],
) -> Generator[Batch, None, None]:
    def batch(step: int) -> Batch:
        before, after = windows_taken(weights, step * size), windows_taken(weights, (step + 1) * size)
        slots = [(corpus, index) for corpus in range(len(stores)) for index in range(before[corpus], after[corpus])]
        tokens, orders = np.empty((len(rows), seq_len + 1), np.int32), {}
        for out, row in zip(tokens, rows, strict=True):
            corpus, index = slots[row]
            windows = (stores[corpus].tokens - 1) // seq_len
            epoch, index = divmod(index, windows)
            if (corpus, epoch) not in orders:
                orders[corpus, epoch] = permutation(windows, seed_of(seed, corpus, epoch))
            start = orders[corpus, epoch](index) * seq_len
            out[:] = stores[corpus].training(start, start + seq_len + 1)
        return Batch(tokens, np.empty((len(rows), 0), np.int64))

    # Threads hide the wait for a disk or a network. They add no speed otherwise.
    threads = min((os.cpu_count() or 1) // 4 + 1, 8) if all(store.shards[0].file.local for store in stores) else 32
    return ahead(batch, count(step), threads, threads + 4)
