"""The loss of each token in windows of a stream. Validation and evaluation both use it."""

import math
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from cubit_jax import ops
from cubit_jax.model import LanguageModel
from cubit_jax.model.language_model import unmarked
from cubit_jax.ops.partition import on_cpu
from cubit_jax.parallel.mesh import row_sharding, row_shards


@partial(jax.jit, static_argnames=("eot", "last"))
def _losses(model: LanguageModel, windows: Array, eot: int, last: int) -> Array:
    inputs = unmarked(windows[:, :-1])
    hidden, _ = model.hidden(inputs, model.segments(inputs, eot))
    losses = ops.token_losses(hidden[:, -last:], model.table, windows[:, -last:])
    return jax.lax.with_sharding_constraint(losses, P())


def score(
    model: LanguageModel,
    mesh: Mesh,
    eot: int,
    stream: np.ndarray,
    starts: np.ndarray,
    length: int,
    last: int | None = None,
    batch_size: int | None = None,
) -> Iterator[np.ndarray]:
    """Losses of the `last` targets of the window at each of `starts`, a batch at a time. Padding scores 0."""
    tokens_a_device = 4096 if on_cpu() else 32_768
    wanted = min(batch_size or row_shards(mesh) * max(tokens_a_device // length, 1), len(starts))
    rows = row_shards(mesh) * math.ceil(wanted / row_shards(mesh))
    for first in range(0, len(starts), rows):
        part = starts[first : first + rows]
        windows = np.full((rows, length + 1), -1, np.int32)
        for window, start in zip(windows, part, strict=False):
            tokens = stream[start : start + length + 1]
            window[: len(tokens)] = tokens
        with jax.set_mesh(mesh):
            batch = jax.make_array_from_callback(windows.shape, row_sharding(mesh), windows.__getitem__)
            losses = np.asarray(_losses(model, batch, eot, last or length))
        yield losses[: len(part)]


def validation_loss(model: LanguageModel, mesh: Mesh, eot: int, stream: np.ndarray, length: int, windows: int) -> float:
    """The mean loss over at most `windows` windows, spread evenly through `stream`."""
    starts = np.arange(0, len(stream) - 1, length)
    starts = starts[np.unique(np.linspace(0, len(starts) - 1, windows).astype(int))]
    total = sum(losses.sum(dtype=np.float64) for losses in score(model, mesh, eot, stream, starts, length))
    return float(total / sum(np.count_nonzero(stream[start + 1 : start + length + 1] >= 0) for start in starts))
