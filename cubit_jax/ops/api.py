"""The mixers' operations: their checks and their scaling."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float, Int

from cubit_jax.config.model import Implementation
from cubit_jax.ops import backends
from cubit_jax.ops.choice import choose
from cubit_jax.ops.common import IN_PLACE_OF_PRODUCT, Kind, Operands, wide
from cubit_jax.ops.keys import kernel_keys
from cubit_jax.ops.partition import mesh_of

Heads = Float[Array, "batch time heads dim"]
Segments = Int[Array, "batch time"] | None

_jit = partial(jax.jit, static_argnames=("implementation", "window"))


@_jit
def krr_solve(
    r: Heads,
    rhs: Heads,
    scale: Float[Array, " heads"] | float,
    ridge: Float[Array, " heads"] | float,
    segment_ids: Segments = None,
    implementation: Implementation = "auto",
    window: int | None = None,
) -> Heads:
    """Solve (P + ridge I) u = rhs, where P_ij = softmax_{j <= i}(scale r_i . r_j / |r_j|) and scale > 0."""
    _check(r=r, rhs=rhs)
    for name, value in (("scale", scale), ("ridge", ridge)):
        if jnp.shape(value) not in ((), r.shape[2:3]):
            raise ValueError(f"{name} must be [heads] = {r.shape[2:3]}, not {jnp.shape(value)}")
    return _mix("krr", r, kernel_keys(r, scale), rhs, jnp.reshape(ridge, (-1, 1)), segment_ids, implementation, window)


@_jit
def delta_solve(
    q: Heads,
    k: Heads,
    v: Heads,
    beta: Float[Array, "batch time heads"],
    segment_ids: Segments = None,
    implementation: Implementation = "auto",
    window: int | None = None,
) -> Heads:
    """DeltaFormer's u_i = v_i - beta_i sum_{j < i} softmax_{j < i}(q_i . k_j / sqrt(dim)) u_j."""
    _check(q=q, k=k, v=v)
    if beta.shape != q.shape[:3]:
        raise ValueError(f"beta must be [batch, time, heads] = {q.shape[:3]}, not {beta.shape}")
    return _mix("delta", _scaled(q, v), k, v, beta[..., None], segment_ids, implementation, window)


@_jit
def attention(
    q: Heads,
    k: Heads,
    v: Heads,
    segment_ids: Segments = None,
    implementation: Implementation = "auto",
    window: int | None = None,
) -> Heads:
    """Causal softmax attention. `k` and `v` may have fewer heads, each serving adjacent heads of `q`."""
    _check(k=k, v=v)
    if q.ndim == 4 and q.shape[2] % k.shape[2] == 0:
        k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    _check(q=q, k=k)
    return _mix("attention", _scaled(q, v), k, v, jnp.zeros(()), segment_ids, implementation, window)


def _scaled(q: Array, v: Array) -> Array:
    return checkpoint_name((wide(q) * q.shape[-1] ** -0.5).astype(v.dtype), IN_PLACE_OF_PRODUCT)


def _check(**arrays: Array) -> None:
    shapes = {name: x.shape for name, x in arrays.items()}
    for name, x in arrays.items():
        if x.ndim != 4 or 0 in x.shape:
            raise ValueError(f"{name} must be a non-empty [batch, time, heads, dim], not {x.shape}")
        if x.dtype not in (jnp.bfloat16, jnp.float32, jnp.float64):
            raise ValueError(f"{name} must be bfloat16, float32 or float64, not {x.dtype}")
    if len({shape[:3] for shape in shapes.values()}) > 1:
        raise ValueError(f"batch, time and heads must agree, but the shapes are {shapes}")


def document_starts(segment_ids: Array) -> Array:
    """The position at which each token's document begins."""
    changed = segment_ids != jnp.concatenate([segment_ids[:, :1], segment_ids[:, :-1]], axis=1)
    return lax.cummax(jnp.where(changed, jnp.arange(segment_ids.shape[1]), 0), axis=1)


def cutting(window: int | None, length: int) -> int | None:
    """`window`, if it hides any token in a sequence of this length."""
    return window if window and window < length else None


def _mix(
    kind: Kind,
    q: Array,
    k: Array,
    v: Array,
    coef: Array,
    segment_ids: Segments,
    implementation: Implementation,
    window: int | None,
) -> Array:
    """Hand a back end operands in `v`'s type, with a coefficient and a start for every row.

    A row starts where its document does, or later if `window` is set: it then sees itself and `window` - 1 tokens.
    """
    if window is not None and window < 1:
        raise ValueError(f"window must be 1 or more, not {window}")
    if q.shape != k.shape:
        raise ValueError(f"queries {q.shape} and keys {k.shape} must have the same shape")
    rows = jnp.zeros_like(wide(v[..., :1]))
    start = None
    if segment_ids is not None:
        if segment_ids.shape != q.shape[:2]:
            raise ValueError(f"segment_ids must be [batch, time] = {q.shape[:2]}, not {segment_ids.shape}")
        start = document_starts(segment_ids)[..., None, None] + rows.astype(jnp.int32)
    if window := cutting(window, q.shape[1]):
        earliest = jnp.arange(q.shape[1], dtype=jnp.int32)[:, None, None] - (window - 1)
        start = jnp.maximum(rows.astype(jnp.int32) if start is None else start, earliest)
    case = backends.Case(
        kind,
        v.dtype.name,
        dim=q.shape[-1],
        length=q.shape[1],
        packed=start is not None,
        window=window,
        checked_shard_map=bool(jax.typeof(v).manual_axis_type.varying),
    )
    operands = Operands(q.astype(v.dtype), k.astype(v.dtype), v, rows + coef.astype(rows.dtype), start)
    return backends.mix(choose(implementation, case, mesh_of(v)), kind, operands, window)
