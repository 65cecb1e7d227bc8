"""Cubit's and DeltaFormer's solves, by halves: solve the first, mix it into the second, and solve that.

The kernel does the mixing. What is left is the blocks on the diagonal, which are all inverted beforehand.
Lengths here are multiples of the block. See docs/kernels.md.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cubit_jax.ops.common import Kind, Operands, dot, system, wide
from cubit_jax.ops.flash import attention
from cubit_jax.ops.flash.kernel import Kernel
from cubit_jax.ops.flash.pieces import Rectangle, Softmax, Triangles, fold
from cubit_jax.ops.triangular import library_solve


class Solved(NamedTuple):
    out: Array
    lse: Array
    inverses: Array  # Of the diagonal blocks: [blocks, batch, heads, block, block].
    mixed: Array | None  # P u, for `delta` alone: it follows from the others only by dividing by coef.


def block_size(length: int) -> int:
    """Larger blocks take fewer launches, but their inverses cost more memory and arithmetic."""
    import os
    return int(os.environ.get("BLK", 128 if length <= 2048 else 256))


def _middle(first: int, last: int, block: int) -> int:
    """The first half is a power of two blocks, which keeps the shapes to compile few."""
    blocks = (last - first) // block
    return first + block * 2 ** ((blocks - 1).bit_length() - 1)


def _between(arrays: Any, first: int, last: int) -> Any:
    return jax.tree.map(lambda x: x[:, first:last], arrays)


def _join(earlier: Any, later: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=1), earlier, later)


def _rectangle(kernel: Kernel, x: Operands, first: int, middle: int, last: int) -> Rectangle:
    return Rectangle(kernel, None if x.start is None else x.start[:, middle:last] - first)


def _inverses(kind: Kind, x: Operands, lse: Array, triangles: Triangles) -> Array:
    block, (batch, _, heads, _) = triangles.size, x.q.shape
    q, k, coef, lse = (fold(a, block).swapaxes(1, 2) for a in (x.q, x.k, x.coef, lse))
    p = jnp.exp(jnp.where(triangles.mask.dense(block), dot("bhid,bhjd->bhij", q, k) - lse, -jnp.inf))
    m = system(kind, p, coef)
    inverses = library_solve(m, jnp.zeros_like(m) + jnp.eye(block, dtype=m.dtype))
    return inverses.reshape(batch, -1, heads, block, block).swapaxes(0, 1)


def forward(kernel: Kernel, kind: Kind, x: Operands, block: int) -> Solved:
    triangles = Triangles(kernel, block, x.start, strict=kind == "delta")
    _, lse = attention.forward(kernel, x.q, x.k, x.k, x.start, triangles.strict)
    inverses = _inverses(kind, x, lse, triangles)

    def solve(first: int, last: int, known: Array) -> tuple[Array, Array]:
        """u, and the part of P u that lies left of the diagonal blocks. `known` is the part left of `first`."""
        if last - first == block:
            v, coef = _between((x.v, x.coef), first, last)
            rest = v - (known if kind == "krr" else coef * known)
            return dot("bhij,bjhd->bihd", inverses[first // block], rest).astype(v.dtype), known
        middle = _middle(first, last, block)
        earlier = solve(first, middle, known[:, : middle - first])
        rectangle = _rectangle(kernel, x, first, middle, last)
        out, own = rectangle.forward(x.q[:, middle:last], x.k[:, first:middle], earlier[0])
        share = jnp.exp(own - lse[:, middle:last])
        return _join(earlier, solve(middle, last, known[:, middle - first :] + share * out))

    u, left = solve(0, x.v.shape[1], jnp.zeros_like(wide(x.v)))
    if kind == "krr":
        return Solved(u, lse, inverses, None)
    out, own = triangles.forward(x.q, x.k, u)
    return Solved(u, lse, inverses, (left + jnp.exp(own - lse) * out).astype(u.dtype))


def backward(kernel: Kernel, kind: Kind, x: Operands, solved: Solved, cotangent: Array) -> Operands:
    """A solve is attention over its own result z = P u, so its gradient is attention's, once z's cotangent is known."""
    (u, lse, inverses, mixed), dtype = solved, x.v.dtype
    block = inverses.shape[-1]
    z = (x.v - x.coef * u).astype(dtype) if mixed is None else mixed

    def solve(first: int, last: int, g: Array) -> tuple[Array, Array, Array, Array]:
        """dv, dz, and dq and dk without the diagonal blocks' shares. `g` is u's cotangent, from beyond `last` too."""
        if last - first == block:
            dv = dot("bhji,bjhd->bihd", inverses[first // block], g)
            dz = -dv if kind == "krr" else -x.coef[:, first:last] * dv
            zeros = jnp.zeros_like(wide(x.q[:, first:last]))
            return dv.astype(dtype), dz.astype(dtype), zeros, zeros
        middle = _middle(first, last, block)
        dv2, dz2, dq2, dk2 = solve(middle, last, g[:, middle - first :])
        rows = Softmax(z[:, middle:last], lse[:, middle:last], dz2)
        rectangle = _rectangle(kernel, x, first, middle, last)
        dq, dk, du = rectangle.backward(x.q[:, middle:last], x.k[:, first:middle], u[:, first:middle], rows)
        dv1, dz1, dq1, dk1 = solve(first, middle, g[:, : middle - first] + du)
        return _join((dv1, dz1, dq1, dk1 + dk), (dv2, dz2, dq2 + dq, dk2))

    dv, dz, dq, dk = solve(0, x.v.shape[1], wide(cotangent))
    triangles = Triangles(kernel, block, x.start, strict=kind == "delta")
    own_dq, own_dk, _ = triangles.backward(x.q, x.k, u, Softmax(z, lse, dz))
    dcoef = -(wide(dv) * (u if mixed is None else mixed)).sum(-1, keepdims=True)
    return Operands((dq + own_dq).astype(dtype), (dk + own_dk).astype(dtype), dv, dcoef, None)
