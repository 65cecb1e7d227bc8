"""How the Hopper kernels' programs are launched, and how each streams the blocks that it sees.

A program owns one block of 64 tokens of one head. docs/hopper.md says why none can race or deadlock.
"""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubit_jax.ops.mosaic.sync import Flags, claim_ticket
from cubit_jax.ops.mosaic.tiles import TILE, Buffer, Ref, left_of, load, product, row_numbers, transpose
from cubit_jax.ops.partition import on_cpu

# Heads run in groups of about this many square tiles. Few stay in the cache, but a chain needs many to wait less.
_GROUP = {"parallel": 1024, "chained": 3072}
_INTERPRETER = threading.Lock()  # It keeps its state in globals.


class View:
    """What the tokens of one block see: `count` earlier blocks of keys or, if `transposed`, later blocks of queries.

    `bounds` holds where each token's document starts or, if `transposed`, ends. It never decreases.
    """

    def __init__(self, bounds: Ref, block: Array, strict: bool, transposed: bool = False):
        self.block, self.strict, self.transposed = block, strict, transposed
        self.bounds = load(bounds, block)
        self.least, self.most = bounds[block * TILE], bounds[block * TILE + TILE - 1]
        farthest = lax.div(self.most - 1 if transposed else self.least, jnp.int32(TILE))
        self.count = farthest - block if transposed else block - farthest

    def away(self, distance: Array | int) -> Array:
        return self.block + distance if self.transposed else self.block - distance

    def scores(self, own: Any, others: Ref, distance: Array | int) -> Array:
        """The tile of scores against the block that far away, with -inf for what is not seen."""
        block = self.away(distance)

        def mask(scores: Array) -> Array:
            bounds, own = self.bounds - block * TILE, row_numbers() + (self.block - block) * TILE
            low, high = (own + int(self.strict), bounds) if self.transposed else (bounds, own + (1 - self.strict))
            return jnp.where(left_of(high) & ~left_of(low), scores, -jnp.inf)

        cut = (block + 1) * TILE > self.least if self.transposed else block * TILE < self.most
        return lax.cond(cut | (distance == 0), mask, lambda scores: scores, product((own, transpose(others))))


def awaited(distance: Array) -> Array:
    """Which block to wait for before reading one `distance` >= 2 away. A flag vouches for all the farther ones."""
    return jnp.where(distance >= 64, 64, jnp.where(distance >= 12, 12, 2)).astype(jnp.int32)


class Stream:
    """Copies of the blocks that a view sees, farthest first, a few turns ahead of their use.

    Each source is (array, buffer, nearest distance to copy). With `flags`, other programs are writing them.
    """

    def __init__(self, view: View, sources: Sequence[tuple[Ref, Buffer, int]], flags: Flags | None = None) -> None:
        self.view, self.sources, self.flags = view, sources, flags
        self.stages, self.nearest = sources[0][1].slots.shape[0], max(nearest for _, _, nearest in sources)
        lax.fori_loop(jnp.int32(0), jnp.int32(self.stages), lambda n, _: self._fetch(view.count - n), None)

    def slot(self, distance: Array | int) -> Array:
        """The neighbouring block has slot 0."""
        return lax.rem(jnp.int32(distance + self.stages - 1), jnp.int32(self.stages))

    def _fetch(self, distance: Array) -> None:
        def fetch(nearest: int) -> None:
            if self.flags is not None and nearest == self.nearest:
                new = (distance == self.view.count) | (awaited(distance) != awaited(distance + 1))
                pl.when(new)(partial(self.flags.wait, self.view.away(awaited(distance))))
            for source, target, _ in (source for source in self.sources if source[2] == nearest):
                target.fetch(source, self.view.away(distance), self.slot(distance))

        for nearest in sorted({nearest for _, _, nearest in self.sources}):
            pl.when(distance >= nearest)(partial(fetch, nearest))

    def fold(self, step: Callable[..., Any], carry: Any, fetch_next: Callable[[], None] | None = None) -> Any:
        """`carry = step(distance, carry, *tiles)`, for the blocks that every source copies.

        With `fetch_next`, also for the next block, for which it makes the missing copies. Only slot 0 is then in use.
        """
        last = self.nearest - bool(fetch_next)

        def turn(n: Array, carry: Any) -> Any:
            distance = self.view.count - n
            if fetch_next:
                pl.when(distance == last)(fetch_next)
            carry = step(distance, carry, *(target.wait(self.slot(distance)) for _, target, _ in self.sources))
            if any(len(target.slots.shape) == 2 for _, target, _ in self.sources):
                plgpu.commit_smem()  # Vectors are read by plain loads, which only a fence orders before the next copy.
            self._fetch(distance - self.stages)
            return carry

        return lax.fori_loop(jnp.int32(0), jnp.maximum(self.view.count + 1 - last, 0), turn, carry)


def _interpret(kernel: Any, *arrays: Array) -> Any:
    """Simulate a launch on the CPU, as a pure function: remat and `shard_map` refuse the interpreter's effects."""
    simulate = jax.jit(kernel(interpret=plgpu.InterpretGPUParams()))

    def run(*arrays: Array) -> Any:
        with _INTERPRETER:
            return jax.device_get(simulate(*jax.device_get(arrays)))

    return jax.pure_callback(run, kernel.keywords["out_type"], *arrays, vmap_method="sequential")


def place(index: Any, pairs: int, blocks: int, tiles: int) -> tuple[Any, Any]:
    """A program's (row, head) pair and its turn among that pair's blocks, in groups of about `tiles` blocks."""
    size = math.ceil(pairs / min(max(pairs * blocks // tiles, 1), pairs))
    first = lax.div(index, jnp.int32(size * blocks)) * size
    index, heads = index - first * blocks, jnp.minimum(size, pairs - first)  # The last group may be smaller.
    return first + lax.rem(index, heads), lax.div(index, heads)


def _part(x: Ref, row: Array, head: Array) -> Ref:
    """A program's part of [batch, time, heads, dim], [batch, heads, time] or [batch, time]."""
    if x.ndim == 4:
        return x.at[row, :, head]
    return x.at[row, head] if x.ndim == 3 else x.at[row]


def launch(
    name: str, body: Callable[..., None], inputs: dict, outputs: dict, scratch: dict, *, reverse: bool, chained: bool
) -> dict[str, Array]:
    """Run `body(refs, block)` for every block of every batch row and head, starting them in order or in `reverse`.

    `refs` has every name of the three dicts, None for a value of None, and `flags` if `chained`. Each array is cut
    down to the program's row and head.
    """
    absent = dict.fromkeys((*inputs, *outputs, *scratch))
    inputs, outputs, scratch = ({k: x for k, x in d.items() if x is not None} for d in (inputs, outputs, scratch))
    batch, length, heads, dim = inputs["q"].shape
    pairs, blocks = batch * heads, length // TILE

    def kernel(*arrays: Ref, **buffers: Any) -> None:
        tiles = _GROUP["chained" if chained else "parallel"] * TILE // dim
        # A GPU may start programs in any order. By ticket, a program waits only for those that have started.
        index = claim_ticket(pairs * blocks) if chained and not on_cpu() else lax.axis_index("program")
        pair, turn = place(index, pairs, blocks, tiles)
        row, head = lax.div(pair, jnp.int32(heads)), lax.rem(pair, jnp.int32(heads))
        parts = [_part(x, row, head) for x in arrays]
        refs = SimpleNamespace(**absent | dict(zip((*inputs, *outputs), parts, strict=True)) | buffers, flags=None)
        if chained:
            refs.flags = Flags(pairs, blocks, pair)
        body(refs, blocks - 1 - turn if reverse else turn)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    call = partial(
        plgpu.kernel,
        kernel,
        out_type=tuple(outputs.values()),
        scratch_types=scratch,
        grid=(pairs * blocks,),
        grid_names=("program",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )
    # Without the barriers XLA fuses a scan's slices into the launch, and then runs it twice.
    arrays = lax.optimization_barrier(tuple(inputs.values()))
    # Pallas's own `vmap` would let the instances share their flags.
    results = lax.optimization_barrier(_interpret(call, *arrays) if on_cpu() else sequential_vmap(call())(*arrays))
    # Under `shard_map`, a launch forgets which axes its inputs vary along.
    varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in inputs.values()))
    return {
        name: lax.pcast(x, tuple(varying - jax.typeof(x).manual_axis_type.varying), to="varying")
        for name, x in zip(outputs, results, strict=True)
    }
