"""Causal attention over packed documents of any length, in memory that is linear in it.

A long sequence is halved until its triangles are short enough for the kernel's mask. One call serves all the
rectangles of a size, and the log-sum-exps say how much of a row each piece holds.
"""

import math
from collections.abc import Iterator
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array

from cubit_jax.ops.common import pad_time, wide
from cubit_jax.ops.flash.kernel import UNIT, Gradients, Kernel
from cubit_jax.ops.flash.pieces import Band, Rectangle, Softmax, Triangles, below, fold, starts_within, unfold


def _sizes(kernel: Kernel, length: int, masked: bool) -> tuple[int, int]:
    """The triangles' size, and the padded length: that size times a power of two."""
    count = 2 ** max(math.ceil(math.log2(length / kernel.longest_triangle)), 0) if masked else 1
    size = UNIT * math.ceil(length / count / UNIT)
    return size, size * count


def _earlier(x: Array, size: int) -> Array:
    return fold(x, 2 * size)[:, :size]


def _later(x: Array, size: int) -> Array:
    return fold(x, 2 * size)[:, size:]


def _put_back(x: Array, length: int, *, later: bool, fill: float = 0) -> Array:
    """Undo `_earlier` or `_later`, with `fill` for the other halves."""
    time = (x.shape[1], 0) if later else (0, x.shape[1])
    return unfold(jnp.pad(x, ((0, 0), time, (0, 0), (0, 0)), constant_values=fill), length)


def _rectangles(kernel: Kernel, start: Array | None, size: int, length: int) -> Iterator[tuple[int, Rectangle | Band]]:
    while size < length:
        yield size, below(kernel, None if start is None else starts_within(start, 2 * size)[:, size:])
        size *= 2


def forward(kernel: Kernel, q: Array, k: Array, v: Array, start: Array | None, strict: bool) -> tuple[Array, Array]:
    """P v, and each row's log-sum-exp. Both are 0 for a row that sees nothing."""
    given = q.shape[1]
    size, length = _sizes(kernel, given, strict or start is not None)
    q, k, v, start = jax.tree.map(partial(pad_time, unit=length), (q, k, v, start))
    pieces = [Triangles(kernel, size, start, strict).forward(q, k, v)]
    for half, rectangle in _rectangles(kernel, start, size, length):
        out, lse = rectangle.forward(_later(q, half), _earlier(k, half), _earlier(v, half))
        pieces.append((_put_back(out, length, later=True), _put_back(lse, length, later=True, fill=-jnp.inf)))
    out, lse = pieces[0][0], reduce(jnp.logaddexp, (own for _, own in pieces))
    if strict:
        lse = jnp.where(lse == -jnp.inf, 0, lse)
    if len(pieces) > 1:
        out = reduce(jnp.add, (jnp.exp(own - lse) * part for part, own in pieces)).astype(v.dtype)
    return out[:, :given], lse[:, :given]


def backward(kernel: Kernel, q: Array, k: Array, v: Array, start: Array | None, rows: Softmax) -> Gradients:
    given = q.shape[1]
    size, length = _sizes(kernel, given, start is not None)
    q, k, v, start, rows = jax.tree.map(partial(pad_time, unit=length), (q, k, v, start, rows))
    dq, dk, dv = map(wide, Triangles(kernel, size, start, strict=False).backward(q, k, v, rows))
    for half, rectangle in _rectangles(kernel, start, size, length):
        later_rows = jax.tree.map(partial(_later, size=half), rows)
        parts = rectangle.backward(_later(q, half), _earlier(k, half), _earlier(v, half), later_rows)
        dq += _put_back(parts[0], length, later=True)
        dk += _put_back(parts[1], length, later=False)
        dv += _put_back(parts[2], length, later=False)
    dq, dk, dv = (x[:, :given].astype(v.dtype) for x in (dq, dk, dv))
    return dq, dk, dv
