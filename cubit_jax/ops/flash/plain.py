"""The kernel in plain JAX, quadratic in memory. It stands in for a vendor's on a CPU, and rounds where they do."""

import jax
import jax.numpy as jnp
from jax import Array

from cubit_jax.ops.common import dot, wide
from cubit_jax.ops.flash.kernel import Corner, Gradients, Kernel, Mask, Staircase, Triangle


def _dot(spec: str, a: Array, b: Array) -> Array:
    """The CPU of jax 0.11 fails on some bfloat16 products. Widening changes none of them."""
    return dot(spec, wide(a), wide(b))


def _first(count: Array, x: Array) -> Array:
    return jnp.arange(x.shape[1]) < count[:, None]


def _scores(q: Array, k: Array, mask: Mask) -> Array:
    scores = _dot("bihd,bjhd->bhij", q, k)
    if isinstance(mask, Triangle | Staircase):
        return jnp.where(mask.dense(k.shape[1]), scores, -jnp.inf)
    if isinstance(mask, Corner):
        seen = _first(mask.rows, q)[:, None, :, None] & _first(mask.columns, k)[:, None, None]
        return jnp.where(seen, scores, -jnp.inf)
    return scores


def _spoil(x: Array, count: Array) -> Array:
    """NaN where a vendor's kernel promises nothing, so that the tests notice if it is used."""
    return jnp.where(_first(count, x)[..., None, None], x, jnp.nan)


@jax.jit
def _forward(q: Array, k: Array, v: Array, mask: Mask) -> tuple[Array, Array]:
    scores = _scores(q, k, mask)
    peak = scores.max(-1, keepdims=True)  # A row that sees nothing becomes NaN.
    e = jnp.exp(scores - peak)
    total = e.sum(-1, keepdims=True)
    out = _dot("bhij,bjhd->bhid", e.astype(v.dtype), v) / total
    return out.swapaxes(1, 2).astype(v.dtype), (peak + jnp.log(total)).swapaxes(1, 2)


@jax.jit
def _backward(q: Array, k: Array, v: Array, mask: Mask, out: Array, lse: Array, dout: Array) -> Gradients:
    p = jnp.exp(_scores(q, k, mask) - lse.swapaxes(1, 2))
    offset = (wide(dout) * out).sum(-1, keepdims=True).swapaxes(1, 2)
    ds = (p * (_dot("bihd,bjhd->bhij", dout, v) - offset)).astype(v.dtype)
    dq = _dot("bhij,bjhd->bihd", ds, k).astype(v.dtype)
    dk = _dot("bhij,bihd->bjhd", ds, q).astype(v.dtype)
    dv = _dot("bhij,bihd->bjhd", p.astype(v.dtype), dout).astype(v.dtype)
    if isinstance(mask, Corner):
        return _spoil(dq, mask.rows), _spoil(dk, mask.columns), _spoil(dv, mask.columns)
    return dq, dk, dv


KERNEL = Kernel(_forward, _backward, longest_triangle=256)
