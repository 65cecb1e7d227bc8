"""The reference: each formula as written, quadratic in memory, differentiated by JAX."""

import jax
import jax.numpy as jnp
from jax import Array

from cubit_jax.ops.common import Kind, causal, dot, system, wide
from cubit_jax.ops.triangular import library_solve


def mix(kind: Kind, q: Array, k: Array, v: Array, coef: Array, start: Array | None) -> Array:
    """See `Kind`. Arrays are [batch, time, heads, dim]; `start` is where each token's document begins."""
    dtype, length = v.dtype, v.shape[1]
    q, k, v, coef = (wide(x).swapaxes(1, 2) for x in (q, k, v, coef))
    mask = causal(kind, length)
    if start is not None:
        mask &= jnp.arange(length) >= start.swapaxes(1, 2)
    scores = dot("bhid,bhjd->bhij", q, k)
    p = mask * jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(scores.dtype).min))
    out = dot("bhij,bhjd->bhid", p, v) if kind == "attention" else library_solve(system(kind, p, coef), v)
    return out.swapaxes(1, 2).astype(dtype)
