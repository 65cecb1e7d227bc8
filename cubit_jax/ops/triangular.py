"""Batched lower-triangular solves: the library's, and one made of matrix products.

`solve_triangular` calls LAPACK on a CPU, whose threads fight XLA's inside a loop and halve the
sweep's speed. `solve_lower` is block substitution, which is as stable; a power series would not be.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular

from cubit_jax.ops.common import dot
from cubit_jax.ops.partition import on_cpu

_LEAF = 16
_BLOCKS = 4


def _product(a: Array, b: Array, transpose: bool = False) -> Array:
    return dot("...ji,...jk->...ik" if transpose else "...ij,...jk->...ik", a, b)


def library_solve(m: Array, rhs: Array) -> Array:
    """`solve_triangular`, but on a CPU for one matrix at a time, even under a caller's `vmap`.

    There a batched solve blocks one of XLA's threads until others have done its work. Enough at once block them all.
    """
    if not on_cpu():
        return solve_triangular(m, rhs, lower=True)

    def each(trans: str, _: object, rhs: Array) -> Array:
        one = sequential_vmap(partial(solve_triangular, lower=True, trans=trans))
        return jnp.vectorize(one, signature="(n,n),(n,d)->(n,d)")(m, rhs)

    return lax.custom_linear_solve(partial(_product, m), rhs, partial(each, "N"), partial(each, "T"))


def _substitute(m: Array) -> Array:
    """Invert small matrices by elimination, with the batch innermost so that it vectorises."""
    size = m.shape[-1]
    columns = m.reshape(-1, size, size).T
    eye = jnp.eye(size, dtype=m.dtype)[..., None]
    pivots = (columns * eye).sum(0)
    multipliers = columns * (1 - eye) / pivots[:, None]

    def eliminate(j: Array, x: Array) -> Array:
        return x - multipliers[j][:, None] * x[j]

    x = lax.fori_loop(0, size - 1, eliminate, eye + jnp.zeros_like(columns), unroll=not on_cpu())
    return jnp.moveaxis(x / pivots[:, None], -1, 0).reshape(m.shape)


def _invert(m: Array) -> Array:
    size = m.shape[-1]
    if size <= _LEAF or size % 2:
        return _substitute(m)
    half = size // 2
    top, bottom = _invert(jnp.stack([m[..., :half, :half], m[..., half:, half:]]))
    corner = -_product(bottom, _product(m[..., half:, :half], top))
    return jnp.block([[top, jnp.zeros_like(top)], [corner, bottom]])


def solve_lower(m: Array, rhs: Array, transpose: bool = False) -> Array:
    """Solve m x = rhs, or its transpose, for lower-triangular `m` whose size is a multiple of 4."""
    step = m.shape[-1] // _BLOCKS
    blocks = [slice(i * step, (i + 1) * step) for i in range(_BLOCKS)]
    inverses = _invert(jnp.stack([m[..., block, block] for block in blocks]))
    x = rhs[..., :0, :]
    for i in sorted(range(_BLOCKS), reverse=transpose):
        block = blocks[i]
        known = m[..., block.stop :, block] if transpose else m[..., block, : block.start]
        part = _product(inverses[i], rhs[..., block, :] - _product(known, x, transpose), transpose)
        x = jnp.concatenate([part, x] if transpose else [x, part], axis=-2)
    return x
