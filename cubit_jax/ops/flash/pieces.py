"""The two shapes that a causal matrix is cut into: triangles on its diagonal, and rectangles below them.

These functions hide what a kernel leaves undefined. A row that sees nothing has 0 for `out` and -inf for `lse`.
`start` is [batch, time], or None if the documents are not packed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cubit_jax.ops.flash.kernel import Corner, Gradients, Kernel, Staircase, Triangle


class Softmax(NamedTuple):
    """What the backward pass needs of whole rows: their result, their log-sum-exp, and the result's cotangent."""

    out: Array
    lse: Array
    dout: Array


def fold(x: Array, size: int) -> Array:
    """Make each run of `size` tokens a batch row."""
    return x.reshape(-1, size, *x.shape[2:])


def unfold(x: Array, length: int) -> Array:
    return x.reshape(-1, length, *x.shape[2:])


def starts_within(start: Array, size: int) -> Array:
    """`fold` for `start`, which then counts from the first token of its run."""
    return fold(jnp.maximum(start - jnp.arange(start.shape[1], dtype=start.dtype) // size * size, 0), size)


def _only(seen: Array, x: Array, otherwise: float = 0) -> Array:
    return jnp.where(seen[..., None, None], x, otherwise)


class Triangles(NamedTuple):
    """All the triangles of `size` tokens, in one call."""

    kernel: Kernel
    size: int
    start: Array | None
    strict: bool

    @property
    def mask(self) -> Triangle:
        return Triangle(None if self.start is None else starts_within(self.start, self.size), self.strict)

    def forward(self, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        mask = self.mask
        out, lse = self.kernel.forward(fold(q, self.size), fold(k, self.size), fold(v, self.size), mask)
        if self.strict:
            seen = jnp.arange(self.size) > (0 if mask.start is None else mask.start)
            out, lse = _only(seen, out), _only(seen, lse, -jnp.inf)
        return unfold(out, q.shape[1]), unfold(lse, q.shape[1])

    def backward(self, q: Array, k: Array, v: Array, rows: Softmax) -> Gradients:
        length = q.shape[1]
        q, k, v, rows = jax.tree.map(lambda x: fold(x, self.size), (q, k, v, rows))
        dq, dk, dv = (unfold(x, length) for x in self.kernel.backward(q, k, v, self.mask, *rows))
        return dq, dk, dv


class Rectangle(NamedTuple):
    """Queries against the keys just before them. `start` is the queries', counted from the first key.

    Only the document that straddles the two matters, and it has the first queries and the last keys.
    So with the keys reversed it fills a corner, and a kernel's padding lengths do the work of a mask.
    """

    kernel: Kernel
    start: Array | None

    def forward(self, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        if self.start is None:
            return self.kernel.forward(q, k, v, None)
        rows, _, corner = _straddling(self.start, k.shape[1])
        out, lse = self.kernel.forward(q, jnp.flip(k, 1), jnp.flip(v, 1), corner)
        return _only(rows, out), _only(rows, lse, -jnp.inf)

    def backward(self, q: Array, k: Array, v: Array, softmax: Softmax) -> Gradients:
        if self.start is None:
            return self.kernel.backward(q, k, v, None, *softmax)
        rows, columns, corner = _straddling(self.start, k.shape[1])
        dq, dk, dv = self.kernel.backward(q, jnp.flip(k, 1), jnp.flip(v, 1), corner, *softmax)
        return _only(rows, dq), _only(columns, jnp.flip(dk, 1)), _only(columns, jnp.flip(dv, 1))


class Band(NamedTuple):
    """A `Rectangle` under a window. Only its first queries and its last keys meet, under a mask."""

    kernel: Kernel
    start: Array
    reach: int

    def _part(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array, Staircase]:
        skipped = max(k.shape[1] - self.reach, 0)
        return q[:, : self.reach], k[:, skipped:], v[:, skipped:], Staircase(self.start[:, : self.reach] - skipped)

    def forward(self, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        out, lse = (_padded(x, after=q.shape[1] - x.shape[1]) for x in self.kernel.forward(*self._part(q, k, v)))
        rows = self.start < k.shape[1]
        rows &= jnp.arange(q.shape[1]) < self.reach  # Rows of padding keep the last token's start.
        return _only(rows, out), _only(rows, lse, -jnp.inf)

    def backward(self, q: Array, k: Array, v: Array, softmax: Softmax) -> Gradients:
        dq, dk, dv = self.kernel.backward(*self._part(q, k, v), *jax.tree.map(lambda x: x[:, : self.reach], softmax))
        skipped = k.shape[1] - dk.shape[1]
        return _padded(dq, after=q.shape[1] - dq.shape[1]), _padded(dk, before=skipped), _padded(dv, before=skipped)


def below(kernel: Kernel, start: Array | None) -> Rectangle | Band:
    """The piece below two triangles."""
    return Band(kernel, start, kernel.reach) if kernel.reach and start is not None else Rectangle(kernel, start)


def _padded(x: Array, before: int = 0, after: int = 0) -> Array:
    return jnp.pad(x, ((0, 0), (before, after), (0, 0), (0, 0)))


def _straddling(start: Array, keys: int) -> tuple[Array, Array, Corner]:
    """Which rows and columns the straddling document has, and its corner. No kernel is given an empty one."""
    rows, columns = start < keys, jnp.arange(keys) >= start[:, :1]
    counts = rows.sum(1, dtype=jnp.int32), jnp.minimum(keys - start[:, 0], keys)
    return rows, columns, Corner(*(jnp.maximum(count, 1) for count in counts))
