"""Log-likelihoods of continuations: batched by length, with one compiled program for each power of two."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from cubit_jax.model.decoding import check_uses_its_context
from cubit_jax.model.prefixes import Trees, score_trees
from cubit_jax.ops.partition import on_cpu
from cubit_jax.parallel.mesh import row_sharding, row_shards
from cubit_jax.run.weights import Trained
from cubit_jax.util.progress import progress

SHORTEST = 64


class _Window(NamedTuple):
    context: tuple[int, ...]
    targets: tuple[int, ...]
    request: int

    @property
    def family(self) -> tuple[int, ...]:
        """Alike for the answers to one question. A start token alone is not worth sharing."""
        return self.context if len(self.context) > 1 else self.context + self.targets


class _Tree:
    """Windows of at most `length` inputs, merged where they begin alike."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.nodes: dict[tuple[int, int], int] = {}  # (parent, token) to node
        self.columns: list[tuple[int, int, int]] = []  # A node's token, position and owner.
        self.paths: list[list[int]] = []
        self.targets: list[tuple[int, int, int]] = []  # A target's node, token and request.

    def add(self, window: _Window) -> None:
        path, node = [], -1
        for position, token in enumerate((window.context + window.targets)[:-1]):
            path.append(node := self.nodes.setdefault((node, token), len(self.nodes)))
            if node == len(self.columns):
                self.columns.append((token, position, len(self.paths)))
        self.paths.append(path + [0] * (self.length - len(path)))
        scored = zip(path[-len(window.targets) :], window.targets, strict=True)
        self.targets += [(node, token, window.request) for node, token in scored]


def _trees(windows: list[_Window], budget: int) -> Iterator[_Tree]:
    """Longest first, with a family's windows together. A tree has about `budget` nodes, beyond one context."""
    lengths: dict[tuple[int, ...], int] = {}
    for window in windows:
        inputs = len(window.context) + len(window.targets) - 1
        lengths[window.family] = max(lengths.get(window.family, SHORTEST), 2 ** (inputs - 1).bit_length())
    tree, family = None, None
    for window in sorted(windows, key=lambda window: (-lengths[window.family], window)):
        shared, family = len(window.context) * (window.family == family), window.family
        if tree and (len(tree.nodes) >= budget + shared or len(tree.paths) >= max(4 * budget // tree.length, 8)):
            yield tree
            tree = None
        tree = tree or _Tree(lengths[family])
        tree.add(window)
    yield from [tree] if tree else []


def _stack(tables: Sequence[Sequence[Sequence[int]]], multiple: int) -> np.ndarray:
    """Tables of unequal height as one array, padded with -1 to a `multiple` of tables."""
    out = np.full((len(tables) + -len(tables) % multiple, max(map(len, tables)), len(tables[0][0])), -1, np.int32)
    for row, table in zip(out, tables, strict=False):
        row[: len(table)] = table
    return out


def log_likelihoods(
    trained: Trained, requests: Sequence[tuple[Sequence[int], Sequence[int]]], longest: int
) -> list[tuple[float, bool]]:
    """For each (context, continuation): the continuation's log-probability, and whether greedy decoding gives it.

    The model reads at most `longest` tokens: a context loses its start, and a continuation is scored in parts.
    """
    check_uses_its_context(trained.model)
    windows = []
    for i, (context, continuation) in enumerate(requests):
        tokens = (*(context or [trained.tokenizer.eot]), *continuation)
        for first in range(len(tokens) - len(continuation), len(tokens), longest):
            end = min(first + longest, len(tokens))
            windows.append(_Window(tokens[max(end - longest - 1, 0) : first], tokens[first:end], i))
    sums, misses = np.zeros(len(requests)), np.zeros(len(requests), int)
    shards, done = row_shards(trained.mesh), 0
    score = jax.jit(partial(score_trees, eot=trained.tokenizer.eot), out_shardings=NamedSharding(trained.mesh, P()))
    with progress("scoring", len(windows)) as update, jax.set_mesh(trained.mesh):
        for _, group in groupby(_trees(windows, 1024 if on_cpu() else 8192), lambda tree: tree.length):
            tables = zip(*((tree.columns, tree.paths, tree.targets) for tree in group), strict=True)
            stacks = [np.split(x, len(x) // shards) for x in (_stack(table, shards) for table in tables)]
            for columns, paths, targets in zip(*stacks, strict=True):
                scored, wanted, owners = np.moveaxis(targets, 2, 0)
                batch = [x.clip(0) for x in (*np.moveaxis(columns, 2, 0), paths, scored, wanted)]
                values, greedy = jax.device_get(
                    score(trained.model, Trees(*jax.device_put(batch, row_sharding(trained.mesh))))
                )
                np.add.at(sums, owners[owners >= 0], values[owners >= 0])
                np.add.at(misses, owners[owners >= 0], ~greedy[owners >= 0])
                update(done := done + int((paths[..., 0] >= 0).sum()))
    return list(zip(sums.tolist(), (misses == 0).tolist(), strict=True))
