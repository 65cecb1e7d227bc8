"""The kernel for NVIDIA GPUs from Ampere on: cuDNN's fused attention."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap

from cubit_jax.ops import private
from cubit_jax.ops.flash.kernel import Corner, Gradients, Kernel, Mask, Staircase, Triangle

_MASKED = -(2.0**41)  # JAX's own choice: cuDNN subtracts larger negative numbers wrongly.


def _call(mask: Mask, **arrays: Array) -> list[Array]:
    if isinstance(mask, Corner):
        return private.cudnn("PADDING", q_seqlen=mask.rows, kv_seqlen=mask.columns, **arrays)
    k, bias = arrays["key"], None
    if isinstance(mask, Staircase) or (mask and not mask.plain):
        bias = jnp.where(mask.dense(k.shape[1]), 0, _MASKED).astype(k.dtype)
    return private.cudnn("CAUSAL" if isinstance(mask, Triangle) else "NO_MASK", bias=bias, **arrays)


def _forward(q: Array, k: Array, v: Array, mask: Mask) -> tuple[Array, Array]:
    out, lse = _call(mask, query=q, key=k, value=v)
    return out, lse.swapaxes(1, 2)[..., None]


def _backward(q: Array, k: Array, v: Array, mask: Mask, out: Array, lse: Array, dout: Array) -> Gradients:
    statistics = lse[..., 0].swapaxes(1, 2)
    dq, dk, dv = _call(mask, query=q, key=k, value=v, activation=statistics, fwd_output=out, grad_output=dout)
    return dq, dk, dv


# The bare calls have no rule for `vmap`. Documents go in as a dense bias, which at this length is 4 kB a token.
KERNEL = Kernel(jax.jit(sequential_vmap(_forward)), jax.jit(sequential_vmap(_backward)), longest_triangle=2048)
