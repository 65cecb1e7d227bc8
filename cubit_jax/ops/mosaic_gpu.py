"""The fused back end for Hopper GPUs: padding, and the gradient rule around its kernels. See docs/hopper.md."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from cubit_jax.ops.common import Kind, wide
from cubit_jax.ops.mosaic_kernels import Problem, forward, key_gradients, query_gradients
from cubit_jax.ops.mosaic_tiles import TILE
from cubit_jax.ops.xla import SAVED


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix(kind: Kind, x: Problem) -> Array:
    return forward(kind, x)["out"]


def _mix_forward(kind: Kind, x: Problem) -> tuple[Array, Any]:
    saved = jax.tree.map(partial(checkpoint_name, name=SAVED), forward(kind, x))
    return saved["out"], (x, saved)


def _mix_backward(kind: Kind, residuals: Any, g: Array) -> tuple[Any]:
    x, saved = residuals
    if kind == "attention":
        numbers = saved["lse"], -(wide(g) * wide(saved["out"])).sum(-1).swapaxes(1, 2)
        statistics = lax.collapse(jnp.stack([a.reshape(*a.shape[:2], -1, TILE) for a in numbers], 3), 2)
        keys = key_gradients(kind, x, saved, g, statistics)
        queries = query_gradients(kind, x, x.v, g, statistics)
    else:
        keys = key_gradients(kind, x, saved, g, None)
        queries = query_gradients(kind, x, saved["out"], keys["dz"], keys["statistics"])
    dq, dk = queries["dq"], keys["dk"]
    if kind == "krr":  # Take the rounding off the diagonal, whose large score would carry it into the scale's gradient.
        excess = queries["excess"].swapaxes(1, 2)[..., None]
        dq, dk = (dq - excess * x.k).astype(dq.dtype), (dk - excess * x.q).astype(dk.dtype)
    return (x._replace(q=dq, k=dk, v=keys["dv"], coef=keys.get("dcoef"), start=None, end=None),)


_mix.defvjp(_mix_forward, _mix_backward)


def mix(kind: Kind, q: Array, k: Array, v: Array, coef: Array, start: Array | None) -> Array:
    """`dense.mix` for bfloat16 heads of 64 or 128."""
    length = v.shape[1]
    time = jnp.arange(length + -length % TILE, dtype=jnp.int32)
    start = jnp.zeros_like(coef, jnp.int32) if start is None else start.astype(jnp.int32)
    padding = (0, 0), (0, time.size - length), (0, 0), (0, 0)
    q, k, v, coef, start = (jnp.pad(a, padding) for a in (q, k, v, coef, start))
    coef, start = (a[..., 0].swapaxes(1, 2) for a in (coef, start))
    start = jnp.where(time < length, start, time)  # Each token of padding is a document of its own.
    last = jnp.roll(start == time, -1, axis=2)
    end = lax.cummin(jnp.where(last, time + 1, time.size), axis=2, reverse=True)
    return _mix(kind, Problem(q, k, v, coef, start, end))[:, :length]
