"""The back end that is made of a vendor's flash attention kernel. See docs/kernels.md."""

from functools import partial
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from cubit_jax.ops.common import SAVED, Kind, Operands, pad_time
from cubit_jax.ops.flash import attention, solve
from cubit_jax.ops.flash.kernel import Kernel
from cubit_jax.ops.flash.pieces import Softmax


def _forward(kernel: Kernel, kind: Kind, block: int, x: Operands) -> tuple[Array, Any]:
    if kind == "attention":
        results: Any = attention.forward(kernel, x.q, x.k, x.v, x.start, strict=False)
    else:
        results = solve.forward(kernel, kind, x, block)
    results = jax.tree.map(partial(checkpoint_name, name=SAVED), results)
    return results[0], (x, results)


def _backward(kernel: Kernel, kind: Kind, block: int, saved: Any, cotangent: Array) -> tuple[Any]:
    x, results = saved
    if kind != "attention":
        return (solve.backward(kernel, kind, x, results, cotangent),)
    out, lse = results
    dq, dk, dv = attention.backward(kernel, x.q, x.k, x.v, x.start, Softmax(out, lse, cotangent))
    return (x._replace(q=dq, k=dk, v=dv, coef=None, start=None),)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _mix(kernel: Kernel, kind: Kind, block: int, x: Operands) -> Array:
    return _forward(kernel, kind, block, x)[0]


_mix.defvjp(_forward, _backward)


def mix(kernel: Kernel, kind: Kind, q: Array, k: Array, v: Array, coef: Array, start: Array | None) -> Array:
    """`dense.mix`, for documents that all heads share."""
    length = v.shape[1]
    block = solve.block_size(length)
    x = Operands(q, k, v, coef, None if start is None else start[:, :, 0, 0])
    return _mix(kernel, kind, block, jax.tree.map(partial(pad_time, unit=block), x))[:, :length]
