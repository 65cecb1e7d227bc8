"""Attention by other people's kernels: cuDNN on a GPU, and JAX's splash attention on a TPU."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from cubit_jax.ops.partition import on_cpu
from cubit_jax.ops.xla import SAVED

_LONGEST_MASK = 4096  # cuDNN takes documents as a dense mask, which at this length is 8 kB a token.


def choose(dtype: DTypeLike, dim: int, length: int, packed: bool) -> str | None:
    """The library that suits the present device and this attention, if one does."""
    if on_cpu() or dtype != jnp.bfloat16:  # Both would round float32 operands.
        return None
    device = jax.local_devices()[0]
    if device.platform == "tpu":
        return "splash" if dim % 64 == 0 and length % 128 == 0 else None
    if not device.device_kind.startswith("NVIDIA") or float(device.compute_capability) < 8:
        return None
    return "cudnn" if dim % 8 == 0 and dim <= 128 and length % 64 == 0 and length * packed <= _LONGEST_MASK else None


def cudnn(q: Array, k: Array, v: Array, coef: Array, start: Array | None) -> Array:
    """`dense.mix` for attention."""
    mask = None if start is None else (jnp.arange(q.shape[1]) >= start[:, :, 0])[:, None]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=1.0, is_causal=True, implementation="cudnn")


def splash(q: Array, k: Array, v: Array, coef: Array, start: Array | None) -> Array:
    """`dense.mix` for attention. On a CPU the kernel is interpreted."""
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu

    _, length, heads, _ = q.shape
    tile = math.gcd(length, 512)
    with jax.ensure_compile_time_eval():
        kernel = tpu.make_splash_mha_single_device(
            tpu.MultiHeadMask([tpu.CausalMask((length, length))] * heads),
            block_sizes=tpu.BlockSizes(*[tile] * 8),  # type: ignore[arg-type]
            residual_checkpoint_name=SAVED,
            interpret=on_cpu(),
        )
    documents = None if start is None else tpu.SegmentIds(start[:, :, 0, 0], start[:, :, 0, 0])
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v)), documents).swapaxes(1, 2)
