"""Retrieval of a planted code, by depth and length. It is scored by likelihood, so that small models show a signal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cubit_jax.data.tokenizer import Tokenizer
from cubit_jax.parallel.scoring import score
from cubit_jax.run.results import keep
from cubit_jax.run.weights import Trained
from cubit_jax.util.errors import UserError

DEPTHS = 0.0, 0.25, 0.5, 0.75, 1.0
TRIALS = 8
_CUE, _LETTERS, _SIZE = "\nThe secret code is", list("abcdefghijklmnopqrstuvwxyz"), 10


@dataclass(frozen=True)
class Retrieval:
    length: int
    depth: float  # 0 plants the code at the window's start, and 1 just before the question.
    gain: float  # Nats by which planting the code, and not another, makes it likelier.
    standard_error: float
    loss: float  # Of the whole code, when it is planted.


def _windows(tokenizer: Tokenizer, text: np.ndarray, length: int, trial: int) -> tuple[np.ndarray, int]:
    """For each depth, a window with the code that is asked for and one with another. Then the code's tokens."""
    rng = np.random.RandomState(trial)
    codes = [" " + "".join(rng.choice(_LETTERS, _SIZE)) for _ in range(2)]
    cue, stop, *spelled = tokenizer.encode([_CUE, ".\n", *codes])
    first, windows = rng.randint(len(text)), []
    for depth in DEPTHS:
        for code in spelled:
            needle, question = np.r_[cue, code, stop], np.r_[cue, spelled[0]]
            if (room := length - len(needle) - len(question)) < 0:
                raise UserError(f"the planted code and its question do not fit in length {length}")
            hay, at = text.take(range(first, first + room), mode="wrap"), round(depth * room)
            windows.append(np.r_[tokenizer.eot, hay[:at], needle, hay[at:], question])
    return np.array(windows, np.int32), len(spelled[0])


def retrievals(trained: Trained, stream: np.ndarray, lengths: Sequence[int]) -> list[Retrieval]:
    """The filler is from `stream`, joined into one document."""
    tokenizer, found = trained.tokenizer, list[Retrieval]()
    text = stream[~np.isin(stream, [tokenizer.eot, tokenizer.end_id])]
    for length in lengths:
        windows, sizes = zip(*(_windows(tokenizer, text, length, trial) for trial in range(TRIALS)), strict=True)
        joined, last = np.concatenate(windows).ravel(), max(sizes)
        starts = np.arange(0, len(joined), length + 1)
        losses = np.concatenate(list(score(trained.model, trained.mesh, tokenizer.eot, joined, starts, length, last)))
        by_trial = losses.reshape(TRIALS, len(DEPTHS), 2, last)
        planted, other = np.array([x[..., -size:].sum(-1) for x, size in zip(by_trial, sizes, strict=True)]).T
        for depth, own, gains in zip(DEPTHS, planted, other - planted, strict=True):
            error = float(gains.std(ddof=1) / TRIALS**0.5)
            found.append(Retrieval(length, depth, float(gains.mean()), error, float(own.mean())))
    return found


def keep_retrievals(run: str, trained: Trained, settings: dict[str, Any], results: Sequence[Retrieval]) -> None:
    keep(run, "needle", trained.step, trained.weights, settings, settings | {"results": list(map(vars, results))})
