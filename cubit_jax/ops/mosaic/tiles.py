"""What a Hopper kernel does with one tile: copies, layouts and products. A program is one warpgroup."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubit_jax.ops.mosaic.sync import wait_for_copy
from cubit_jax.ops.partition import on_cpu

TILE = 64
LOG2E = math.log2(math.e)
MATRIX = plgpu.Layout.WGMMA
Ref = Any


class Buffer(NamedTuple):
    """Slots of shared memory, each with a barrier that tells when a copy into it has landed."""

    slots: Ref
    landed: Ref

    def fetch(self, source: Ref, block: Array, slot: Array | int = 0) -> None:
        plgpu.copy_gmem_to_smem(tile(source, block, self.slots.shape[1]), self.slots.at[slot], self.landed.at[slot])

    def wait(self, slot: Array | int = 0) -> Ref:
        wait_for_copy(self.landed, slot)
        return self.slots.at[slot]

    def squares(self) -> list[Ref]:
        """Two square tiles, in the slots after the first: the halves of one, or two whole ones."""
        wide = self.slots.shape[2] > TILE
        return [square(self.slots.at[1], n) if wide else self.slots.at[1 + n] for n in range(2)]


def shared(count: int, width: int) -> Any:
    """Room for `count` tiles, laid out for the tensor cores."""
    layout = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM((count, TILE, width), jnp.bfloat16, transforms=layout)


def buffer(count: int, width: int | None = None) -> Buffer:
    """Slots for tiles of `width`, or for two numbers a token."""
    slots = plgpu.SMEM((count, 2 * TILE), jnp.float32) if width is None else shared(count, width)
    return Buffer(slots, plgpu.Barrier(num_barriers=count))


def tile(ref: Ref, block: Array | int, size: int = TILE) -> Ref:
    return ref.at[pl.ds(block * size, size)]


def square(ref: Ref, index: int = 0) -> Ref:
    return ref if ref.shape[1] == TILE else ref.at[:, pl.ds(index * TILE, TILE)]


def load(ref: Ref, block: Array) -> Array:
    """One block of a matrix or a vector, from global memory straight into registers."""
    return plgpu.load(tile(ref, block), layout=MATRIX if len(ref.shape) == 2 else MATRIX.reduce(1), optimized=False)


def read(ref: Ref) -> Array:
    """Take a tile of shared memory into registers. The fence lets a copy overwrite it."""
    x = plgpu.load(ref, layout=MATRIX)
    plgpu.commit_smem()
    return x


def store(ref: Ref, block: Array, x: Array, through: Ref | None = None) -> None:
    """Write one block. Going `through` a free tile of shared memory gives whole cache lines, and is asynchronous."""
    if through is None:
        tile(ref, block)[...] = x.astype(ref.dtype)
    else:
        plgpu.copy_smem_to_gmem(put(through, x), tile(ref, block))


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


def row_numbers() -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=MATRIX.reduce(1))


def _column_numbers() -> tuple[Array, Array]:
    """Their eights and their units. The first are constants and the second repeat, which saves 14 registers."""
    units = plgpu.broadcasted_iota(jnp.int32, (TILE, 8), 1, layout=MATRIX)
    eights = [plgpu.layout_cast(jnp.full((TILE, 8), n, jnp.int32), MATRIX) for n in range(0, TILE, 8)]
    return jnp.concatenate(eights, 1), jnp.concatenate([units] * len(eights), 1)


def left_of(bound: Array) -> Array:
    """Which entries' columns are below their row's `bound`."""
    eights, units = _column_numbers()
    return eights < per_row(bound) - units


def differs(level: int, by: int) -> Array:
    """Which entries have (row xor column) >> `level` equal to `by`."""
    eights, units = _column_numbers()
    return (eights >> level) ^ by == (per_row(row_numbers()) ^ units) >> level


def put_split(refs: Sequence[Ref], x: Array) -> Sequence[Ref]:
    """`put` two bfloat16 terms whose sum has 16 bits of `x`."""
    refs[0][...] = high = lax.optimization_barrier(x.astype(jnp.bfloat16))  # Or each entry is converted twice.
    put(refs[1], x - high.astype(x.dtype))
    return refs


def zeros(width: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((TILE, width), jnp.float32), MATRIX)


def diagonal(m: Array) -> Array:
    return jnp.where(differs(0, 0), m, 0.0).sum(1)


def row_products(a: Ref, b: Ref) -> Array:
    """rowsum(a b). The tensor cores do it in fewer instructions and registers, though they find 64 times as much."""
    return diagonal(product((a, transpose(b))))


def product(*pairs: tuple[Any, Ref], plus: Array | None = None) -> Array:
    """`plus` and the sum of a @ b over `pairs`. The tensor cores have finished when it returns.

    An `a` in registers must not outlive a loop's turn: ptxas (13.0 and 13.5) overwrites it, which only a GPU shows.
    """
    limited = on_cpu() and jax.__version_info__ < (0, 12, 1)  # That interpreter takes no operand from registers.

    def multiply(total: Ref) -> None:
        for a, b in pairs:
            if limited and isinstance(a, Array):
                pl.run_scoped(lambda ref, a=a, b=b: plgpu.wgmma(total, put(ref.at[0], a), b), shared(1, a.shape[1]))
            else:
                plgpu.wgmma(total, a, b)

    def from_zero(total: Ref) -> Array:
        multiply(total)
        return total[...]

    if plus is not None and not limited:
        return pl.run_state(multiply)(plgpu.ACC.init(plus))
    result = pl.run_scoped(from_zero, plgpu.ACC((TILE, pairs[0][1].shape[1]), jnp.float32))
    return result if plus is None else result + plus
