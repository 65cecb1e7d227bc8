"""The fused back end for Hopper GPUs: which kernel runs on which chunk, and in what order. See docs/kernels.md."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from cubit_jax.ops.common import Kind, wide
from cubit_jax.ops.mosaic_kernels import Chunk, Cotangent, Problem, gradients, softmax_rows, substitute
from cubit_jax.ops.mosaic_tiles import TILE
from cubit_jax.ops.xla import SAVED

_MULTIPROCESSORS = 132
_SHORTEST_CHUNK = 8


def chunking(pairs: int, blocks: int) -> tuple[int, int]:
    """How many chunks of how many blocks, for `pairs` = batch x heads.

    Substitution has one program a pair. If those cannot fill the GPU, chunks are made as short as still lets the
    parallel launches between them fill it.
    """
    longest = max(3 * _MULTIPROCESSORS // pairs, _SHORTEST_CHUNK) if pairs < 2 * _MULTIPROCESSORS else blocks
    count = math.ceil(blocks / longest)
    return count, math.ceil(blocks / count)


def _chunk(index: Array | int, blocks: int) -> Chunk:
    return Chunk(jnp.full(1, index * blocks, jnp.int32), blocks)


def _join(chunks: Array, axis: int = 1) -> Array:
    """Lay stacked chunks end to end along the time `axis`."""
    return lax.collapse(jnp.moveaxis(chunks, 0, axis), axis, axis + 2)


def _row_sums(a: Array, b: Array) -> Array:
    return (wide(a) * wide(b)).sum(-1).swapaxes(1, 2)


def _forward(kind: Kind, count: int, x: Problem, v: Array) -> dict[str, Any]:
    blocks = v.shape[1] // TILE // count
    if kind == "attention":
        rows = softmax_rows(kind, x, _chunk(0, blocks), v)
        return {"out": rows["mixed"], "lse": rows["lse"]}

    def solve_chunk(out: Array, index: Array) -> tuple[Array, Any]:
        rows = softmax_rows(kind, x, _chunk(index, blocks), out if count > 1 else None)
        solved = substitute(kind, x, _chunk(index, blocks), v, rows)
        out = lax.dynamic_update_slice_in_dim(out, solved["passed"], index * blocks * TILE, 1)
        return out, ({name: rows[name] for name in ("lse", "high", "low")}, solved.get("extra"))

    out, (rows, mixed) = lax.scan(solve_chunk, jnp.zeros_like(v), jnp.arange(count, dtype=jnp.int32))
    return {"out": out, "rows": rows, "mixed": mixed}


def _backward(kind: Kind, count: int, x: Problem, v: Array, saved: dict[str, Any], g: Array) -> tuple[Array, ...]:
    out, whole = saved["out"], _chunk(0, v.shape[1] // TILE)
    if kind == "attention":
        y = Cotangent(v, saved["lse"], g, _row_sums(g, out))
        keys = gradients(kind, x, y, "keys", whole)
        return gradients(kind, x, y, "queries", whole)["grad"], keys["grad"], keys["mixed"], jnp.zeros_like(x.coef)
    blocks = whole.blocks // count

    def solve_chunk(y: Cotangent, inputs: Any) -> tuple[Cotangent, Any]:
        index, rows, z = inputs
        chunk, at = _chunk(index, blocks), index * blocks * TILE
        beyond = gradients(kind, x, y, "beyond", chunk) if count > 1 else {}
        solved = substitute(kind, x, chunk, g, rows | {"mixed": beyond.get("mixed")}, transposed=True)
        dz, dv = solved["passed"], solved.get("extra", solved["passed"])
        cut = partial(lax.dynamic_slice_in_dim, start_index=at, slice_size=blocks * TILE, axis=1)
        dcoef = -_row_sums(dv, cut(out) if kind == "krr" else z)
        delta = _row_sums(dz, z) if kind == "delta" else _row_sums(dz, cut(v)) + cut(x.coef, axis=2) * dcoef
        y = y._replace(
            dz=lax.dynamic_update_slice_in_dim(y.dz, dz, at, 1),
            delta=lax.dynamic_update_slice_in_dim(y.delta, delta, at, 2),
        )
        return y, (beyond.get("grad"), solved.get("extra"), dcoef)

    y = Cotangent(out, _join(saved["rows"]["lse"], 2), jnp.zeros_like(g), jnp.zeros_like(x.coef))
    inputs = jnp.arange(count, dtype=jnp.int32), saved["rows"], saved["mixed"]
    y, (dk, dv, dcoef) = lax.scan(solve_chunk, y, inputs, reverse=True)
    dk = gradients(kind, x, y, "within", whole, blocks, None if dk is None else _join(dk))["grad"]
    queries = gradients(kind, x, y, "queries", whole)
    dq = queries["grad"]
    if kind == "krr":  # Take the rounding off the diagonal, whose large score would carry it into the scale's gradient.
        excess = queries["excess"].swapaxes(1, 2)[..., None]
        dq, dk = (dq - excess * x.k).astype(dq.dtype), (dk - excess * x.q).astype(dk.dtype)
    return dq, dk, y.dz if dv is None else _join(dv), _join(dcoef, 2)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mix(kind: Kind, count: int, x: Problem, v: Array) -> Array:
    return _forward(kind, count, x, v)["out"]


def _mix_forward(kind: Kind, count: int, x: Problem, v: Array) -> tuple[Array, Any]:
    saved = jax.tree.map(partial(checkpoint_name, name=SAVED), _forward(kind, count, x, v))
    return saved["out"], (x, v, saved)


def _mix_backward(kind: Kind, count: int, residuals: Any, g: Array) -> tuple[Any, Array]:
    x, v, saved = residuals
    dq, dk, dv, dcoef = _backward(kind, count, x, v, saved, g)
    return x._replace(q=dq, k=dk, coef=dcoef, start=None, end=None), dv


_mix.defvjp(_mix_forward, _mix_backward)


def mix(kind: Kind, q: Array, k: Array, v: Array, coef: Array, start: Array | None) -> Array:
    """`dense.mix` for bfloat16 heads of 64 or 128."""
    batch, length, heads, _ = v.shape
    blocks = math.ceil(length / TILE)
    count, blocks = (1, blocks) if kind == "attention" else chunking(batch * heads, blocks)
    time = jnp.arange(count * blocks * TILE, dtype=jnp.int32)
    start = jnp.zeros_like(coef, jnp.int32) if start is None else start.astype(jnp.int32)
    padding = (0, 0), (0, time.size - length), (0, 0), (0, 0)
    q, k, v, coef, start = (jnp.pad(a, padding) for a in (q, k, v, coef, start))
    coef, start = (a[..., 0].swapaxes(1, 2) for a in (coef, start))
    start = jnp.where(time < length, start, time)  # Each token of padding is a document of its own.
    last = jnp.roll(start == time, -1, axis=2)
    end = lax.cummin(jnp.where(last, time + 1, time.size), axis=2, reverse=True)
    return _mix(kind, count, Problem(q, k, coef, start, end), v)[:, :length]
