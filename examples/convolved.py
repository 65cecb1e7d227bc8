"""Cubit with a short causal convolution on r.

CUBIT_PLUGINS=examples/convolved.py cubit train demo model.mixer=convolved model.options.taps=4
"""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from cubit_jax.model import Context, Cubit, ModelConfig, Role, register_mixer


@register_mixer("convolved")
class Convolved(Cubit):
    def __init__(self, config: ModelConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        taps = jnp.zeros((config.options.get("taps", 4), config.key_heads * config.head_dim))
        self.taps = nnx.Param(taps.at[0].set(1), role=Role.OTHER)  # It starts as plain Cubit.

    def reference(self, context: Context, x: Array, k: Array) -> Array:
        r = self.r(x)
        convolved = sum(tap * context.shift(r, steps) for steps, tap in enumerate(self.taps[...]))
        return context.rotate(self.split(convolved.astype(r.dtype)))
