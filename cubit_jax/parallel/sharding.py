"""The rules that lay weights, optimizer state and activations on the mesh."""

from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from cubit_jax.model.language_model import Hooks, LanguageModel, Params
from cubit_jax.model.roles import Role
from cubit_jax.ops.partition import BATCH_AXES, HEAD_AXES, per_shard
from cubit_jax.parallel.mesh import AnyMesh, axes_size

_STORED = ("fsdp", "context")
_LAST_AXES: dict[Role, tuple[Any, ...]] = {
    Role.INPUT: (_STORED, "tensor"),
    Role.GATE: (_STORED, "tensor"),
    Role.OUTPUT: ("tensor", _STORED),
    Role.TABLE: (None, (*_STORED, "tensor")),
    Role.OTHER: (),
}


def _placed(x: Any, mesh: AnyMesh, spec: P) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))


def place_weight(x: Any, role: Role, mesh: AnyMesh) -> jax.ShapeDtypeStruct:
    """An axis that the mesh does not divide stays whole."""
    if not (last := _LAST_AXES[role]):
        return _placed(x, mesh, P())
    rule = zip((None,) * (x.ndim - len(last)) + last, x.shape, strict=True)
    return _placed(x, mesh, P(*(axes if size % axes_size(mesh, axes) == 0 else None for axes, size in rule)))


def place_weights(model: LanguageModel, mesh: AnyMesh) -> Params:
    """The shapes of its weights, with their shardings."""
    return jax.tree.map(lambda x, role: place_weight(x, role, mesh), model.params(), model.roles())


def place_like(tree: Any, weights: Params, mesh: AnyMesh) -> Any:
    """An array of `tree` that has a weight's name and shape, as a moment does, is laid out as it is."""
    named = dict(jax.tree.leaves_with_path(weights))

    def leaf(path: tuple[Any, ...], x: Any) -> jax.ShapeDtypeStruct:
        alike = [named[path[i:]] for i in range(len(path)) if path[i:] in named and named[path[i:]].shape == x.shape]
        return _placed(x, mesh, alike[0].sharding.spec if alike else P())

    return jax.tree.map_with_path(leaf, tree)


def _shard_tokens(x: Array) -> Array:
    """Pin [batch, time, ...] activations to the training mesh, so that weights move and they do not."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.auto_axes or not {*BATCH_AXES, *HEAD_AXES} <= {*mesh.auto_axes, *mesh.manual_axes}:
        return x
    batch, time = (tuple(axis for axis in axes if axis in mesh.auto_axes) for axes in (BATCH_AXES, ["context"]))
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(batch or None, time or None)))


def _lookup(table: Array, ids: Array) -> Array:
    """Left to itself, XLA sends every token's vector to every device. Send the table, if that is the smaller."""
    if ids.size <= len(table):
        return table[ids]
    return per_shard(lambda own, rows: rows[own], (ids,), inner=1, shared=(table,))


SHARDED = Hooks(_shard_tokens, _lookup)
