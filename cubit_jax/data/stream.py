"""Batches straight from a source.

The pieces of a corpus are dealt into logical streams. Each stream fills a band of the batch's rows as wide as its share
of the text, so a host runs only the streams whose bands meet its rows, and all streams end an epoch together.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from itertools import count
from typing import Any

import numpy as np

from cubit_jax.config.data import Source
from cubit_jax.data import split
from cubit_jax.data.batches import Batch, permutation, seed_of
from cubit_jax.data.files import Piece
from cubit_jax.data.sources import Document, Skips, bundles, documents, nothing_in
from cubit_jax.data.tokenizer import Tokenizer, digest
from cubit_jax.data.workers import ahead, at_once
from cubit_jax.util.errors import UserError
from cubit_jax.util.progress import say

SAMPLE_BYTES = 10**8  # Text read on opening, to find validation documents.
SAMPLERS = 16
BUNDLE_BYTES = 2**17
CURSOR = 4  # Whether the stream has borrowed, pieces finished, the record in the piece, the token in the document.


class Streamed:
    """A source, with the validation documents found in a fixed sample of it."""

    def __init__(self, source: Source, pieces: list[Piece], tokenizer: Tokenizer, streams: int):
        self.source, self.pieces, self.tokenizer, self.streams = source, pieces, tokenizer, streams
        self.skips, self.threshold = Skips(), split.threshold(source.validation_fraction)
        order = sorted(range(len(pieces)), key=seed_of)
        lanes = [order[lane::SAMPLERS] for lane in range(min(SAMPLERS, len(order)))]
        samples = at_once(lambda lane: self._sample(lane, SAMPLE_BYTES // len(lanes)), lanes)
        sample = [item for found, _ in samples for item in found]
        if not sample:
            raise nothing_in(source)
        keys, sizes = np.array([(document.key, document.size) for _, document in sample]).T
        mask = split.held_out(keys, sizes, source.validation_fraction)
        self.exceptions = set(keys[mask != (keys < self.threshold)].tolist())
        held = {document.key: document.text for (_, document), out in zip(sample, mask, strict=True) if out}
        self.held = [held[key] for key in sorted(held)]
        # Training text in each piece: counted where the sample read it whole, and elsewhere estimated.
        whole = [index for _, finished in samples for index in finished]
        counted = np.bincount([index for index, _ in sample], sizes * ~mask, len(pieces))
        self.sizes = np.array([piece.size * piece.expansion for piece in pieces], float)
        self.sizes *= counted[whole].sum() / self.sizes[whole].sum() if counted[whole].any() else 1
        self.sizes[whole] = counted[whole]
        self.fingerprint = digest(
            [(piece.size, piece.start) for piece in pieces],
            keys.tolist(),
            self.threshold,
            streams,
            tokenizer.fingerprint,
        )

    def _sample(self, lane: list[int], budget: int) -> tuple[list[tuple[int, Document]], list[int]]:
        found: list[tuple[int, Document]] = []
        for finished, index in enumerate(lane):
            for document in documents(self.pieces[index], self.source):
                if budget <= 0:
                    return found, lane[:finished]
                if not document.problem:
                    found.append((index, document))
                    budget -= document.size + 256
        return found, lane

    def trains_on(self, document: Document) -> bool:
        return self.skips.keep(document) and (document.key < self.threshold) == (document.key in self.exceptions)

    def validation(self, limit: int) -> np.ndarray:
        rows = self.tokenizer.encode(self.held)
        lengths = split.shares(np.array([len(row) + 1 for row in rows], int), limit)
        return split.join([row[: n - 1] for row, n in zip(rows, lengths, strict=True) if n], self.tokenizer.eot)

    def deal(self, seed: int) -> list[list[int]]:
        order = sorted(np.flatnonzero(self.sizes).tolist(), key=lambda index: seed_of(seed, index))
        return [order[stream :: self.streams] for stream in range(min(self.streams, len(order)))]


class Stream:
    """Windows from a share of the pieces, which it reads in a new order each epoch."""

    def __init__(self, corpus: Streamed, share: list[int], seed: int, cursor: Sequence[int]):
        self.corpus, self.share, self.seed = corpus, share, seed
        *self.place, self.offset = cursor
        self.reader = self._documents(*self.place)
        self.bundles = bundles(
            self.reader, lambda item: len(item[1]) + 64, min(BUNDLE_BYTES, corpus.sizes[share].sum())
        )
        self.queue: deque[tuple[list[int], np.ndarray]] = deque()

    def _documents(self, borrowed: int, turn: int, record: int) -> Generator[tuple[list[int], str], None, None]:
        idle, corpus = 0, self.corpus
        while True:
            share = range(len(corpus.pieces)) if borrowed else self.share
            epoch, index = divmod(turn, len(share))
            order = permutation(len(share), seed_of(self.seed, epoch))
            idle += 1
            for document in filter(
                corpus.trains_on, documents(corpus.pieces[share[order(index)]], corpus.source, record)
            ):
                idle = 0
                yield [borrowed, turn, document.record], document.text
            turn, record = turn + 1, 0
            if idle >= 2 * len(share):  # That spans a whole epoch.
                if borrowed:
                    raise nothing_in(corpus.source)
                say(f"One stream's files of {corpus.source.label} hold no training text, so it reads all the files.")
                borrowed, turn, idle = 1, 0, 0

    def take(self, windows: int, seq_len: int) -> np.ndarray:
        """The last token stays unread, since it is also the next window's first."""
        tokens, filled = np.empty(windows * seq_len + 1, np.int32), 0
        while True:
            if not self.queue:
                places, texts = zip(*next(self.bundles), strict=True)
                self.queue.extend(zip(places, self.corpus.tokenizer.encode(texts), strict=True))
            self.place, document = self.queue[0]
            if self.offset == 0:  # Offsets count the end-of-text token before the document.
                tokens[filled], filled, self.offset = self.corpus.tokenizer.eot, filled + 1, 1
            part = document[self.offset - 1 :][: len(tokens) - filled]
            tokens[filled : filled + len(part)] = part
            filled += len(part)
            if filled == len(tokens):
                self.offset += len(part) - 1
                return tokens[np.arange(windows)[:, None] * seq_len + np.arange(seq_len + 1)]
            self.queue.popleft()
            self.offset = 0


def stream_batches(
    corpora: Sequence[Streamed],
    weights: Sequence[float],
    seq_len: int,
    size: int,
    seed: int,
    step: int,
    rows: Sequence[int],
    cursors: np.ndarray | None,
    interrupted: Callable[[], Any],
) -> Generator[Batch, None, None]:
    shares = [(i, share) for i, corpus in enumerate(corpora) for share in corpus.deal(seed_of(seed, i))]
    widths = np.cumsum(
        [0] + [weights[i] * corpora[i].sizes[share].sum() / corpora[i].sizes.sum() for i, share in shares]
    )
    edges = np.round(widths / widths[-1] * size * 2**20).astype(np.int64)  # In 2**-20 of a row.
    wanted = np.asarray(rows, np.int64)
    meets = (edges[:-1] >> 20 <= wanted[:, None]) & (wanted[:, None] << 20 < edges[1:])  # [row, stream]
    if cursors is None and step == 0:
        cursors = np.zeros((size, len(shares) * CURSOR), np.int64)
    if cursors is None or cursors.shape != (size, len(shares) * CURSOR):
        raise UserError("The saved place does not fit this stream. Resume with the run's own data settings.")
    saved = cursors.reshape(size, len(shares), CURSOR).max(axis=0).tolist()  # Rows hold 0 for other streams.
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

        at_once(fill, streams)
        return Batch(tokens, (meets[:, :, None] * state).reshape(len(rows), state.size))

    try:
        yield from ahead(batch, count(step), 1, 8, interrupted)
    finally:
        for corpus in corpora:
            corpus.skips.report()
