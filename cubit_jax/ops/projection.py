"""A linear layer's product, with a weight gradient that suits a CPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cubit_jax.ops.partition import mesh_of, on_cpu


def project(x: Array, kernel: Array, *args: Any, **options: Any) -> Array:
    """`lax.dot_general` for `x @ kernel`."""
    one_cpu = on_cpu() and mesh_of(x).size <= 1  # Across devices, JAX's own gradient knows what to sum.
    return _project(x, kernel) if one_cpu else lax.dot_general(x, kernel, *args, **options)


@jax.custom_vjp
def _project(x: Array, kernel: Array) -> Array:
    return x @ kernel


def _backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    # XLA transposes the left operand of x^T dy in memory, so put the narrower one there. The barriers keep
    # that copy apart from the work that made its input: fused, the two run several times slower.
    (x, kernel), apart = saved, lax.optimization_barrier
    swap = x.shape[-1] > dy.shape[-1]
    left, right = (dy, x) if swap else (x, dy)
    gradient = apart(jnp.tensordot(apart(jnp.moveaxis(apart(left), -1, 0)), right, x.ndim - 1))
    return dy @ kernel.T, gradient.T if swap else gradient


_project.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)
