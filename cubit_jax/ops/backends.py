"""The back ends: what each needs, and how it is called."""

from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cubit_jax.ops import dense, flash, xla
from cubit_jax.ops.common import Kind, Operands
from cubit_jax.ops.devices import Target, target
from cubit_jax.ops.partition import mesh_of, per_shard

_FLASH_KERNELS = {"cpu": "plain", "gpu": "cudnn", "tpu": "splash"}


@dataclass(frozen=True)
class Case:
    """All that decides whether a back end can serve a call, and how well."""

    kind: Kind
    dtype: str
    dim: int
    length: int
    packed: bool
    window: int | None = None  # A call that has one counts as packed.
    checked_shard_map: bool = False  # The caller is in a `shard_map` that checks which axes arrays vary along.


def unmet_need(name: str, case: Case, device: Target) -> str | None:
    """What back end `name` needs and does not have, in words."""
    if name in ("dense", "xla") or (name == "flash" and device.platform == "cpu"):
        return None
    return _flash_need(case, device) if name == "flash" else _mosaic_gpu_need(case, device)


def _flash_need(case: Case, device: Target) -> str | None:
    heads = f"not {case.dtype} heads of size {case.dim}"
    if device.platform == "tpu":
        if case.dtype != "bfloat16" or case.dim % 64:
            return f"bfloat16 heads of a size that 64 divides, {heads}"
        if case.window:
            return "no window on a TPU"
        return "a shard_map with check_vma=False on a TPU" if case.checked_shard_map else None
    if device.capability < 8:
        return f"a TPU, or an NVIDIA GPU from Ampere on, not {device.kind}"
    if case.dtype != "bfloat16" or case.dim % 8 or case.dim > 128:
        return f"bfloat16 heads of size 8 to 128 in steps of 8, {heads}"
    return None


def _mosaic_gpu_need(case: Case, device: Target) -> str | None:
    if case.dtype != "bfloat16" or case.dim not in (64, 128):
        return f"bfloat16 heads of size 64 or 128, not {case.dtype} heads of size {case.dim}"
    if device.platform != "cpu" and device.capability != 9:
        return f"a Hopper GPU such as the H100, not {device.kind}"
    return None


def mix(name: str, kind: Kind, x: Operands, window: int | None = None) -> Array:
    """Run back end `name` on each device's own batch rows and heads. Kernels load late, as Pallas is slow to import."""
    function: Any
    if name == "flash":
        kernel = import_module(f"cubit_jax.ops.flash.{_FLASH_KERNELS[target(mesh_of(x.v)).platform]}").KERNEL
        function = partial(flash.mix, kernel.within(window), kind)
    elif name == "mosaic_gpu":
        function = partial(import_module("cubit_jax.ops.mosaic.mixing").mix, kind)
    else:
        function = partial(dense.mix, kind) if name == "dense" else partial(xla.mix, kind, window=window)
    is_kernel = name not in ("dense", "xla")
    if is_kernel and x.v.shape != x.q.shape:
        function = partial(_as_more_heads, function)
    return per_shard(function, x, inner=2, kernel=is_kernel)


def _as_more_heads(function: Any, q: Array, k: Array, v: Array, coef: Array, start: Array | None) -> Array:
    """A kernel's values are as wide as its keys. Columns do not mix, so others are cut into heads of that size."""
    dim, wanted = q.shape[-1], v.shape[-1]
    v = jnp.pad(v, [(0, 0)] * 3 + [(0, -wanted % dim)])
    q, k, coef, start = jax.tree.map(lambda x: x.repeat(v.shape[-1] // dim, axis=2), (q, k, coef, start))
    return function(q, k, v.reshape(q.shape), coef, start).reshape(v.shape)[..., :wanted]
