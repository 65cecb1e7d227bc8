"""Cubit's and DeltaFormer's solves, by halves: solve the first, mix it into the second, and solve that.

The kernel does the mixing. What is left is the blocks on the diagonal, which are all inverted beforehand.
Lengths here are multiples of the block. See docs/kernels.md.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cubit_jax.ops.common import Kind, Operands, dot, rounded, system, wide
from cubit_jax.ops.flash import attention
from cubit_jax.ops.flash.kernel import Kernel
from cubit_jax.ops.flash.pieces import Band, Rectangle, Softmax, Triangles, below, fold
from cubit_jax.ops.triangular import library_solve


class Solved(NamedTuple):
    out: Array
    lse: Array
    inverses: list[Array]  # Of the diagonal blocks, transposed. Each is [batch, heads, block, block].
    extra: Array
    """What gives z = P u for u as it was rounded. For `delta` it is z, which would otherwise take dividing by coef.

    For `krr` it is the residual z + coef u - v, as far as each token's own rounding makes it.
    """


def block_size(length: int) -> int:
    """Larger blocks take fewer launches, but their inverses cost more memory and arithmetic."""
    return 128 if length <= 2048 else 256


def _middle(first: int, last: int, block: int) -> int:
    """The first half is a power of two blocks, which keeps the shapes to compile few."""
    blocks = (last - first) // block
    return first + block * 2 ** ((blocks - 1).bit_length() - 1)


def _between(arrays: Any, first: int, last: int) -> Any:
    return jax.tree.map(lambda x: x[:, first:last], arrays)


def _join(earlier: Any, later: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=1), earlier, later)


def _rectangle(kernel: Kernel, x: Operands, first: int, middle: int, last: int) -> Rectangle | Band:
    return below(kernel, None if x.start is None else x.start[:, middle:last] - first)


def _inverses(kind: Kind, x: Operands, lse: Array, triangles: Triangles) -> list[Array]:
    block, (batch, _, heads, _) = triangles.size, x.q.shape
    q, k, coef, lse = (fold(a, block).swapaxes(1, 2) for a in (x.q, x.k, x.coef, lse))
    p = jnp.exp(jnp.where(triangles.mask.dense(block), dot("bhid,bhjd->bhij", q, k) - lse, -jnp.inf))
    m = system(kind, p, coef)
    inverses = library_solve(m, jnp.zeros_like(m) + jnp.eye(block, dtype=m.dtype))
    transposed = inverses.mT.reshape(batch, -1, heads, block, block)  # The library's results are column-major.
    return [transposed[:, n] for n in range(transposed.shape[1])]


def forward(kernel: Kernel, kind: Kind, x: Operands, block: int) -> Solved:
    triangles, dtype = Triangles(kernel, block, x.start, strict=kind == "delta"), x.v.dtype
    _, lse = attention.forward(kernel, x.q, x.k, x.k, x.start, triangles.strict)
    inverses = _inverses(kind, x, lse, triangles)

    def solve_block(first: int, last: int, known: Array) -> tuple[Array, Array]:
        (v, coef), inverse = _between((x.v, x.coef), first, last), inverses[first // block]
        exact = dot("bhji,bjhd->bihd", inverse, v - (known if kind == "krr" else coef * known))
        if kind == "delta":
            return exact.astype(dtype), known
        u = rounded(exact, dtype)
        reciprocal_pivots = jnp.diagonal(inverse, axis1=2, axis2=3).swapaxes(1, 2)[..., None]
        return u.astype(dtype), ((u - exact) / reciprocal_pivots).astype(dtype)

    def solve(first: int, last: int, known: Array) -> tuple[Array, Array]:
        """u, and Cubit's residual or the part of P u left of the diagonal blocks. `known` is that left of `first`."""
        if last - first == block:
            return solve_block(first, last, known)
        middle = _middle(first, last, block)
        earlier = solve(first, middle, known[:, : middle - first])
        rectangle = _rectangle(kernel, x, first, middle, last)
        out, own = rectangle.forward(x.q[:, middle:last], x.k[:, first:middle], earlier[0])
        share = jnp.exp(own - lse[:, middle:last])
        return _join(earlier, solve(middle, last, known[:, middle - first :] + share * out))

    u, extra = solve(0, x.v.shape[1], jnp.zeros_like(wide(x.v)))
    if kind == "delta":
        out, own = triangles.forward(x.q, x.k, u)
        extra = (extra + jnp.exp(own - lse) * out).astype(dtype)
    return Solved(u, lse, inverses, extra)


def backward(kernel: Kernel, kind: Kind, x: Operands, solved: Solved, cotangent: Array) -> Operands:
    """A solve is attention over its own result z = P u, so its gradient is attention's, once z's cotangent is known.

    That cotangent is -dv for Cubit, and -coef dv for DeltaFormer. The kernel is given its negative, to save a copy.
    """
    (u, lse, inverses, extra), dtype = solved, x.v.dtype
    block = inverses[0].shape[-1]
    exact_z = x.v - x.coef * u + extra if kind == "krr" else wide(extra)
    z = rounded(exact_z, dtype)

    def rows(first: int, last: int, dv: Array) -> Softmax:
        minus_dz = dv if kind == "krr" else (x.coef[:, first:last] * dv).astype(dtype)
        return Softmax(z[:, first:last].astype(dtype), lse[:, first:last], minus_dz)

    def solve(first: int, last: int, g: Array) -> tuple[Array, Array, Array]:
        """dv, and -dq and -dk without the diagonal blocks' shares. `g` is u's cotangent, from beyond `last` too."""
        if last - first == block:
            zeros = jnp.zeros_like(wide(x.q[:, first:last]))
            return dot("bhij,bjhd->bihd", inverses[first // block], g).astype(dtype), zeros, zeros
        middle = _middle(first, last, block)
        dv2, dq2, dk2 = solve(middle, last, g[:, middle - first :])
        rectangle, softmax = _rectangle(kernel, x, first, middle, last), rows(middle, last, dv2)
        dq, dk, du = rectangle.backward(x.q[:, middle:last], x.k[:, first:middle], u[:, first:middle], softmax)
        dv1, dq1, dk1 = solve(first, middle, g[:, : middle - first] - du)
        return _join((dv1, dq1, dk1 + dk), (dv2, dq2 + dq, dk2))

    dv, dq, dk = solve(0, x.v.shape[1], wide(cotangent))
    triangles = Triangles(kernel, block, x.start, strict=kind == "delta")
    own_dq, own_dk, _ = triangles.backward(x.q, x.k, u, rows(0, x.v.shape[1], dv))
    dq, dk = -(dq + own_dq), -(dk + own_dk)
    if kind == "krr":
        # A row of the scores' gradient sums to 0, but the kernel's is off by the rounding of z. Where P is nearly I,
        # as it is in a trained model, that excess is on the diagonal and can be larger than the gradient itself.
        excess = (wide(dv) * (z - exact_z)).sum(-1, keepdims=True)
        dq, dk = dq - excess * x.k, dk - excess * x.q
    dcoef = -(wide(dv) * (u if kind == "krr" else extra)).sum(-1, keepdims=True)
    return Operands(dq.astype(dtype), dk.astype(dtype), dv, dcoef, None)
