"""The three Hopper kernels: softmax rows, the serial substitution, and gradients.

Time is cut into blocks of 64 tokens, and those into chunks. Scores and `lse` are in base 2.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubit_jax.ops import mosaic_tiles as tiles
from cubit_jax.ops.common import Kind
from cubit_jax.ops.mosaic_tiles import (
    LOG2E,
    TILE,
    Ref,
    View,
    buffer,
    iota,
    load,
    per_column,
    per_row,
    product,
    put,
    store,
    stream,
)

_BF16 = jnp.bfloat16
_STAGES = {64: 3, 128: 2}  # As many as leave room for three, or two, programs on a multiprocessor.
_LOWEST = -1e30  # Below any score, but finite: a row may see nothing of a tile.


class Problem(NamedTuple):
    """What every launch reads. `q` and `k` are [batch, time, heads, dim], the rest [batch, heads, time]."""

    q: Array
    k: Array
    coef: Array
    start: Array
    end: Array


class Chunk(NamedTuple):
    """A run of `blocks` blocks from `first`, an int32[1]."""

    first: Array
    blocks: int


def _matrix(x: Problem, blocks: int, dtype: Any = _BF16, width: int | None = None) -> jax.ShapeDtypeStruct:
    batch, _, heads, dim = x.q.shape
    return jax.ShapeDtypeStruct((batch, blocks * TILE, heads, width or dim), dtype)


def _plus_diagonal(m: Array, term: Array | float) -> Array:
    return jnp.where(per_row(iota(0)) == per_column(iota(1)), m + term, m)


def _invert(m: Array, x_ref: Ref, spare: Ref) -> Array:
    """Invert a lower-triangular tile into `x_ref`, in bfloat16, and return the correction that this lacks.

    Each turn doubles the inverted diagonal blocks by block substitution. One Newton step then squares the error.
    """
    high, low = lax.optimization_barrier(tiles.split(-m))  # Or `m` stays in registers too.

    def double(level: Array, _: None) -> None:
        corners = jnp.where(per_row((iota(0) >> level) ^ 1) == per_column(iota(1) >> level), high, 0)
        put(spare, product((corners, x_ref)))
        put(x_ref, product((x_ref, spare), plus=plgpu.load(x_ref, layout=tiles.MATRIX).astype(jnp.float32)))

    pivots = jnp.where(per_row(iota(0)) == per_column(iota(1)), m, 0.0).sum(1)
    put(x_ref, _plus_diagonal(tiles.zeros(TILE), per_row(1 / pivots)))
    lax.fori_loop(jnp.int32(0), jnp.int32(TILE.bit_length() - 1), double, None)
    return product((x_ref, put(spare, _plus_diagonal(product((high, x_ref), (low, x_ref)), 1.0))))


def softmax_rows(kind: Kind, x: Problem, chunk: Chunk, values: Array | None) -> dict[str, Array]:
    """For the rows of `chunk`, in parallel: `lse`, and `mixed` = P values.

    For a solve, `mixed` covers the columns left of the chunk, and `high` + `low` inverts each diagonal block.
    """
    batch, _, heads, dim = x.q.shape
    solve = kind != "attention"

    def body(r: Any, program: Array) -> None:
        local = chunk.blocks - 1 - program  # The longest rows start first.
        base = r.base[0]
        i = base + local
        r.own.fetch(r.q, i)
        view = View(r.bounds, i, kind == "delta")
        total = plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), tiles.MATRIX.reduce(1))
        peak = total + _LOWEST
        if kind == "krr":  # By Cauchy-Schwarz, Cubit's largest score is on the diagonal.
            peak = (load(r.q, i).astype(jnp.float32) * load(r.k, i).astype(jnp.float32)).sum(1) * LOG2E
        q = r.own.wait()

        def step(j: Array, carry: Any, k: Ref, values: Ref = None) -> Any:
            peak, total, mixed = carry
            scores = view.scores(q, k, j)
            if kind != "krr":
                old, peak = peak, jnp.maximum(peak, scores.max(1) * LOG2E)
                decay = jnp.exp2(old - peak)
                total, mixed = total * decay, None if mixed is None else mixed * per_row(decay, dim)
            e = jnp.exp2(scores * LOG2E - per_row(peak))
            return peak, total + e.sum(1), None if mixed is None else product((e.astype(_BF16), values), plus=mixed)

        known = jnp.maximum(base, view.first) if solve else view.stop
        if values is not None:
            sources = (r.k, r.keys), (r.values, r.value_tiles)
            peak, total, mixed = stream(sources, view.first, known, step, (peak, total, tiles.zeros(dim)))
        mixed_peak = peak
        if solve:
            peak, total, _ = stream([(r.k, r.keys)], known, view.stop, step, (peak, total, None))
        lse = peak + jnp.log2(jnp.where(total == 0, 1.0, total))  # DeltaFormer's first token sees nothing.
        store(r.lse, local, lse)
        if values is not None:
            store(r.mixed, local, mixed * per_row(jnp.exp2(mixed_peak - lse), dim), None if solve else q)
        if solve:
            k = r.keys.slots.at[lax.rem(i, jnp.int32(_STAGES[dim]))]  # The diagonal came last, so it is still there.
            p = jnp.exp2(view.scores(q, k, i) * LOG2E - per_row(lse))
            coef = per_row(load(r.coef, i))
            if kind == "delta":
                store(r.diagonal, local, p, r.square.at[0])
            m = _plus_diagonal(p, coef) if kind == "krr" else _plus_diagonal(coef * p, 1.0)
            low = _invert(m, r.square.at[0], r.square.at[1])
            plgpu.copy_smem_to_gmem(r.square.at[0], tiles.tile(r.high, local))
            store(r.low, local, low, r.square.at[1])

    square = _matrix(x, chunk.blocks, width=TILE) if solve else None
    inputs = {"base": chunk.first, "q": x.q, "k": x.k, "values": values, "coef": x.coef, "bounds": x.start}
    outputs = {
        "lse": jax.ShapeDtypeStruct((batch, heads, chunk.blocks * TILE), jnp.float32),
        "mixed": None if values is None else _matrix(x, chunk.blocks, jnp.float32 if solve else _BF16),
        "high": square,
        "low": square,
        "diagonal": square if kind == "delta" else None,
    }
    scratch = {
        "own": buffer(1, dim),
        "keys": buffer(_STAGES[dim], dim),
        "value_tiles": None if values is None else buffer(_STAGES[dim], dim),
        "square": tiles.shared(2, TILE) if solve else None,
    }
    return tiles.launch(f"{kind}_rows", body, chunk.blocks, inputs, outputs, scratch)


def substitute(
    kind: Kind, x: Problem, chunk: Chunk, rhs: Array, rows: dict[str, Array], transposed: bool = False
) -> dict[str, Array]:
    """Solve `chunk` block by block, one program a head, given what `softmax_rows` returns for it.

    `passed` is what later blocks multiply by P: the solution, times coef in DeltaFormer's transposed solve.
    DeltaFormer's `extra` is P u or, if `transposed`, the solution itself.
    """
    dim, weighted = x.q.shape[-1], kind == "delta"

    def body(r: Any, _: Array) -> None:
        base = r.base[0]
        others = r.others.at[pl.ds(base * TILE, chunk.blocks * TILE)]
        sources = [(others, r.other_tiles), (r.passed, r.solved), *([(r.lse, r.lses)] if transposed else [])]

        def solve_block(turn: Array, _: None) -> None:
            local = chunk.blocks - 1 - turn if transposed else turn
            i = base + local
            r.own.fetch(r.owners, i)
            r.inverse.fetch(r.high, local, 0)
            r.inverse.fetch(r.low, local, 1)
            view = View(r.bounds, i, weighted, transposed)
            lse = None if transposed else load(r.lse, local)
            weight: Any = load(r.coef, i) if weighted else None
            first, stop = jnp.maximum(view.first - base, 0), jnp.minimum(view.stop - base, chunk.blocks)
            first, stop = (local + 1, stop) if transposed else (first, local)

            def step(j: Array, mixed: Array, other: Ref, solved: Ref, lses: Ref = None) -> Array:
                scores = view.scores(own, other, base + j) * LOG2E
                p = jnp.exp2(scores - (tiles.columns(lses) if lse is None else per_row(lse)))
                return product((p.astype(_BF16), solved), plus=mixed)

            mixed, given = tiles.zeros(dim) if r.mixed is None else load(r.mixed, local), load(r.rhs, i)
            own = r.own.wait()
            mixed = stream(sources, first, stop, step, mixed)
            rest = given.astype(jnp.float32) - (mixed * per_row(weight, dim) if weighted and not transposed else mixed)
            upper, lower = (put(r.solved.slots.at[n], term) for n, term in enumerate(tiles.split(rest)))
            high, low = (tiles.transpose(r.inverse.wait(n)) if transposed else r.inverse.wait(n) for n in range(2))
            solution = product((low, upper), (high, lower), (high, upper))
            store(r.passed, local, solution * per_row(weight, dim) if weighted and transposed else solution, own)
            if weighted:
                store(
                    r.extra, local, solution if transposed else product((load(r.diagonal, local), own), plus=mixed), own
                )

        lax.fori_loop(jnp.int32(0), jnp.int32(chunk.blocks), solve_block, None)

    owners, others, bounds = (x.k, x.q, x.end) if transposed else (x.q, x.k, x.start)
    inputs = {"base": chunk.first, "owners": owners, "others": others, "bounds": bounds, "coef": x.coef, "rhs": rhs}
    outputs = {"passed": _matrix(x, chunk.blocks), "extra": _matrix(x, chunk.blocks) if weighted else None}
    scratch = {
        "own": buffer(1, dim),
        "inverse": buffer(2, TILE),
        "other_tiles": buffer(_STAGES[dim], dim),
        "solved": buffer(_STAGES[dim], dim),
        "lses": buffer(_STAGES[dim]) if transposed else None,
    }
    name = f"{kind}_substitute" + "_back" * transposed
    return tiles.launch(name, body, 1, inputs | {"mixed": None} | rows, outputs, scratch)


class Cotangent(NamedTuple):
    """For z = P `values`: `dz` is its cotangent (negated, in a solve), and `delta` is rowsum(dz z)."""

    values: Array
    lse: Array
    dz: Array
    delta: Array


def gradients(
    kind: Kind, x: Problem, y: Cotangent, part: str, chunk: Chunk, period: int = 0, before: Array | None = None
) -> dict[str, Array]:
    """For the blocks of `chunk`, in parallel: `grad`, of queries or keys, and for some parts `mixed` = P^T dz.

    queries  dq and, for Cubit, `excess`: the row sums of dS, which only rounding keeps from zero
    keys     dk and `mixed`
    beyond   dk and `mixed` in float32, from the rows after the chunk
    within   `before` + dk from the rows of each key's own chunk, where chunks are `period` blocks long
    """
    dim = x.q.shape[-1]
    transposed, mixing = part != "queries", part in ("keys", "beyond")

    def body(r: Any, program: Array) -> None:
        local = program if transposed else chunk.blocks - 1 - program  # The longest start first.
        i = r.base[0] + local
        r.own.fetch(r.k if transposed else r.q, i, 0)
        r.own.fetch(r.values if transposed else r.dz, i, 1)
        view = View(r.bounds, i, kind == "delta", transposed)
        first, stop = view.first, view.stop
        if part == "beyond":
            first = r.base[0] + chunk.blocks
        if part == "within":
            stop = jnp.minimum(stop, i - lax.rem(i, jnp.int32(period)) + period)
        arrays = (r.q, r.dz, r.lse, r.delta) if transposed else (r.k, r.values)
        statistics = () if transposed else (load(r.lse, i), load(r.delta, i))
        spread = tiles.columns if transposed else per_row
        own, own_factor = r.own.wait(0), r.own.wait(1)

        def step(j: Array, carry: Any, other: Ref, factor: Ref, *streamed: Ref) -> Any:
            (grad, mixed, excess), (lse, delta) = carry, streamed or statistics
            p = jnp.exp2(view.scores(own, other, j) * LOG2E - spread(lse))
            if mixing:
                mixed = product((p.astype(_BF16), factor), plus=mixed)
            dp = product((own_factor, tiles.transpose(factor)))
            ds = (p * (dp - spread(delta) if kind == "attention" else spread(delta) - dp)).astype(_BF16)
            excess = None if excess is None else excess + ds.astype(jnp.float32).sum(1)
            return product((ds, other), plus=grad), mixed, excess

        sums = tiles.zeros(dim) if before is None else load(r.before, i), tiles.zeros(dim) if mixing else None
        excess = None if r.excess is None else tiles.zeros(TILE).sum(1)
        grad, mixed, excess = stream(list(zip(arrays, r.streams, strict=True)), first, stop, step, (*sums, excess))
        if excess is not None:
            store(r.excess, local, excess)
        store(r.grad, local, grad, own)
        if mixing:
            store(r.mixed, local, mixed, own_factor)

    result = _matrix(x, chunk.blocks, jnp.float32 if part == "beyond" else _BF16)
    inputs = {"base": chunk.first, "q": x.q, "k": x.k, "bounds": x.end if transposed else x.start, "before": before}
    widths = (dim, dim, None, None) if transposed else (dim, dim)
    scratch = {"own": buffer(2, dim), "streams": [buffer(_STAGES[dim], width) for width in widths]}
    excess = jax.ShapeDtypeStruct(x.coef.shape, jnp.float32) if kind == "krr" and not transposed else None
    outputs = {"grad": result, "mixed": result if mixing else None, "excess": excess}
    return tiles.launch(f"{kind}_{part}", body, chunk.blocks, inputs | y._asdict(), outputs, scratch)
