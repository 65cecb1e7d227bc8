"""The three Hopper kernels: the forward sweep, the keys' gradient and the queries' gradient.

Each is flash attention's. A solve's program also waits for the blocks that it mixes, and then solves for its own.
Scores and `lse` are in base 2. `statistics` holds each block's 64 `lse` and then its 64 offsets, -rowsum(dz z),
where z = P values, and dz is its cotangent.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubit_jax.ops.common import Kind, wide
from cubit_jax.ops.mosaic import tiles
from cubit_jax.ops.mosaic.programs import Stream, View, launch
from cubit_jax.ops.mosaic.tiles import (
    LOG2E,
    TILE,
    Ref,
    buffer,
    load,
    per_row,
    product,
    put,
    read,
    store,
    tile,
    transpose,
)

_BF16 = jnp.bfloat16
_STAGES = {64: 3, 128: 2}  # As many as leave room for three, or two, programs on a multiprocessor.
_LOWEST = -1e30  # Below any score, but finite: a row may see nothing of a tile.


class Problem(NamedTuple):
    """What every launch reads.

    `q`, `k` and `v` are [batch, time, heads, dim], `coef` is [batch, heads, time], and the rest are [batch, time].
    """

    q: Array
    k: Array
    v: Array
    coef: Array
    start: Array
    end: Array


def _like(x: Array, last: int | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*x.shape[:-1], last or x.shape[-1]), x.dtype)


def _level(m: Array, level: int) -> Array:
    """The entries that join two diagonal blocks of 2^level into one."""
    return jnp.where(tiles.differs(level, 1), m, 0.0)


def _on_diagonal() -> Array:
    return tiles.differs(0, 0)


def _invert(m: Array, into: Sequence[Ref], spare: Sequence[Ref]) -> None:
    """Invert a lower-triangular tile with a unit diagonal, as two bfloat16 terms.

    Each turn doubles the inverted diagonal blocks by block substitution. One Newton step then squares the error.
    """
    (high, low), negated = into, tiles.put_split(spare, -m)
    x = jnp.where(_on_diagonal(), 1.0, _level(wide(read(negated[0])), 0))
    for level in range(1, TILE.bit_length() - 1):
        corners = _level(product((put(high, x), negated[0])), level)
        x = product((corners.astype(_BF16), high), plus=x)
    put(high, x)
    residual = product(*((high, term) for term in negated))
    put(low, product((jnp.where(_on_diagonal(), residual + 1, residual).astype(_BF16), high)))


def _solve(inverse: Sequence[Ref], rhs: Array, spare: Sequence[Ref]) -> Array:
    (high, low), (upper, lower) = inverse, tiles.put_split(spare, rhs)
    return product((low, upper), (high, lower), (high, upper))


def _inverse_parts(inverse: Ref, dim: int) -> list[tuple[int, Ref]]:
    """The saved inverses' columns, by the slot of `Buffer.squares` that holds them."""
    return [(1 + n, inverse.at[:, pl.ds(n * dim, dim)]) for n in range(2 * TILE // dim)]


def forward(kind: Kind, x: Problem) -> dict[str, Array]:
    """`out` and `lse`. A solve adds the `inverse` of each diagonal block, and Cubit's `pivots` or DeltaFormer's P u."""
    dim, solving = x.q.shape[-1], kind != "attention"

    def body(r: Any, i: Array) -> None:
        r.own.fetch(r.q, i)
        if solving:
            r.own.fetch(r.k, i, 1)
        view = View(r.bounds, i, kind == "delta")
        coef: Any = load(r.coef, i) if solving else None
        sources = [(r.k, r.keys, 1), (r.out, r.values, 2)] if solving else [(r.k, r.keys, 0), (r.v, r.values, 0)]
        stream = Stream(view, sources, r.flags)
        q, k = r.own.wait(), r.own.wait(1) if solving else None
        total = tiles.zeros(TILE).sum(1)
        # By Cauchy-Schwarz, Cubit's largest score is on the diagonal.
        peak = tiles.row_products(q, k) * LOG2E if kind == "krr" else total + _LOWEST

        def weigh(carry: Any, *scores: Array) -> Any:
            peak, total, mixed = carry
            if kind != "krr":
                old, peak = peak, jnp.maximum(peak, jnp.maximum(scores[0], scores[-1]).max(1) * LOG2E)
                decay = jnp.exp2(old - peak)
                total, mixed = total * decay, mixed * per_row(decay, dim)
            weights = [jnp.exp2(s * LOG2E - per_row(peak)) for s in scores]
            return peak, sum((e.sum(1) for e in weights), total), mixed, *weights

        def step(distance: Array, carry: Any, k: Ref, values: Ref) -> Any:
            peak, total, mixed, e = weigh(carry, view.scores(q, k, distance))
            return peak, total, product((e.astype(_BF16), values), plus=mixed)

        peak, total, mixed = carry = stream.fold(step, (peak, total, tiles.zeros(dim)))
        if solving:  # The last two tiles count toward the sums, before their values are known.
            near = lax.cond(
                view.count > 0, lambda: view.scores(q, r.keys.wait(), 1), lambda: tiles.zeros(TILE) - jnp.inf
            )
            peak, total, mixed, near, diagonal = weigh(carry, near, view.scores(q, k, 0))
            r.own.fetch(r.v, i)
        total = jnp.where(total == 0, 1.0, total)  # DeltaFormer's first token sees nothing.
        store(r.lse, i, peak + jnp.log2(total))
        share = 1 / total
        if not solving:
            store(r.out, i, mixed * per_row(share, dim), q)
            return

        near = put(tiles.square(r.keys.slots.at[0]), near)  # The inversion needs its registers.
        if kind == "krr":  # Scale the rows to a unit diagonal.
            pivots = tiles.diagonal(diagonal) * share + coef
            store(r.pivots, i, pivots)
            weight = share / pivots
        else:
            put(tiles.square(k), diagonal)
            weight = share * coef
        _invert(jnp.where(_on_diagonal(), 1.0, diagonal * per_row(weight)), r.values.squares(), r.keys.squares())
        for slot, part in _inverse_parts(r.inverse, dim):
            plgpu.copy_smem_to_gmem(r.values.slots.at[slot], tile(part, i))

        def mix_near(mixed: Array) -> Array:
            r.flags.wait(i - 1)
            r.values.fetch(r.out, i - 1)
            return product((near, r.values.wait()), plus=mixed)

        mixed = lax.cond(view.count > 0, mix_near, lambda mixed: mixed, mixed)
        given = wide(read(r.own.wait()))
        rest = (given * per_row(1 / pivots, dim) if kind == "krr" else given) - mixed * per_row(weight, dim)
        store(r.out, i, _solve(r.values.squares(), rest, [r.keys.slots.at[n] for n in range(2)]), q)
        r.flags.publish(i)
        if kind == "delta":
            store(r.mixed, i, product((tiles.square(k), q), plus=mixed) * per_row(share, dim), r.keys.slots.at[0])

    inputs = {"q": x.q, "k": x.k, "v": x.v, "coef": x.coef if solving else None, "bounds": x.start}
    outputs = {
        "out": _like(x.v),
        "lse": _like(x.coef),
        "inverse": _like(x.v, 2 * TILE) if solving else None,
        "pivots": _like(x.coef) if kind == "krr" else None,
        "mixed": _like(x.v) if kind == "delta" else None,
    }
    scratch = {"own": buffer(1 + solving, dim), "keys": buffer(_STAGES[dim], dim), "values": buffer(_STAGES[dim], dim)}
    return launch(f"{kind}_forward", body, inputs, outputs, scratch, reverse=not solving, chained=solving)


def _score_gradient(p: Array, own: Any, others: Ref, offset: Array) -> Array:
    """P (dP + offset), where dP is the product of dz and the values, of which one is `own`."""
    return (p * product((own, transpose(others)), plus=plgpu.layout_cast(offset, tiles.MATRIX))).astype(_BF16)


def key_gradients(kind: Kind, x: Problem, saved: dict[str, Array], g: Array, statistics: Array | None) -> dict:
    """`dk` and `dv`. A solve finds `dz` and `statistics` as it goes, and `dcoef`."""
    dim, solving = x.q.shape[-1], kind != "attention"

    def body(r: Any, j: Array) -> None:
        r.own.fetch(r.k, j, 0)
        r.own.fetch(r.values, j, 1)
        view = View(r.bounds, j, kind == "delta", transposed=True)
        mixed = wide(load(r.g, j)) if solving else tiles.zeros(dim)
        sources = (r.q, r.queries), (r.dz if solving else r.g, r.cotangents), (r.statistics, r.numbers)
        stream = Stream(view, [(*source, n * solving) for source, n in zip(sources, (1, 2, 2), strict=True)], r.flags)
        k, values = r.own.wait(0), r.own.wait(1)

        def step(distance: Array | int, carry: Any, q: Ref, dz: Ref, numbers: Ref) -> Any:
            dk, mixed = carry
            p = jnp.exp2(view.scores(k, q, distance) * LOG2E - tiles.columns(tile(numbers, 0)))
            mixed = None if mixed is None else product((p.astype(_BF16), dz), plus=mixed)
            ds = _score_gradient(p, values, dz, tiles.columns(tile(numbers, 1)))
            return product((ds, q), plus=dk), mixed

        def fetch_inverse() -> None:
            for slot, part in _inverse_parts(r.inverse, dim):
                r.queries.fetch(part, j, slot)

        def fetch_neighbour() -> None:
            fetch_inverse()
            r.flags.wait(j + 1)
            for source, target in sources[1:]:
                target.fetch(source, j + 1)

        dk, mixed = stream.fold(step, (tiles.zeros(dim), mixed), fetch_neighbour if solving else None)
        if not solving:
            store(r.dk, j, dk, k)
            store(r.dv, j, mixed, values)
            return

        pl.when(view.count == 0)(fetch_inverse)
        r.cotangents.fetch(r.z, j, 1)
        coef = load(r.coef, j)
        pivots: Any = load(r.pivots, j) if kind == "krr" else None
        for slot, _ in _inverse_parts(r.inverse, dim):
            r.queries.wait(slot)
        staging, cotangent, numbers = (target.slots.at[0] for _, target in sources)
        dv = _solve([transpose(term) for term in r.queries.squares()], mixed, [staging, cotangent])
        r.queries.fetch(r.q, j, 1)
        lse = load(r.lse, j)
        dv = dv * per_row(1 / pivots, dim) if kind == "krr" else dv
        store(r.dv, j, dv, staging)
        store(r.dz, j, -dv if kind == "krr" else dv * per_row(-coef, dim), cotangent)
        z = r.cotangents.wait(1)  # For Cubit this is v, which is z + coef u.
        dcoef, offset = -tiles.row_products(staging, values if kind == "krr" else z), -tiles.row_products(cotangent, z)
        tile(numbers, 0)[...] = lse
        put(tile(numbers, 1), offset + coef * dcoef if kind == "krr" else offset)
        plgpu.copy_smem_to_gmem(numbers, tile(r.statistics, j, 2 * TILE))
        r.flags.publish(j)
        store(r.dcoef, j, dcoef)
        store(r.dk, j, step(0, (dk, None), r.queries.wait(1), cotangent, numbers)[0], k)

    inputs = {"q": x.q, "k": x.k, "g": g, "bounds": x.end, "values": x.v, "statistics": statistics}
    outputs = {"dk": _like(x.k), "dv": _like(x.v)}
    if solving:
        inputs |= {"values": saved["out"], "z": saved.get("mixed", x.v), "coef": x.coef}
        inputs |= {name: saved.get(name) for name in ("lse", "inverse", "pivots")}
        outputs |= {"dz": _like(x.v), "dcoef": _like(x.coef), "statistics": _like(x.coef, 2 * x.coef.shape[-1])}
    stages = _STAGES[dim]
    scratch = {"own": buffer(2, dim), "queries": buffer(stages, dim), "cotangents": buffer(stages, dim)}
    scratch["numbers"] = buffer(stages)
    return launch(f"{kind}_keys", body, inputs, outputs, scratch, reverse=solving, chained=solving)


def query_gradients(kind: Kind, x: Problem, values: Array, dz: Array, statistics: Array) -> dict[str, Array]:
    """`dq` and, for Cubit, `excess`: the row sums of dS, which only rounding keeps from zero."""
    dim = x.q.shape[-1]

    def body(r: Any, i: Array) -> None:
        r.own.fetch(r.q, i, 0)
        r.own.fetch(r.dz, i, 1)
        view = View(r.bounds, i, kind == "delta")
        lse, offset = load(r.statistics, 2 * i), load(r.statistics, 2 * i + 1)
        stream = Stream(view, [(r.k, r.keys, 0), (r.v, r.values, 0)])
        q, dz = r.own.wait(0), r.own.wait(1)

        def step(distance: Array, carry: Any, k: Ref, values: Ref) -> Any:
            dq, excess = carry
            p = jnp.exp2(view.scores(q, k, distance) * LOG2E - per_row(lse))
            ds = lax.optimization_barrier(_score_gradient(p, dz, values, per_row(offset)))
            return product((ds, k), plus=dq), None if excess is None else excess + wide(ds).sum(1)

        dq, excess = stream.fold(step, (tiles.zeros(dim), tiles.zeros(TILE).sum(1) if kind == "krr" else None))
        if excess is not None:
            store(r.excess, i, excess)
        store(r.dq, i, dq, r.own.slots.at[0])

    inputs = {"q": x.q, "k": x.k, "v": values, "dz": dz, "statistics": statistics, "bounds": x.start}
    outputs = {"dq": _like(x.q), "excess": _like(x.coef) if kind == "krr" else None}
    scratch = {"own": buffer(2, dim), "keys": buffer(_STAGES[dim], dim), "values": buffer(_STAGES[dim], dim)}
    return launch(f"{kind}_queries", body, inputs, outputs, scratch, reverse=True, chained=False)
