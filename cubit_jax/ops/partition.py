"""Where an operation runs: on which platform, and on which part of the surrounding mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from cubit_jax.ops.devices import target

BATCH_AXES = ("data", "fsdp")
HEAD_AXES = ("tensor", "context")


def mesh_of(x: Array) -> AbstractMesh:
    current = jax.sharding.get_abstract_mesh()
    return jax.typeof(x).sharding.mesh if current.empty else current


def on_cpu() -> bool:
    """Whether the code being traced is for a CPU. A mesh knows best: it may be for absent devices."""
    return target().platform == "cpu"


def _split(mesh: AbstractMesh, shape: Sequence[int], inner: int) -> P:
    """Give each mesh axis to dimension 0 or `inner`: the one its name suggests, else one it divides."""
    left = list(shape)
    names: list[list[str]] = [[] for _ in shape]
    for name in sorted(mesh.axis_names, key=lambda name: name == "context" if inner == 2 else name == "tensor"):
        if name in mesh.manual_axes or mesh.shape[name] == 1:
            continue
        for dim in (inner, 0) if name in HEAD_AXES else (0, inner):
            if left[dim] % mesh.shape[name] == 0:
                left[dim] //= mesh.shape[name]
                names[dim].append(name)
                break
    return P(*(tuple(axes) or None for axes in names[: inner + 1]))


def per_shard(
    function: Callable[..., Array],
    args: Sequence[Any],
    *,
    inner: int,
    shared: Sequence[Array] = (),
    kernel: bool = False,
) -> Array:
    """Run `function(*args, *shared)` on each device's own part of dimensions 0 and `inner`.

    Every one of `args`, and the result, is split alike. Each device sees the whole of `shared`.
    JAX can neither partition a `kernel` by itself, nor check which axes it varies along.
    """
    mesh = mesh_of(args[0])
    spec = _split(mesh, args[0].shape, inner)
    used = tuple(jax.tree.leaves(tuple(spec)))
    free = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    if not (used or mesh.explicit_axes or (kernel and free)):
        return function(*args, *shared)
    if kernel:  # An unchecked `shard_map` sums gradients over any axis that is left out, even one of size 1.
        spec = P((*jax.tree.leaves(spec[0]), *sorted(axis for axis in free if mesh.shape[axis] == 1)), *spec[1:])

    def local(args: Sequence[Any], shared: Sequence[Array]) -> Array:
        return function(*args, *(jax.lax.pcast(x, used, to="varying") for x in shared))

    def mapped(*inputs: Any) -> Array:
        return jax.shard_map(local, in_specs=(spec, P()), out_specs=spec, axis_names=free, check_vma=not kernel)(
            *inputs
        )

    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            given = P(*jax.typeof(args[0]).sharding.spec[: inner + 1])
            return jax.sharding.auto_axes(mapped, out_sharding=given)(args, shared)
        return mapped(args, shared)
