"""Accuracy on a probe, by length and by difficulty, on examples that no run trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from cubit_jax.data.generated import EOT, Generated
from cubit_jax.data.tokenizer import digest
from cubit_jax.model import LanguageModel
from cubit_jax.model.language_model import unmarked
from cubit_jax.parallel.mesh import row_sharding, row_shards
from cubit_jax.run.results import keep
from cubit_jax.run.weights import Trained
from cubit_jax.util.errors import UserError

EXAMPLES = 256
_TOKENS = 4096  # A device's at once.


@dataclass(frozen=True)
class Accuracy:
    length: int
    difficulty: int
    accuracy: float
    standard_error: float  # Over examples.
    chance: float
    best: float
    answers: int
    fingerprint: str  # Of the examples.


@jax.jit
def _right(model: LanguageModel, rows: Array) -> Array:
    inputs = unmarked(rows[:, :-1])
    guesses = model(inputs, model.segments(inputs, EOT)).argmax(-1)
    return jax.lax.with_sharding_constraint((guesses == rows[:, 1:]).sum(1), P())


def accuracies(trained: Trained, path: str, lengths: Sequence[int]) -> list[Accuracy]:
    """At each difficulty of the probe at `path` that fits each length."""
    if trained.tokenizer.eot != EOT:
        raise UserError("a probe's tokens are those of the `bytes` tokenizer, which this model does not have")
    source = Generated(path, max(lengths))
    cases = [(length, x) for length in lengths for x in source.difficulties if source.fits(length, x)]
    return [_accuracy(trained, source, *case) for case in cases]


def _accuracy(trained: Trained, source: Generated, length: int, difficulty: int) -> Accuracy:
    rows = np.stack([source.example(length, difficulty, "evaluation", length, difficulty, n) for n in range(EXAMPLES)])
    size, right = row_shards(trained.mesh) * min(max(_TOKENS // length, 1), EXAMPLES), []
    with jax.set_mesh(trained.mesh):
        for first in range(0, EXAMPLES, size):
            part = rows.take(range(first, first + size), axis=0, mode="wrap")
            batch = jax.make_array_from_callback(part.shape, row_sharding(trained.mesh), part.__getitem__)
            right += np.asarray(_right(trained.model, batch)).tolist()
    answers = (rows >= 0).sum(1)
    shares = right[:EXAMPLES] / answers
    error, probe = float(shares.std(ddof=1) / EXAMPLES**0.5), source.probe
    fingerprint = digest(rows[:4].tolist())
    return Accuracy(
        length, difficulty, float(shares.mean()), error, probe.chance, probe.best, int(answers.sum()), fingerprint
    )


def keep_accuracies(
    run: str, trained: Trained, path: str, results: Sequence[Accuracy], applied: dict[str, Any]
) -> None:
    content = {"probe": path.removeprefix("probe://").partition("@")[0], **({"applied": applied} if applied else {})}
    settings = [content, [result.fingerprint for result in results]]
    keep(run, "probe", trained.step, trained.weights, settings, content | {"results": list(map(vars, results))})
