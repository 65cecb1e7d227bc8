"""Scores sequences that share prefixes, such as a question's answers, computing each shared token once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from cubit_jax.config.model import ModelConfig
from cubit_jax.model import stacks
from cubit_jax.model.context import Context, Recurrence
from cubit_jax.model.language_model import Block, LanguageModel
from cubit_jax.ops.partition import on_cpu


class Trees(NamedTuple):
    """A batch of prefix trees. A node is a token after one prefix, and a path is a sequence, as nodes."""

    tokens: Int[Array, "batch nodes"]
    positions: Int[Array, "batch nodes"]
    owners: Int[Array, "batch nodes"]  # A path through each node.
    paths: Int[Array, "batch paths time"]
    scored: Int[Array, "batch targets"]  # The node that each target follows.
    targets: Int[Array, "batch targets"]


class _Paths(Context):
    """A layer sees nodes. Only the mixing sees whole paths."""

    def __init__(self, config: ModelConfig, trees: Trees, segment_ids: Array | None) -> None:
        """`segment_ids` has a row for each path of each tree."""
        super().__init__(config, trees.positions, segment_ids)
        self.trees = trees

    def _spread(self, *arrays: Array) -> list[Array]:
        return [jax.lax.collapse(jax.vmap(lambda x, paths: x[paths])(x, self.trees.paths), 0, 2) for x in arrays]

    def _collect(self, x: Array) -> Array:
        x = x.reshape(*self.trees.paths.shape, *x.shape[2:])
        return jax.vmap(lambda x, path, time: x[path, time])(x, self.trees.owners, self.trees.positions)

    def attention(self, q: Array, k: Array, u: Array) -> Array:
        return self._collect(super().attention(*self._spread(q, k, u)))

    def krr_solve(self, r: Array, rhs: Array, scale: Array, ridge: Array) -> Array:
        r, rhs = self._spread(r, rhs)
        return self._collect(super().krr_solve(r, rhs, scale, ridge))

    def delta_solve(self, q: Array, k: Array, v: Array, beta: Array) -> Array:
        return self._collect(super().delta_solve(*self._spread(q, k, v, beta)))

    def shift(self, x: Array, steps: int = 1) -> Array:
        return self._collect(super().shift(self._spread(x)[0], steps))

    def recur(self, function: Recurrence, initial: Any, inputs: Any) -> Any:
        def each_path(x: Array) -> Array:
            return x.reshape(*self.trees.paths.shape, *x.shape[2:])

        spread = jax.tree.map(lambda x: self._spread(x)[0], inputs)
        along = jax.vmap(lambda begins, x: self._scan(function, initial, x, begins)[1], in_axes=1, out_axes=1)
        outputs = along(*jax.tree.map(each_path, (self._begins(spread), spread)))
        return jax.tree.map(lambda x: self._collect(jax.lax.collapse(x, 0, 2)), outputs)


def score_trees(model: LanguageModel, trees: Trees, eot: int) -> tuple[Array, Array]:
    """Each target's log-probability, and whether it is the likeliest token. `eot` starts a document."""
    segment_ids = model.segments(jax.lax.collapse(jax.vmap(jnp.take)(trees.tokens, trees.paths), 0, 2), eot)

    def layer(config: ModelConfig, x: Array, block: Block) -> tuple[Array, None]:
        return block(x, context=_Paths(config, trees, segment_ids)), None

    def score(column: tuple[Array, Array]) -> tuple[Array, Array]:
        logits, targets = model.logits(column[0]), column[1]
        picked = jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
        return picked - jax.nn.logsumexp(logits, axis=1), picked == logits.max(axis=1)

    x, _ = stacks.scan(layer, model.embed(trees.tokens), model.stacks, model.config)
    hidden = model.norm(jnp.take_along_axis(x, trees.scored[..., None], axis=1))
    values, greedy = jax.lax.map(score, (hidden.swapaxes(0, 1), trees.targets.T), batch_size=256 if on_cpu() else 4096)
    return values.T, greedy.T
