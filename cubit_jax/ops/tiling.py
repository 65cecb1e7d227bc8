"""How a sweep cuts its arrays into tiles, and which tiles it may skip."""

import math
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from cubit_jax.ops.partition import on_cpu

_CPU_SCORES = 4 * 256 * 256  # Scores in flight at once: about what the cores' caches hold.
_ACCELERATOR_SCORES = 2**25  # Enough to outlast a launch. More only adds masked scores and diagonal solves.


@dataclass(frozen=True)
class Tiling:
    """Cuts [batch, time, heads, dim] into groups of heads, and those into blocks of `tile` tokens.

    Blocks are read and written in place: on a CPU, changing the whole layout first costs a tenth.
    """

    shape: tuple[int, int, int]
    tile: int
    rows: int  # A group is this many batch rows
    heads: int  # by this many heads. Groups run one after another.

    @classmethod
    def choose(cls, batch: int, length: int, heads: int, window: int | None = None) -> Self:
        """Tiles that stay in cache on a CPU; on an accelerator, few and wide, over all heads at once."""
        shape, seen = (batch, length, heads), min(4 * (window or length), length)
        if not on_cpu():
            widest = 2 ** int(math.log2(_ACCELERATOR_SCORES / (batch * heads)) / 2)
            return cls(shape, _even_tile(length, min(max(min(widest, window or widest), 256), 2048), 128), batch, heads)
        tile = _even_tile(length, 64 if seen <= 512 else 128 if seen <= 1024 else 256, 16)
        group = _nearest_divisor(heads, _CPU_SCORES / tile**2)
        return cls(shape, tile, _nearest_divisor(batch, _CPU_SCORES / tile**2 / group), group)

    @property
    def blocks(self) -> int:
        return math.ceil(self.shape[1] / self.tile)

    @property
    def groups(self) -> int:
        return self.shape[0] // self.rows * (self.shape[2] // self.heads)

    def zeros(self, like: Array) -> Array:
        """Room for every block of one group, as [blocks, rows * heads, tile, dim]."""
        shape = self.blocks, self.rows * self.heads, self.tile, like.shape[-1]
        return jnp.broadcast_to(jnp.zeros_like(like[0, 0, 0, 0]), shape)

    def unpad(self, x: Array) -> Array:
        return x[:, : self.shape[1]]

    def read[T](self, arrays: T, group: Array, block: Array) -> T:
        """One block of each array, as [rows * heads, tile, dim]."""

        def read(x: Array) -> Array:
            size = self.rows, self.tile, self.heads, x.shape[-1]
            part = lax.dynamic_slice(x, self._corner(group, block), size, allow_negative_indices=False)
            return part.swapaxes(1, 2).reshape(-1, self.tile, x.shape[-1])

        return jax.tree.map(read, arrays)

    def write[T](self, arrays: T, group: Array, block: Array, parts: T) -> T:
        def write(x: Array, part: Array) -> Array:
            part = part.astype(x.dtype).reshape(self.rows, self.heads, self.tile, -1).swapaxes(1, 2)
            return lax.dynamic_update_slice(x, part, self._corner(group, block), allow_negative_indices=False)

        return jax.tree.map(write, arrays, parts)

    def _corner(self, group: Array, block: Array) -> tuple[Array, ...]:
        across = jnp.int32(self.shape[2] // self.heads)
        row, head = lax.div(group, across), lax.rem(group, across)
        return row * self.rows, block * self.tile, head * self.heads, jnp.int32(0)


def _even_tile(length: int, largest: int, unit: int) -> int:
    """The multiple of `unit` that covers `length` in the fewest blocks with the least padding."""
    return unit * math.ceil(length / math.ceil(length / largest) / unit)


def _nearest_divisor(number: int, target: float) -> int:
    return min((n for n in range(1, number + 1) if number % n == 0), key=lambda n: abs(math.log(n / target)))


@custom_vmap
def first_block(start: Array) -> Array:
    """The first block that any row of a tile sees, given where their documents `start`, [..., tile, 1]."""
    return start.min() // start.shape[-2]


@first_block.def_vmap
def _first_block_of_all(size: int, batched: list[bool], start: Array) -> tuple[Array, bool]:
    # One bound for the whole batch: a loop with a bound each would copy its whole state every turn.
    return first_block(start), False
