"""What a mixer knows of the tokens around it."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from cubit_jax import ops
from cubit_jax.model.config import ModelConfig
from cubit_jax.ops.common import IN_PLACE_OF_PRODUCT


class Context:
    """One layer's view of whole sequences. Mixers reach other tokens only through these methods."""

    def __init__(self, config: ModelConfig, positions: Array, segment_ids: Array | None = None) -> None:
        """`positions` is [time] or [batch, time]."""
        self.segment_ids, self.implementation = segment_ids, config.implementation
        frequencies = config.rope_base ** -np.linspace(0, 1, config.head_dim // 2, endpoint=False)
        angles = positions[..., None, None, None] * frequencies.astype(np.float32)
        self.cos, self.sin = jnp.cos(angles), jnp.sin(angles) * np.array([[-1], [1]], np.float32)
        self.largest = jnp.zeros(())
        """The largest magnitude among the coefficients that were averaged."""

    def rotate(self, x: Array) -> Array:
        """RoPE, pairing each channel of a head's first half with its like in the second."""
        halves = x.reshape(*x.shape[:-1], 2, -1)
        rotated = halves * self.cos + jnp.flip(halves, -2) * self.sin
        return checkpoint_name(rotated.reshape(x.shape).astype(x.dtype), IN_PLACE_OF_PRODUCT)

    def attention(self, q: Array, k: Array, u: Array) -> Array:
        self.largest = jnp.abs(u).max().astype(jnp.float32)
        return ops.attention(q, k, u, self.segment_ids, self.implementation)

    def krr_solve(self, r: Array, rhs: Array, scale: Array, ridge: Array) -> Array:
        return ops.krr_solve(r, rhs, scale, ridge, self.segment_ids, self.implementation)

    def delta_solve(self, q: Array, k: Array, v: Array, beta: Array) -> Array:
        return ops.delta_solve(q, k, v, beta, self.segment_ids, self.implementation)
