"""A probe as a corpus. Its tokens are those of `bytes`, and one that is not scored is stored as its complement, ~id."""

import re
import threading
from collections.abc import Generator, Sequence
from itertools import count

import numpy as np

from cubit_jax.data.batches import Batch, seed_of
from cubit_jax.data.probes import TooHard, find_probe
from cubit_jax.data.tokenizer import digest
from cubit_jax.data.workers import ahead
from cubit_jax.util.errors import UserError

EOT = 256
_VALIDATION_TOKENS = 2**17
_THREAD = threading.local()


def _seeded(*seed: object) -> np.random.RandomState:
    """This thread's generator. Making a new one would take longer than making an example."""
    if not hasattr(_THREAD, "rng"):
        _THREAD.rng = np.random.RandomState()
    _THREAD.rng.seed(np.frombuffer(bytes.fromhex(digest(*seed)), "<u4"))
    return _THREAD.rng


class Generated:
    """From probe://NAME or probe://NAME@4,8. Without difficulties, it takes those of the probe's own that fit."""

    def __init__(self, path: str, length: int) -> None:
        if not (named := re.fullmatch(r"probe://([^@]+)(?:@([1-9]\d{0,5}(?:,[1-9]\d{0,5})*))?", path)):
            raise UserError(f"a probe is probe://NAME, or probe://NAME@4,8 with its difficulties, not {path}")
        self.name, self.probe, self.length = named[1], find_probe(named[1]), length
        self.wanted = sorted(set(map(int, named[2].split(",")))) if named[2] else list(self.probe.difficulties)
        self.difficulties = [difficulty for difficulty in self.wanted if self.fits(length, difficulty)]
        if not self.difficulties or (named[2] and self.difficulties != self.wanted):
            hardest = min(set(self.wanted) - set(self.difficulties))
            raise UserError(f"{self.name} at difficulty {hardest} does not fit in length {length}. Raise data.seq_len")

    @property
    def fingerprint(self) -> str:
        """It changes if the probe's function is edited."""
        return digest(self.name, [self.example(self.length, x, "fingerprint").tolist() for x in self.difficulties])

    def fits(self, length: int, difficulty: int) -> bool:
        try:
            self.example(length, difficulty)
        except TooHard:
            return False
        return True

    def example(self, length: int, difficulty: int, *seed: object) -> np.ndarray:
        """One document of `length` tokens, and the start of the next."""
        tokens, answers = map(np.asarray, self.probe.make(_seeded(*seed), length - 1, difficulty))
        shaped = tokens.shape == answers.shape == (length - 1,) and tokens.dtype.kind in "iu" and answers.any()
        if not shaped or tokens.min() < 0 or tokens.max() >= EOT:
            raise UserError(
                f"the probe {self.name} must return {length - 1} ids from 0 to 255, and a mask of its answers"
            )
        row = np.full(length + 1, ~EOT, np.int32)
        row[1:-1] = np.where(answers, tokens, ~tokens.astype(np.int32))
        return row

    def _mixed(self, *seed: object) -> np.ndarray:
        return self.example(
            self.length, self.difficulties[seed_of("difficulty", *seed) % len(self.difficulties)], *seed
        )

    def validation(self, limit: int) -> np.ndarray:
        rows = [self._mixed("validation", row)[:-1] for row in range(min(limit, _VALIDATION_TOKENS) // self.length)]
        return np.concatenate([*rows, np.array([~EOT], np.int32)])

    def batches(self, seed: int, step: int, rows: Sequence[int]) -> Generator[Batch, None, None]:
        def batch(step: int) -> Batch:
            return Batch(
                np.stack([self._mixed(seed, step, int(row)) for row in rows]), np.empty((len(rows), 0), np.int64)
            )

        return ahead(batch, count(step), 1, 4)

    def describe(self) -> str:
        difficulties = ", ".join(map(str, self.difficulties))
        return f"Probe {self.name}: new examples at difficulty {difficulties}, scored on the answers"
