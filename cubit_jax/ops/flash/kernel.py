"""What `flash` needs of an attention kernel: a forward call, and a backward call that is given its softmax."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

UNIT = 128  # Every length that a kernel is given is a multiple of this.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Triangle:
    """Row i sees the columns from `start[:, i]`, or from the first, to i. If `strict`, it does not see column i."""

    start: Array | None
    strict: bool = field(metadata={"static": True})

    @property
    def plain(self) -> bool:
        return self.start is None and not self.strict

    def dense(self, size: int) -> Array:
        """[batch or 1, 1, rows, columns]"""
        seen = jnp.tri(size, k=-1 if self.strict else 0, dtype=bool)[None, None]
        return seen if self.start is None else seen & (jnp.arange(size) >= self.start[:, None, :, None])


class Corner(NamedTuple):
    """The first `rows` see the first `columns`. Both are [batch], and at least 1."""

    rows: Array
    columns: Array


class Staircase(NamedTuple):
    """Row i sees the columns from `start[:, i]` on."""

    start: Array

    def dense(self, columns: int) -> Array:
        return jnp.arange(columns) >= self.start[:, None, :, None]


Mask = Triangle | Corner | Staircase | None
Gradients = tuple[Array, Array, Array]


class Kernel(NamedTuple):
    """Arrays are [batch, time, heads, dim]. The log-sum-exp `lse` is float32, and has a dim of 1. Scores are q k^T.

        out, lse = forward(q, k, v, mask)
        dq, dk, dv = backward(q, k, v, mask, out, lse, dout)

    `backward` takes P = exp(scores - lse) and rowsum(dout out) on trust, so the keys may be any part of a softmax.
    A kernel may write anything outside a `Corner`, and `forward` may for a row that sees nothing.
    """

    forward: Callable[[Array, Array, Array, Mask], tuple[Array, Array]]
    backward: Callable[[Array, Array, Array, Mask, Array, Array, Array], Gradients]
    longest_triangle: int  # Of one that is not plain.
    reach: int | None = None  # No row sees more tokens than this. Only then is the kernel given a `Staircase`.

    def within(self, window: int | None) -> "Kernel":
        if window is None:
            return self
        reach = window + -window % UNIT
        return self._replace(reach=reach, longest_triangle=min(self.longest_triangle, max(reach, 4 * UNIT)))
