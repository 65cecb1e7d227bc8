"""What the Hopper kernels are made of: launches, tile copies, masks and products.

A program is one warpgroup, and shares nothing with the others of its launch. See docs/kernels.md.
"""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubit_jax.ops.partition import on_cpu

TILE = 64
LOG2E = math.log2(math.e)
MATRIX = plgpu.Layout.WGMMA
Ref = Any
_INTERPRETER = threading.Lock()  # It keeps its state in globals.


class Buffer(NamedTuple):
    """Slots of shared memory, each with a barrier that tells when a copy into it has landed."""

    slots: Ref
    landed: Ref

    def fetch(self, source: Ref, block: Array, slot: Array | int = 0) -> None:
        plgpu.copy_gmem_to_smem(tile(source, block), self.slots.at[slot], self.landed.at[slot])

    def wait(self, slot: Array | int = 0) -> Ref:
        plgpu.barrier_wait(self.landed.at[slot])
        return self.slots.at[slot]


def shared(count: int, width: int) -> Any:
    """Room for `count` tiles, laid out for the tensor cores."""
    layout = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM((count, TILE, width), jnp.bfloat16, transforms=layout)


def buffer(count: int, width: int | None = None) -> Buffer:
    """Slots for tiles of `width`, or for one number a token."""
    slots = plgpu.SMEM((count, TILE), jnp.float32) if width is None else shared(count, width)
    return Buffer(slots, plgpu.Barrier(num_barriers=count))


def tile(ref: Ref, block: Array) -> Ref:
    return ref.at[pl.ds(block * TILE, TILE)]


def load(ref: Ref, block: Array) -> Array:
    """One block of a matrix or a vector, from global memory straight into registers."""
    return plgpu.load(tile(ref, block), layout=MATRIX if len(ref.shape) == 2 else MATRIX.reduce(1), optimized=False)


def store(ref: Ref, block: Array, x: Array, through: Ref | None = None) -> None:
    """Write one block. Going `through` a free tile of shared memory gives whole cache lines."""
    if through is None or ref.dtype != through.dtype:
        tile(ref, block)[...] = x.astype(ref.dtype)
    else:
        plgpu.copy_smem_to_gmem(put(through, x), tile(ref, block))
        plgpu.wait_smem_to_gmem(0)


def put(ref: Ref, x: Array) -> Ref:
    """Write to shared memory, and make it visible to the tensor cores and the copy engine."""
    ref[...] = x.astype(ref.dtype)
    plgpu.commit_smem()
    return ref


def transpose(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def per_row(x: Array, width: int = TILE) -> Array:
    return lax.broadcast_in_dim(x, (TILE, width), [0])


def per_column(x: Array) -> Array:
    return lax.broadcast_in_dim(x, (TILE, TILE), [1])


def columns(ref: Ref) -> Array:
    """A vector in shared memory, down every column."""
    return per_column(plgpu.load(ref, layout=MATRIX.reduce(0)))


def iota(axis: int) -> Array:
    """The numbers of a tile's rows (0) or columns (1)."""
    return plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=MATRIX.reduce(1 - axis))


def split(x: Array) -> tuple[Array, Array]:
    """Two bfloat16 terms whose sum has 16 bits of `x`."""
    bits = (lax.bitcast_convert_type(x, jnp.int32) + 0x8000) & -0x10000  # Rounds faster than two conversions.
    high = lax.bitcast_convert_type(bits, jnp.float32)
    return high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)


def zeros(width: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((TILE, width), jnp.float32), MATRIX)


def product(*pairs: tuple[Any, Ref], plus: Array | None = None) -> Array:
    """`plus` and the sum of a @ b over `pairs`. The tensor cores have finished when it returns."""
    limited = on_cpu() and jax.__version_info__ < (0, 12, 1)  # That interpreter takes no operand from registers.

    def multiply(total: Ref) -> None:
        for a, b in pairs:
            if limited and isinstance(a, Array):
                pl.run_scoped(lambda ref, a=a, b=b: plgpu.wgmma(total, put(ref.at[0], a), b), shared(1, TILE))
            else:
                plgpu.wgmma(total, a, b)

    def from_zero(total: Ref) -> Array:
        multiply(total)
        return total[...]

    if plus is not None and not limited:
        return pl.run_state(multiply)(plgpu.ACC.init(plus))
    result = pl.run_scoped(from_zero, plgpu.ACC((TILE, pairs[0][1].shape[1]), jnp.float32))
    return result if plus is None else result + plus


def stream(
    sources: Sequence[tuple[Ref, Buffer]], first: Array, stop: Array, step: Callable[..., Any], carry: Any
) -> Any:
    """Fold `step(block, carry, *tiles)` over blocks `first` to `stop`, fetching ahead. Block j uses slot j % stages."""
    stages = sources[0][1].slots.shape[0]

    def fetch(block: Array) -> None:
        @pl.when(block < stop)
        def _() -> None:
            for source, target in sources:
                target.fetch(source, block, lax.rem(block, jnp.int32(stages)))

    def turn(block: Array, carry: Any) -> Any:
        carry = step(block, carry, *(target.wait(lax.rem(block, jnp.int32(stages))) for _, target in sources))
        if any(len(target.slots.shape) == 2 for _, target in sources):
            plgpu.commit_smem()  # Vectors are read by plain loads, which only a fence orders before the next copy.
        fetch(block + stages)
        return carry

    lax.fori_loop(first, first + stages, lambda block, _: fetch(block), None)
    return lax.fori_loop(first, stop, turn, carry)


class View:
    """What the tokens of one block see: earlier keys or, if `transposed`, later queries.

    `bounds` holds where each token's document starts or, if `transposed`, ends. It never decreases.
    """

    def __init__(self, bounds: Ref, block: Array, strict: bool, transposed: bool = False):
        self.block, self.strict, self.transposed = block, strict, transposed
        self.bounds = load(bounds, block)
        self.tokens = iota(0) + block * TILE
        self.least, self.most = bounds[block * TILE], bounds[block * TILE + TILE - 1]
        self.first = block if transposed else lax.div(self.least, jnp.int32(TILE))
        self.stop = lax.div(self.most + (TILE - 1), jnp.int32(TILE)) if transposed else block + 1

    def scores(self, own: Ref, others: Ref, block: Array) -> Array:
        """The tile of scores against `block`, with -inf for what is not seen."""

        def mask(scores: Array) -> Array:
            low, high = self.bounds, self.tokens + (1 - self.strict)
            if self.transposed:
                low, high = self.tokens + int(self.strict), self.bounds
            others = per_column(iota(1) + block * TILE)
            seen = (others >= per_row(low)) & (others < per_row(high))
            return jnp.where(seen, scores, -jnp.inf)

        cut = (block + 1) * TILE > self.least if self.transposed else block * TILE < self.most
        return lax.cond(cut | (block == self.block), mask, lambda scores: scores, product((own, transpose(others))))


def _interpret(kernel: Any, *arrays: Array) -> Any:
    """Simulate a launch on the CPU, as a pure function: remat and `shard_map` refuse the interpreter's effects."""
    simulate = jax.jit(kernel(interpret=plgpu.InterpretGPUParams()))

    def run(*arrays: Array) -> Any:
        with _INTERPRETER:
            return jax.device_get(simulate(*jax.device_get(arrays)))

    return jax.pure_callback(run, kernel.keywords["out_type"], *arrays, vmap_method="sequential")


def launch(
    name: str, body: Callable[..., None], programs: int, inputs: dict, outputs: dict, scratch: dict
) -> dict[str, Array]:
    """Run `body(refs, program)` for `programs` programs of each batch row and head.

    `refs` has every name of the three dicts, and None for a value of None. An array of [batch, time, heads, dim]
    or [batch, heads, time] is cut down to the program's head.
    """
    absent = dict.fromkeys((*inputs, *outputs, *scratch))
    inputs, outputs, scratch = ({k: x for k, x in d.items() if x is not None} for d in (inputs, outputs, scratch))
    batch, heads, _ = inputs["bounds"].shape

    def kernel(*arrays: Ref, **buffers: Any) -> None:
        index = lax.axis_index("program")
        pair, program = lax.div(index, jnp.int32(programs)), lax.rem(index, jnp.int32(programs))
        row, head = lax.div(pair, jnp.int32(heads)), lax.rem(pair, jnp.int32(heads))
        parts = [x.at[row, :, head] if x.ndim == 4 else x.at[row, head] if x.ndim == 3 else x for x in arrays]
        body(SimpleNamespace(**absent | dict(zip((*inputs, *outputs), parts, strict=True)) | buffers), program)

    call = partial(
        plgpu.kernel,
        kernel,
        out_type=tuple(outputs.values()),
        scratch_types=scratch,
        grid=(batch * heads * programs,),
        grid_names=("program",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )
    # Without the barriers XLA fuses a scan's slices into the launch, and then runs it twice.
    arrays = lax.optimization_barrier(tuple(inputs.values()))
    results = lax.optimization_barrier(_interpret(call, *arrays) if on_cpu() else call()(*arrays))
    varying = jax.typeof(inputs["bounds"]).manual_axis_type.varying  # Under `shard_map`, a launch forgets these.
    return {
        name: lax.pcast(x, tuple(varying - jax.typeof(x).manual_axis_type.varying), to="varying")
        for name, x in zip(outputs, results, strict=True)
    }
