"""Sums gradients over micro-batches, with as little traffic between devices as memory allows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from cubit_jax.model.language_model import LanguageModel, Params
from cubit_jax.model.roles import Role
from cubit_jax.train.strategy import Strategy

Loss = Callable[[Params, Array], tuple[Array, Array]]
Gradients = tuple[Array, Array, Params]  # The loss, the largest |U|, and the gradients.


def _part(spec: P, axes: Any) -> P:
    """`spec` with only `axes`."""
    return P(*(tuple(axis for axis in jax.tree.leaves(entry) if axis in axes) or None for entry in spec))


def _fsdp_dimension(spec: P) -> int | None:
    return next((dimension for dimension, axes in enumerate(_part(spec, ["fsdp"])) if axes), None)


def _sum(loss: Loss, params: Params, tokens: Array, specs: Any, micro_batches: int) -> Gradients:
    def pin(grads: Params) -> Params:
        if not (axes := jax.sharding.get_abstract_mesh().auto_axes):
            return grads
        return jax.tree.map(lambda x, spec: lax.with_sharding_constraint(x, _part(spec, axes)), grads, specs)

    def one(tokens: Array) -> Gradients:
        (value, largest), grads = jax.value_and_grad(loss, has_aux=True)(params, tokens)
        return value, largest, pin(grads)

    def add(total: Params, tokens: Array) -> tuple[Params, Array]:
        value, largest, grads = one(tokens)
        return optax.tree.add(total, grads), jnp.stack([value, largest])

    if micro_batches == 1:
        return one(tokens)
    parts = tokens.reshape(-1, micro_batches, tokens.shape[1]).swapaxes(0, 1)  # No row changes device.
    grads, each = lax.scan(add, pin(optax.tree.zeros_like(params, dtype=jnp.float32)), parts)
    return each[:, 0].sum(), each[:, 1].max(), grads


def gradients(
    loss: Loss, params: Params, tokens: Array, specs: Any, strategy: Strategy, model: LanguageModel
) -> Gradients:
    """`loss` and its gradients over all of `tokens`, on the surrounding mesh. `specs` is how `params` are sharded.

    Each replica sums its own micro-batches, and only then are the sums reduced. Replicas lie along the `data` axis,
    and along `fsdp` too if the weights are gathered once.
    """
    mesh = jax.sharding.get_abstract_mesh()
    replicas = ("data", "fsdp") if strategy.gather_once else ("data",)
    if strategy.micro_batches == 1 or all(mesh.shape[axis] == 1 for axis in replicas):
        return _sum(loss, params, tokens, specs, strategy.micro_batches)
    outer = jax.tree.map(lambda spec: _part(spec, replicas), specs)

    def gather(x: Array, spec: P, role: Role) -> Array:
        if (dimension := _fsdp_dimension(spec)) is None:
            return x
        x = x.astype(model.dtype) if role.is_matmul else x  # A layer would round it anyway.
        return lax.all_gather(x, "fsdp", axis=dimension, tiled=True)

    def reduce(x: Array, spec: P) -> Array:
        if (dimension := _fsdp_dimension(spec)) is None:
            return lax.psum(x, replicas)
        return lax.psum(lax.psum_scatter(x, "fsdp", scatter_dimension=dimension, tiled=True), "data")

    def replica(params: Params, tokens: Array) -> Gradients:
        whole = jax.tree.map(gather, params, outer, model.roles())
        value, largest, grads = _sum(loss, whole, tokens, specs, strategy.micro_batches)
        return lax.psum(value, replicas), lax.pmax(largest, replicas), jax.tree.map(reduce, grads, outer)

    manual = {axis for axis, size in mesh.shape.items() if axis in replicas or size == 1}
    return jax.shard_map(
        replica, in_specs=(outer, P(replicas)), out_specs=(P(), P(), outer), axis_names=manual, check_vma=False
    )(params, tokens)
