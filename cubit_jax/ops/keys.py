"""The keys that Cubit's kernel scores r against, made so that bfloat16 costs them little."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cubit_jax.ops.common import rounded, wide

_SMALLEST_NORM = 1e-6


def kernel_keys(r: Array, scale: Array | float) -> Array:
    """scale r / |r|, for r of [batch, time, heads, dim]. Only a softmax over time may use them."""
    scale, squares = jnp.reshape(scale, (-1, 1)), jnp.square(wide(r)).sum(-1, keepdims=True)
    inverse_norm = lax.rsqrt(jnp.maximum(squares, _SMALLEST_NORM**2))
    if r.dtype != jnp.bfloat16:
        return (r * (scale * inverse_norm)).astype(r.dtype)
    direction = r * inverse_norm
    keys = _scaled(direction, wide(scale))
    return (keys + _keep_length(*lax.stop_gradient((keys, direction)))).astype(r.dtype)


def _keep_length(keys: Array, direction: Array) -> Array:
    """What to add to `keys` so that rounding them to bfloat16 hardly changes their length.

    A query that weighs a key heavily points the same way, so its score is off by |r| times the error in that length.
    Nearly all of the error is in the large channels. The small ones, which round finely, make up for it.
    """
    small = jnp.square(direction) < 0.8 / keys.shape[-1]
    rounding = rounded(keys, jnp.bfloat16) - keys
    error = jnp.where(small, 0, rounding * direction).sum(-1, keepdims=True)
    weight = jnp.where(small, jnp.square(direction), 0).sum(-1, keepdims=True)
    return jnp.where(small, -direction * error / (weight + 1e-3), 0)


@jax.custom_jvp
def _scaled(direction: Array, scale: Array) -> Array:
    """Their product, with a derivative in `scale` that leaves out what all the keys share.

    A softmax ignores that part, so it adds nothing to the scale's gradient but the rounding of a sum that is 0.
    """
    return direction * scale


@_scaled.defjvp
def _scaled_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (direction, scale), (ddirection, dscale) = primals, tangents
    return direction * scale, ddirection * scale + (direction - direction.mean(1, keepdims=True)) * dscale
