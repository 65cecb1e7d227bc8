"""A corpus that is streamed, and what a fixed sample shows of it: its size and its validation set."""

from typing import NamedTuple

import numpy as np

from cubit_jax.config.data import Source
from cubit_jax.data import split
from cubit_jax.data.batches import seed_of
from cubit_jax.data.checksums import content_digest
from cubit_jax.data.contents import Contents
from cubit_jax.data.documents import Document, Skips, documents, nothing_in
from cubit_jax.data.pieces import Piece, split_files
from cubit_jax.data.rules import Rules
from cubit_jax.data.tokenizer import Tokenizer, digest
from cubit_jax.data.workers import at_once

LANES = 16
MOST_HELD = 0.25  # Of the sample.


class Sample(NamedTuple):
    documents: list[Document]
    pieces: list[int]  # The one that each document is in.
    whole: list[int]  # The pieces that were read to the end.


class Streamed:
    def __init__(self, source: Source, contents: Contents, tokenizer: Tokenizer, streams: int, rules: Rules):
        self.source, self.tokenizer, self.streams, self.rules = source, tokenizer, streams, rules
        self.pieces, self.skips = split_files(contents.training), Skips()
        sample = _sample(self.pieces, source, rules.sample_bytes)
        if not sample.documents:
            raise nothing_in(source)
        keys, sizes = np.array([(document.key, document.size) for document in sample.documents]).T
        self.bytes = _estimate(self.pieces, sample)
        self.threshold = split.threshold(source.validation_fraction) if rules.by_hash else 0
        if contents.validation:
            candidates = _sample(split_files(contents.validation), source, rules.sample_bytes).documents
            self.shares = {document.key: 1.0 for document in candidates}
        else:
            candidates, self.shares = sample.documents, self._draw(keys, sizes)
        held = {document.key: document for document in candidates if self.share(document)}
        self.held = [held[key] for key in sorted(held)]
        kept = sizes * (1 - np.array([self.share(document) for document in sample.documents]))
        self.bytes -= sizes.sum() - kept.sum()
        self.sizes = _sizes(self.pieces, sample, kept)
        if not self.sizes.any():
            raise nothing_in(source)
        counts = np.bincount(sample.pieces, minlength=len(self.pieces))
        self.lone = {index for index in sample.whole if counts[index] == 1}  # Pieces of one document.
        self.first = next((document for document in sample.documents if self.share(document) < 1), sample.documents[0])
        self.excerpt = "".join(document.text[:2000] for document in sample.documents[:: len(keys) // 100 + 1])
        layout, more = [(piece.size, piece.start) for piece in self.pieces], list(rules.salt)
        if rules.checked_bytes:
            more.append({"held": sorted(held), "content": content_digest(contents.files, rules.checked_bytes)})
        self.fingerprint = digest(layout, keys.tolist(), self.threshold, streams, tokenizer.fingerprint, *more)

    def _draw(self, keys: np.ndarray, sizes: np.ndarray) -> dict[int, float]:
        """The sample gives the share of the whole corpus, as far as it can, unless hashes take theirs everywhere."""
        fraction, seen = self.source.validation_fraction, int(sizes.sum())
        total = seen if self.rules.by_hash or not fraction else min(self.bytes, seen * MOST_HELD / fraction)
        shares = split.held_shares(keys, sizes, total, fraction, self.rules)
        exceptions = shares != (keys < self.threshold)
        return dict(zip(keys[exceptions].tolist(), shares[exceptions].tolist(), strict=True))

    def share(self, document: Document) -> float:
        """How much of a document is held out."""
        return self.shares.get(document.key, float(document.key < self.threshold))

    def trains_on(self, document: Document) -> bool:
        return self.skips.keep(document) and self.share(document) < 1

    def divide(self, document: Document, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A document's tokens, with its end-of-text token, as those to train on and those held out."""
        tokens = split.join([row], self.tokenizer.eot)
        if not (share := self.share(document)):
            return tokens, tokens[:0]
        (start,), (length,) = split.middle(np.array([len(tokens)]), np.array([share]))
        kept = np.delete(tokens, slice(start, start + length))
        kept[start : start + 1] = self.tokenizer.eot
        return kept, tokens[start : start + length]

    def validation(self, limit: int) -> np.ndarray:
        rows = self.tokenizer.encode_documents([document.text for document in self.held])
        passages = [self.divide(document, row)[1] for document, row in zip(self.held, rows, strict=True)]
        lengths = split.scored_lengths(np.array([len(passage) for passage in passages], int), limit)
        scored = [passage[:length] for passage, length in zip(passages, lengths, strict=True) if length]
        return split.join_passages(scored, self.tokenizer.eot, limit)

    def tokens_in(self, size: float) -> int:
        """An estimate to three figures, for this many bytes of the corpus."""
        tokens = size * len(self.tokenizer.encode([self.excerpt])[0]) / len(self.excerpt.encode())
        return int(float(f"{tokens:.3g}"))

    def deal(self, seed: int) -> list[list[int]]:
        order = sorted(np.flatnonzero(self.sizes).tolist(), key=lambda index: seed_of(seed, index))
        return [order[stream :: self.streams] for stream in range(min(self.streams, len(order)))]


def _sample(pieces: list[Piece], source: Source, budget: int) -> Sample:
    """The first documents of pieces from all over the corpus."""
    order = sorted(range(len(pieces)), key=seed_of)
    lanes = [order[lane::LANES] for lane in range(min(LANES, len(order)))]

    def read(lane: list[int]) -> Sample:
        found, left = Sample([], [], []), budget // len(lanes)
        for index in lane:
            for document in documents(pieces[index], source):
                if left <= 0:
                    return found
                if not document.problem:
                    found.documents.append(document)
                    found.pieces.append(index)
                    left -= document.size + 256
            found.whole.append(index)
        return found

    sample = Sample([], [], [])
    for found in at_once(read, lanes):
        for whole, part in zip(sample, found, strict=True):
            whole.extend(part)  # type: ignore[attr-defined]
    return sample


def _estimate(pieces: list[Piece], sample: Sample) -> float:
    """The bytes of text in all the pieces."""
    done = {index: document.done for index, document in zip(sample.pieces, sample.documents, strict=True)}
    done |= {index: pieces[index].size for index in sample.whole}
    read = sum(size * pieces[index].expansion for index, size in done.items())
    total = sum(piece.size * piece.expansion for piece in pieces)
    return sum(document.size for document in sample.documents) * max(total / max(read, 1), 1)


def _sizes(pieces: list[Piece], sample: Sample, kept: np.ndarray) -> np.ndarray:
    """The training text in each piece: counted where the sample read it whole, and elsewhere estimated."""
    counted, whole = np.bincount(sample.pieces, kept, len(pieces)), sample.whole
    sizes = np.array([piece.size * piece.expansion for piece in pieces], float)
    sizes *= counted[whole].sum() / sizes[whole].sum() if counted[whole].any() else 1
    sizes[whole] = counted[whole]
    return sizes
