"""Moves this host's rows of each batch to its devices."""

from functools import cache
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from cubit_jax.config.schema import Config
from cubit_jax.data.corpus import Corpus
from cubit_jax.parallel.cluster import gather
from cubit_jax.parallel.mesh import AXES, local_rows, row_sharding


class Fed(NamedTuple):
    tokens: Array  # The global batch.
    cursors: np.ndarray  # Of this host's rows.


class Feed:
    def __init__(self, corpus: Corpus, config: Config, mesh: Mesh, step: int, cursors: np.ndarray | None) -> None:
        self.mesh, self._shape = mesh, (config.data.batch_size, config.data.seq_len + 1)
        self._rows = local_rows(mesh, config.data.batch_size)
        self._batches = corpus.batches(config.train.seed, step, self._rows, cursors)
        self.from_each_device = cache(self._from_each_device)

    def __next__(self) -> Fed:
        tokens, cursors = next(self._batches)
        return Fed(jax.make_array_from_process_local_data(row_sharding(self.mesh), tokens, self._shape), cursors)

    def _from_each_device(self, *values: int) -> Array:
        """An array with a row a device, in which this host's devices hold `values`."""
        shape, sharding = (self.mesh.size, len(values)), NamedSharding(self.mesh, P(AXES))
        return jax.make_array_from_callback(shape, sharding, lambda _: np.array([values], np.int32))

    def cursors(self, batch: Fed) -> np.ndarray:
        """Where every row's stream stands after `batch`, from all hosts."""
        cursors = np.full((self._shape[0], batch.cursors.shape[1]), np.iinfo(np.int64).min)
        cursors[self._rows] = batch.cursors
        return gather(cursors).max(0) if cursors.size else cursors

    def close(self) -> None:
        self._batches.close()
