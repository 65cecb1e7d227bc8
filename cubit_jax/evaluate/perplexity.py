"""Perplexity by length. Every length scores the same targets, so that the figures can be compared."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from cubit_jax.data.corpus import read_tokens
from cubit_jax.parallel.cluster import is_leader
from cubit_jax.parallel.scoring import score
from cubit_jax.run.files import is_run, resolve
from cubit_jax.run.folder import Run
from cubit_jax.run.results import keep
from cubit_jax.run.weights import Trained
from cubit_jax.util.errors import UserError
from cubit_jax.util.progress import progress

LONGEST = 1 << 20
BLOCKS = 32  # Neighbouring losses are correlated, so the standard error is taken over this many runs of targets.


@dataclass(frozen=True)
class Perplexity:
    length: int
    loss: float  # Nats a token.
    perplexity: float
    bits_per_byte: float | None
    tokens: int
    mean_context: float  # Tokens that a target could really see, counting one window for each layer.
    standard_error: float | None  # Of the loss.
    by_position: list[dict[str, float]]  # The loss and tokens of the window's targets `first` to `last`, from 1.
    by_corpus: dict[str, dict[str, float]]  # The loss, perplexity and tokens of each corpus of a mixture.


class Stream(NamedTuple):
    tokens: np.ndarray
    ends: dict[str, int]  # Where each corpus of a mixture ends. It is empty for a single corpus.


def read_stream(
    trained: Trained, run: str | PathLike[str], data: str | None, max_tokens: int | None, text_field: str | None = None
) -> Stream:
    """All of `data` in order, or else the run's validation documents, cut to `max_tokens` targets."""
    limit = None if max_tokens is None else max_tokens + 1
    if data is not None:
        tokens = read_tokens(data, trained.tokenizer, trained.config.data, limit, text_field)
        closed = len(tokens) != limit and tokens[-1] in trained.tokenizer.closing  # No model is scored on the last end.
        parts = {data: tokens[:-1] if closed else tokens}
    else:
        parts = Run.open(run).validation() if is_run(resolve(run)) else {}
    if sum(map(len, parts.values())) < 2:
        raise UserError(f"{data} has no text" if data else f"{run} has no validation documents: give --data")
    if limit and limit < 2 * len(parts):
        raise UserError(f"--max-tokens {max_tokens} is too few to score each of {len(parts)} corpora")
    sizes = _even_shares({name: len(part) for name, part in parts.items()}, limit)
    ends = dict(zip(parts, accumulate(sizes[name] for name in parts), strict=True)) if len(parts) > 1 else {}
    return Stream(np.concatenate([part[: sizes[name]] for name, part in parts.items()]), ends)


def _even_shares(sizes: dict[str, int], limit: int | None) -> dict[str, int]:
    """`limit` in all. What a short one cannot use goes to the others."""
    shares, left = dict[str, int](), limit or sum(sizes.values())
    for name in sorted(sizes, key=sizes.__getitem__):
        shares[name] = min(sizes[name], left // (len(sizes) - len(shares)))
        left -= shares[name]
    return shares


def check_lengths(lengths: Sequence[int]) -> None:
    if max(lengths) > LONGEST:
        raise UserError(f"a length may be at most {LONGEST:,}")


def perplexities(
    trained: Trained,
    stream: np.ndarray,
    lengths: Sequence[int],
    last: int | None = None,
    batch_size: int | None = None,
    ends: Mapping[str, int] = {},
) -> list[Perplexity]:
    check_lengths(lengths)
    span = max(lengths)
    if last and last > min(lengths):
        raise UserError(f"--last {last} does not fit in a window of {min(lengths)}: lower it")
    if last and len(stream) <= span:
        raise UserError(f"--last needs a whole span of {span} targets, but there are {len(stream) - 1}")
    sizes = trained.tokenizer.byte_lengths()
    return [
        _at_length(trained, Stream(stream, dict(ends)), sizes, length, span, last, batch_size) for length in lengths
    ]


def keep_perplexities(
    run: str | PathLike[str],
    trained: Trained,
    data: str | None,
    stream: np.ndarray,
    last: int | None,
    results: Sequence[Perplexity],
    applied: Mapping[str, Any] = {},
) -> None:
    lengths = sorted(result.length for result in results)
    scored = {
        "stream": hashlib.sha256(stream.astype("<i4").data).hexdigest(),
        "tokenizer": trained.tokenizer.fingerprint,
        "last": last,
        "span": lengths[-1],
        **({"applied": applied} if applied else {}),
    }
    content = {"data": data or "validation", **scored, "results": [vars(result) for result in results]}
    keep(run, "perplexity", trained.step, trained.weights, [scored, lengths], content)


def _at_length(
    trained: Trained,
    text: Stream,
    sizes: np.ndarray,
    length: int,
    span: int,
    last: int | None,
    batch_size: int | None,
) -> Perplexity:
    eot, (stream, ends) = trained.tokenizer.eot, text
    starts = np.arange(span, len(stream), span) - length if last else np.arange(0, len(stream) - 1, length)
    offsets, scored = np.arange(length), slice(-(last or length), None)
    total = len(starts) * last if last else len(stream) - 1
    octaves = np.frexp(offsets)[1]  # Positions 1, 2, 3-4, 5-8, ...
    by_block, by_octave = np.zeros((2, min(BLOCKS, total))), np.zeros((2, octaves[-1] + 1))
    of_corpora = np.zeros((2, max(len(ends), 1)))
    size, context, done = 0, 0, 0
    reach = 1 + sum((layer.windows[0] or length) - 1 for layer in trained.config.model.each_layer)
    with progress(f"length {length}: window", len(starts)) if is_leader() else nullcontext(lambda _: None) as update:
        for losses in score(trained.model, trained.mesh, eot, stream, starts, length, last, batch_size):
            inputs = starts[done : done + len(losses), None] + offsets
            real = (inputs + 1 < len(stream))[:, scored]
            begins = (stream.take(inputs, mode="clip") == eot) & trained.config.model.mask_documents
            seen = offsets + 1 - np.maximum.accumulate(begins * offsets, axis=1)
            seen = np.minimum(seen, reach)
            _tally(by_octave, np.broadcast_to(octaves[scored], real.shape)[real], losses[real])
            order = done * (last or length) + np.flatnonzero(real)
            _tally(by_block, order * by_block.shape[1] // total, losses[real])
            targets = inputs[:, scored][real] + 1
            _tally(of_corpora, np.searchsorted(list(ends.values()), targets, side="right"), losses[real])
            size += int(sizes[stream[targets]].sum())
            context += int(seen[:, scored][real].sum())
            update(done := done + len(losses))
    nats, counts = by_block
    first, final = 1 + length - (last or length), min(length, len(stream) - 1)
    loss = float(nats.sum() / total)
    error = float(np.std(nats - loss * counts, ddof=1) * len(nats) ** 0.5 / total) if total > 1 else None
    by_position = [
        {"first": max(2**i // 2 + 1, first), "last": min(2**i, final), "loss": x / n, "tokens": int(n)}
        for i, (x, n) in enumerate(by_octave.T.tolist())
        if n
    ]
    by_corpus = {
        name: {"loss": x / n, "perplexity": float(np.exp(x / n)), "tokens": int(n)}
        for name, (x, n) in zip(ends, of_corpora.T.tolist(), strict=False)
        if n
    }
    bits = loss * total / math.log(2) / size if size else None
    return Perplexity(length, loss, float(np.exp(loss)), bits, total, context / total, error, by_position, by_corpus)


def _tally(sums_and_counts: np.ndarray, bins: np.ndarray, losses: np.ndarray) -> None:
    sums_and_counts += [np.bincount(bins, weights, sums_and_counts.shape[1]) for weights in (losses, None)]
