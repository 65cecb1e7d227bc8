"""The fused back end for Hopper GPUs: padding, and the gradient rule around its kernels. See docs/hopper.md."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from cubit_jax.ops.common import SAVED, Kind, wide
from cubit_jax.ops.mosaic.kernels import Problem, forward, key_gradients, query_gradients
from cubit_jax.ops.mosaic.tiles import TILE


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


def _bounds(start: Array | None, batch: int, length: int, padding: int) -> tuple[Array, Array]:
    """The first token that each sees, and the first that no longer sees it. A token of padding sees only itself."""
    time = jnp.broadcast_to(jnp.arange(length + padding, dtype=jnp.int32), (batch, length + padding))
    if start is None:
        return jnp.where(time < length, 0, time), jnp.maximum(length, time + 1)
    start = jnp.concatenate([start[:, :, 0, 0].astype(jnp.int32), time[:, length:]], axis=1)
    # Starts never decrease, so the tokens that start at or before a token are those up to the last that sees it.
    return start, jax.vmap(lambda row: jnp.bincount(row, length=len(row)))(start).cumsum(1, dtype=jnp.int32)


def mix(kind: Kind, q: Array, k: Array, v: Array, coef: Array, start: Array | None) -> Array:
    """`dense.mix` for bfloat16 heads of 64 or 128. All heads must have the same `start`."""
    batch, length = v.shape[:2]
    padding = -length % TILE
    q, k, v, coef = (jnp.pad(a, ((0, 0), (0, padding), (0, 0), (0, 0))) for a in (q, k, v, coef))
    problem = Problem(q, k, v, coef[..., 0].swapaxes(1, 2), *_bounds(start, batch, length, padding))
    return _mix(kind, problem)[:, :length]
