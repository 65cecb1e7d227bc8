"""Batches straight from a source.

The pieces of a corpus are dealt into logical streams. Each stream fills a band of the batch's rows as wide as its share
of the text, so a host runs only the streams whose bands meet its rows, and all streams end an epoch together.
"""

import random
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from cubit_jax.data.batches import Batch, permutation, seed_of
from cubit_jax.data.documents import Document, documents, nothing_in
from cubit_jax.data.pieces import bundles
from cubit_jax.data.sample import Streamed
from cubit_jax.data.workers import ahead, at_once
from cubit_jax.util.errors import UserError
from cubit_jax.util.progress import say

BUNDLE_BYTES = 2**17
CURSOR = 4  # Whether the stream has borrowed, pieces finished, the group's first record, the token in the group.


class Group(NamedTuple):
    """Consecutive documents of a piece, shuffled."""

    place: list[int]  # The cursor, but for the token.
    documents: list[Document]


class Stream:
    """Windows from a share of the pieces, which it reads in a new order each epoch."""

    def __init__(self, corpus: Streamed, share: list[int], seed: int, cursor: Sequence[int] | None):
        self.corpus, self.share, self.seed = corpus, share, seed
        *self.place, self.offset = cursor or (0, 0, 0, self._first_offset())
        target = min(BUNDLE_BYTES, corpus.sizes[share].sum())
        self.bundles = bundles(self._groups(*self.place), lambda group: sum(map(_weight, group.documents)), target)
        self.queue: deque[tuple[list[int], np.ndarray]] = deque()

    def _first_offset(self) -> int:
        """A single document has no order to shuffle, so the seed says where in it to begin."""
        if self.corpus.rules.shuffle_bytes and len(self.share) == 1 and self.share[0] in self.corpus.lone:
            return self.seed % int(self.corpus.sizes[self.share[0]] / 4 + 1)  # Some four bytes make a token.
        return 0

    def _groups(self, borrowed: int, turn: int, record: int) -> Iterator[Group]:
        idle, corpus = 0, self.corpus
        while True:
            share = range(len(corpus.pieces)) if borrowed else self.share
            epoch, index = divmod(turn, len(share))
            piece = corpus.pieces[share[permutation(len(share), seed_of(self.seed, epoch))(index)]]
            kept = filter(corpus.trains_on, documents(piece, corpus.source, record))
            idle += 1
            for group in bundles(kept, _weight, corpus.rules.shuffle_bytes):
                idle, place = 0, [borrowed, turn, group[0].record]
                yield Group(place, _shuffled(group, seed_of(self.seed, place)))
            turn, record = turn + 1, 0
            if idle >= 2 * len(share):  # That spans a whole epoch.
                if borrowed:
                    raise nothing_in(corpus.source)
                say(f"One stream's files of {corpus.source.label} hold no training text, so it reads all the files.")
                borrowed, turn, idle = 1, 0, 0

    def _refill(self) -> None:
        groups, corpus = next(self.bundles), self.corpus
        found = [document for group in groups for document in group.documents]
        rows = corpus.tokenizer.encode_documents([document.text for document in found])
        kept = (corpus.divide(document, row)[0] for document, row in zip(found, rows, strict=True))
        self.queue.extend((group.place, np.concatenate(list(islice(kept, len(group.documents))))) for group in groups)

    def has(self, tokens: int) -> bool:
        """Whether this many can be taken without reading."""
        return sum(len(group) for _, group in self.queue) - self.offset > tokens

    def take(self, windows: int, seq_len: int) -> np.ndarray:
        """The last token stays unread, since it is also the next window's first."""
        tokens, filled = np.empty(windows * seq_len + 1, np.int32), 0
        while True:
            if not self.queue:
                self._refill()
            self.place, group = self.queue[0]
            part = group[self.offset :][: len(tokens) - filled]
            tokens[filled : filled + len(part)] = part
            filled += len(part)
            if filled == len(tokens):
                self.offset += len(part) - 1
                return np.lib.stride_tricks.sliding_window_view(tokens, seq_len + 1)[::seq_len]
            self.queue.popleft()
            self.offset = max(self.offset - len(group), 0)


def _weight(document: Document) -> int:
    return document.size + 64


def _shuffled(group: list[Document], seed: int) -> list[Document]:
    generator = random.Random(seed)  # Python has frozen the output of its `random`, but not of its `shuffle`.
    return sorted(group, key=lambda _: generator.random())


def stream_batches(
    corpora: Sequence[Streamed],
    weights: Sequence[float],
    seq_len: int,
    size: int,
    seed: int,
    step: int,
    rows: Sequence[int],
    cursors: np.ndarray | None,
) -> Generator[Batch, None, None]:
    shares = [(i, share) for i, corpus in enumerate(corpora) for share in corpus.deal(seed_of(seed, i))]
    widths = np.cumsum(
        [0] + [weights[i] * corpora[i].sizes[share].sum() / corpora[i].sizes.sum() for i, share in shares]
    )
    edges = np.round(widths / widths[-1] * size * 2**20).astype(np.int64)  # In 2**-20 of a row.
    wanted = np.asarray(rows, np.int64)
    meets = (edges[:-1] >> 20 <= wanted[:, None]) & (wanted[:, None] << 20 < edges[1:])  # [row, stream]
    if cursors is None and step == 0:
        saved = [None] * len(shares)
    elif cursors is not None and cursors.shape == (size, len(shares) * CURSOR):
        saved = cursors.reshape(size, len(shares), CURSOR).max(axis=0).tolist()  # Rows hold 0 for other streams.
    else:
        raise UserError("The saved place does not fit this stream. Resume with the run's own data settings.")
    mine = np.flatnonzero(meets.any(axis=0)).tolist()
    streams = {s: Stream(corpora[shares[s][0]], shares[s][1], seed_of(seed, "stream", s), saved[s]) for s in mine}

    def batch(step: int) -> Batch:
        # An edge inside a row falls to either side by turns, in the golden ratio's evenly spread order.
        bounds = (edges + step * 648_055 % 2**20) >> 20
        tokens, state = np.empty((len(rows), seq_len + 1), np.int32), np.zeros((len(shares), CURSOR), np.int64)

        def fill(s: int) -> None:
            if bounds[s + 1] > bounds[s]:
                inside = (bounds[s] <= wanted) & (wanted < bounds[s + 1])
                tokens[inside] = streams[s].take(bounds[s + 1] - bounds[s], seq_len)[wanted[inside] - bounds[s]]
            state[s] = *streams[s].place, streams[s].offset

        reading = [s for s, stream in streams.items() if not stream.has((bounds[s + 1] - bounds[s]) * seq_len)]
        at_once(fill, reading)
        for s in streams.keys() - reading:
            fill(s)
        return Batch(tokens, (meets[:, :, None] * state).reshape(len(rows), state.size))

    try:
        yield from ahead(batch, count(step), 1, 8)
    finally:
        for corpus in corpora:
            corpus.skips.report()
