"""The blockwise sweep in plain XLA: two matrix products a tile forward, five backward.

One sweep serves all three kinds. A solve is attention over its own result, so its backward pass is
attention's, once each row block has solved for the cotangent that it passes on. See docs/mixers.md.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from cubit_jax.ops.common import SAVED, Kind, Operands, causal, dot, pad_time, system, wide
from cubit_jax.ops.exponential import exp
from cubit_jax.ops.tiling import Tiling, first_block
from cubit_jax.ops.triangular import solve_lower

_nn = partial(dot, "hij,hjk->hik")
_nt = partial(dot, "hij,hkj->hik")
_tn = partial(dot, "hji,hjk->hik")


class Result(NamedTuple):
    out: Array
    lse: Array
    mixed: Array | None  # P u, for `delta` alone: it follows from the others only by dividing by coef.


def _scores(rows: Operands, k: Array, block: Array, mask: Array | None = None) -> Array:
    """One tile of q k^T, with -inf outside the row's document and outside `mask`."""
    scores = _nt(rows.q, k)
    tile = scores.shape[-1]
    if rows.start is not None:
        inside = jnp.arange(tile) >= rows.start - block * tile
        mask = inside if mask is None else inside & mask
    return scores if mask is None else jnp.where(mask, scores, -jnp.inf)


def _columns_before(i: Array, rows: Operands, step: Callable[[Array, Any], Any], carry: Any) -> Any:
    """Fold `step` over the tiles left of row block `i`'s diagonal that hold part of its documents."""
    return lax.fori_loop(jnp.int32(0) if rows.start is None else first_block(rows.start), i, step, carry)


def _forward(kind: Kind, tiling: Tiling, x: Operands) -> Result:
    dtype = x.v.dtype

    def row_block(group: Array, i: Array, result: Result) -> Result:
        rows = tiling.read(x, group, i)

        def column(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            acc, total, peak = carry
            k, values = tiling.read((x.k, x.v if kind == "attention" else result.out), group, j)
            scores = _scores(rows, k, j)
            if kind != "krr":  # By Cauchy-Schwarz, Cubit's largest score is on the diagonal.
                old, peak = peak, jnp.maximum(peak, scores.max(-1, keepdims=True))
                acc, total = acc * exp(old - peak), total * exp(old - peak)
            e = exp(scores - peak)
            return acc + _nn(e.astype(dtype), values), total + e.sum(-1, keepdims=True), peak

        scores = _scores(rows, rows.k, i, causal(kind, tiling.tile))
        peak = scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
        zeros = jnp.zeros_like(wide(rows.v)), jnp.zeros_like(peak)
        acc, total, peak = _columns_before(i, rows, column, (*zeros, peak))
        e = exp(scores - peak)
        total += e.sum(-1, keepdims=True)
        total = jnp.where(total == 0, 1, total)  # DeltaFormer's first token sees nothing.
        mixed = None
        if kind == "attention":
            out = (acc + _nn(e.astype(dtype), rows.v)) / total
        else:
            p, left = e * (1 / total), acc / total
            rest = rows.v - (left if kind == "krr" else rows.coef * left)
            out = solve_lower(system(kind, p, rows.coef), rest)
            mixed = left + _nn(p, out) if kind == "delta" else None
        return tiling.write(result, group, i, Result(out, peak + jnp.log(total), mixed))

    def sweep_group(group: Array, result: Result) -> Result:
        return _loop(tiling.blocks, partial(row_block, group), result)

    empty = jnp.zeros_like(x.v)
    result = Result(empty, jnp.zeros_like(x.coef), empty if kind == "delta" else None)
    return _loop(tiling.groups, sweep_group, result)


def _backward(kind: Kind, tiling: Tiling, x: Operands, result: Result, cotangent: Array) -> Operands:
    dtype = x.v.dtype
    columns = x.k, x.v if kind == "attention" else result.out

    def row_block(group: Array, i: Array, grads: Operands, dk_sums: Array, dv_sums: Array) -> Any:
        rows, (out, lse, mixed), g = tiling.read((x, result, cotangent), group, i)
        p = exp(_scores(rows, rows.k, i, causal(kind, tiling.tile)) - lse)
        # `dz` is the cotangent of the product z = P @ values.
        if kind == "attention":
            values, z, dz, dcoef = rows.v, out, g, jnp.zeros_like(rows.coef)
            dv = dv_sums[i] + _tn(p.astype(dtype), g)
        else:
            dv = solve_lower(system(kind, p, rows.coef), g + dv_sums[i], transpose=True)
            z, dz = (rows.v - rows.coef * out, -dv) if mixed is None else (mixed, -rows.coef * dv)
            values, dcoef = out, -(dv * (out if mixed is None else mixed)).sum(-1, keepdims=True)
        dz = dz.astype(dtype)
        delta = (wide(dz) * z).sum(-1, keepdims=True)

        def score_gradients(p: Array, k: Array, values: Array) -> tuple[Array, Array, Array]:
            ds = (p * (_nt(dz, values) - delta)).astype(dtype)
            return _nn(ds, k), _tn(ds, rows.q), wide(ds).sum(-1, keepdims=True)

        def column(j: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            dq, excess, dk_sums, dv_sums = carry
            k, values = tiling.read(columns, group, j)
            p = exp(_scores(rows, k, j) - lse)
            dq_j, dk_j, excess_j = score_gradients(p, k, values)
            dv_j = _tn(p.astype(dtype), dz)
            return dq + dq_j, excess + excess_j, _add(dk_sums, j, dk_j), _add(dv_sums, j, dv_j)

        dq, dk, excess = score_gradients(p, rows.k, values)
        dq, excess, dk_sums, dv_sums = _columns_before(i, rows, column, (dq, excess, dk_sums, dv_sums))
        if kind == "krr" and dtype == jnp.bfloat16:
            # A row of ds sums to 0. Rounding leaves an excess that would swamp the scale's gradient, a sum
            # over every token. Most of it is on the diagonal, where Cubit's weights are largest.
            dq, dk = dq - excess * rows.k, dk - excess * rows.q
        grads = tiling.write(grads, group, i, Operands(dq, dk_sums[i] + dk, dv, dcoef, None))
        return grads, dk_sums, dv_sums

    def sweep_group(group: Array, grads: Operands) -> Operands:
        sums = (tiling.zeros(wide(a)) for a in columns)  # Over the later rows.
        last = tiling.blocks - 1
        return _loop(tiling.blocks, lambda n, carry: row_block(group, last - n, *carry), (grads, *sums))[0]

    return _loop(tiling.groups, sweep_group, jax.tree.map(jnp.zeros_like, x._replace(start=None)))


def _loop(count: int, step: Callable[[Array, Any], Any], carry: Any) -> Any:
    indices = jnp.arange(count, dtype=jnp.int32)
    return lax.scan(lambda carry, index: (step(index, carry), None), carry, indices)[0]


def _add(sums: Array, block: Array, term: Array) -> Array:
    return lax.dynamic_update_index_in_dim(sums, sums[block] + term, block, 0)


def _sweep(sweep: Callable[..., Any], kind: Kind, tiling: Tiling, x: Operands, *more: Any) -> Any:
    padded = jax.tree.map(partial(pad_time, unit=tiling.tile), (x, *more))
    return jax.tree.map(tiling.unpad, sweep(kind, tiling, *padded))


def mix(kind: Kind, q: Array, k: Array, v: Array, coef: Array, start: Array | None, window: int | None = None) -> Array:
    """`dense.mix` in memory linear in length. `window` is already in `start`, and only sizes the tiles."""
    batch, length, heads, _ = q.shape
    return _mix(kind, Tiling.choose(batch, length, heads, window), Operands(q, k, v, coef, start))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mix(kind: Kind, tiling: Tiling, x: Operands) -> Array:
    return _sweep(_forward, kind, tiling, x).out


def _mix_forward(kind: Kind, tiling: Tiling, x: Operands) -> tuple[Array, tuple[Operands, Result]]:
    result = jax.tree.map(partial(checkpoint_name, name=SAVED), _sweep(_forward, kind, tiling, x))
    return result.out, (x, result)


def _mix_backward(kind: Kind, tiling: Tiling, saved: tuple[Operands, Result], cotangent: Array) -> tuple[Operands]:
    return (_sweep(_backward, kind, tiling, *saved, cotangent),)


_mix.defvjp(_mix_forward, _mix_backward)
