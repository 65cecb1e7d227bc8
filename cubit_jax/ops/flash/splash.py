"""The kernel for TPUs: JAX's splash attention. On a CPU it is interpreted."""

import math
import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as tpu

from cubit_jax.ops import private
from cubit_jax.ops.flash.kernel import Corner, Gradients, Kernel, Mask, Triangle
from cubit_jax.ops.partition import on_cpu


def _kernel(q: Array, k: Array, mask: Mask) -> Any:
    shape = q.shape[1], k.shape[1]
    seen = tpu.CausalMask(shape, offset=-int(mask.strict)) if isinstance(mask, Triangle) else tpu.FullMask(shape)
    with jax.ensure_compile_time_eval():
        return tpu.make_splash_mha_single_device(
            tpu.MultiHeadMask([seen] * q.shape[2]),
            block_sizes=tpu.BlockSizes(*[math.gcd(*shape, 512)] * 8),  # type: ignore[arg-type]
            save_residuals=True,
            interpret=on_cpu(),
        )


def _ids(q: Array, k: Array, mask: Mask) -> Any:
    """A row sees the columns that have its id."""
    if isinstance(mask, Corner):
        rows = jnp.where(jnp.arange(q.shape[1]) < mask.rows[:, None], 0, 1)
        columns = jnp.where(jnp.arange(k.shape[1]) < mask.columns[:, None], 0, 2)
        return tpu.SegmentIds(rows, columns)
    return None if mask is None or mask.start is None else tpu.SegmentIds(mask.start, mask.start)


def _swap(*arrays: Array) -> Any:
    """Splash has heads before time."""
    return tuple(x.swapaxes(1, 2) for x in arrays)


@jax.jit
def _forward(q: Array, k: Array, v: Array, mask: Mask) -> tuple[Array, Array]:
    out, (lse,) = jax.vmap(_kernel(q, k, mask))(*_swap(q, k, v), _ids(q, k, mask))
    return _swap(out, lse[..., None])


@jax.jit
def _backward(q: Array, k: Array, v: Array, mask: Mask, out: Array, lse: Array, dout: Array) -> Gradients:
    each_row: Any = jax.vmap(partial(private.splash_backward, _kernel(q, k, mask)))
    return _swap(*each_row(*_swap(q, k, v), _ids(q, k, mask), *_swap(out, lse[..., 0], dout)))


KERNEL = Kernel(_forward, _backward, longest_triangle=sys.maxsize)
