"""The reference: each formula as written, quadratic in memory, differentiated by JAX."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular

from cubit_jax.ops.common import Kind, causal, dot, system, wide
from cubit_jax.ops.partition import on_cpu


def _solve(m: Array, rhs: Array) -> Array:
    """`solve_triangular`, but on a CPU for one matrix at a time, even under a caller's `vmap`.

    There a batched solve blocks one of XLA's threads until others have done its work. Enough at once block them all.
    """
    if not on_cpu():
        return solve_triangular(m, rhs, lower=True)

    def each(trans: str, _: object, rhs: Array) -> Array:
        return jax.vmap(jax.vmap(sequential_vmap(partial(solve_triangular, lower=True, trans=trans))))(m, rhs)

    return lax.custom_linear_solve(partial(dot, "bhij,bhjd->bhid", m), rhs, partial(each, "N"), partial(each, "T"))


def mix(kind: Kind, q: Array, k: Array, v: Array, coef: Array, start: Array | None) -> Array:
    """See `Kind`. Arrays are [batch, time, heads, dim]; `start` is where each token's document begins."""
    dtype, length = v.dtype, v.shape[1]
    q, k, v, coef = (wide(x).swapaxes(1, 2) for x in (q, k, v, coef))
    mask = causal(kind, length)
    if start is not None:
        mask &= jnp.arange(length) >= start.swapaxes(1, 2)
    scores = dot("bhid,bhjd->bhij", q, k)
    p = mask * jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(scores.dtype).min))
    out = dot("bhij,bhjd->bhid", p, v) if kind == "attention" else _solve(system(kind, p, coef), v)
    return out.swapaxes(1, 2).astype(dtype)
