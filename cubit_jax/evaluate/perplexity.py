"""Perplexity by length. Every length scores the same targets, so that the figures can be compared."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike

import numpy as np

from cubit_jax.data import read_tokens
from cubit_jax.errors import UserError
from cubit_jax.progress import progress
from cubit_jax.train.cluster import is_leader
from cubit_jax.train.run import Run
from cubit_jax.train.scoring import score
from cubit_jax.train.weights import Trained

LONGEST = 1 << 20


@dataclass(frozen=True)
class Perplexity:
    length: int
    loss: float  # Nats a token.
    perplexity: float
    bits_per_byte: float | None
    tokens: int
    mean_context: float  # Tokens that a target could really see.


def read_stream(trained: Trained, run: str | PathLike[str], data: str | None, max_tokens: int | None) -> np.ndarray:
    """All of `data` in order, or else the run's validation documents, cut to `max_tokens` targets."""
    limit = None if max_tokens is None else max_tokens + 1
    if data is not None:
        stream = read_tokens(data, trained.tokenizer, trained.config.data, limit)
    else:
        stream = np.concatenate([np.zeros(0, np.uint16), *Run.open(run).validation().values()])
    if len(stream) < 2:
        raise UserError(f"{data} has no text" if data else f"{run} has no validation documents: give --data")
    return stream[:limit]


def perplexities(
    trained: Trained, stream: np.ndarray, lengths: Sequence[int], last: int | None = None, batch_size: int | None = None
) -> list[Perplexity]:
    span = max(lengths)
    if span > LONGEST:
        raise UserError(f"a length may be at most {LONGEST:,}")
    if last and last > min(lengths):
        raise UserError(f"--last {last} does not fit in a window of {min(lengths)}: lower it")
    if last and len(stream) <= span:
        raise UserError(f"--last needs a whole span of {span} targets, but there are {len(stream) - 1}")
    return [_at_length(trained, stream, length, span, last, batch_size) for length in lengths]


def _at_length(
    trained: Trained, stream: np.ndarray, length: int, span: int, last: int | None, batch_size: int | None
) -> Perplexity:
    eot, sizes = trained.tokenizer.eot, trained.tokenizer.byte_lengths()
    starts = np.arange(span, len(stream), span) - length if last else np.arange(0, len(stream) - 1, length)
    offsets, scored = np.arange(length), slice(-(last or length), None)
    nats, tokens, size, context, done = 0.0, 0, 0, 0, 0
    with progress(f"length {length}: window", len(starts)) if is_leader() else nullcontext(lambda _: None) as update:
        for losses in score(trained.model, trained.mesh, eot, stream, starts, length, last, batch_size):
            inputs = starts[done : done + len(losses), None] + offsets
            real = (inputs + 1 < len(stream))[:, scored]
            begins = (stream.take(inputs, mode="clip") == eot) & trained.config.model.mask_documents
            seen = offsets + 1 - np.maximum.accumulate(begins * offsets, axis=1)
            nats, tokens = nats + float(losses.sum(dtype=np.float64)), tokens + int(real.sum())
            size += int(sizes[stream[inputs[:, scored][real] + 1]].sum())
            context += int(seen[:, scored][real].sum())
            update(done := done + len(losses))
    bits = nats / math.log(2) / size if size else None
    return Perplexity(length, nats / tokens, float(np.exp(nats / tokens)), bits, tokens, context / tokens)
