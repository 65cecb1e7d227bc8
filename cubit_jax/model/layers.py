"""The parts of a block that every transformer has."""

import jax
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from cubit_jax.model.config import ModelConfig
from cubit_jax.ops.projection import project

INITIAL_SCALE = 0.02


def linear(
    inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs, bias: bool = False, depth: int = 0
) -> nnx.Linear:
    """Give the model's `depth` for a layer that adds to the residual stream: it starts smaller."""
    init = nnx.initializers.normal(INITIAL_SCALE / max(2 * depth, 1) ** 0.5)
    return nnx.Linear(inputs, outputs, use_bias=bias, dtype=dtype, kernel_init=init, dot_general=project, rngs=rngs)


def norm(config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm:
    kind = nnx.LayerNorm if config.norm == "layer" else nnx.RMSNorm
    return kind(config.width, epsilon=config.norm_epsilon, dtype=dtype, rngs=rngs)


class Mlp(nnx.Module):
    def __init__(self, config: ModelConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.up = linear(config.width, config.hidden, dtype, rngs)
        self.gate = linear(config.width, config.hidden, dtype, rngs) if config.mlp == "swiglu" else None
        self.down = linear(config.hidden, config.width, dtype, rngs, depth=config.layers)

    def __call__(self, x: Array) -> Array:
        up = self.up(x)
        return self.down(jax.nn.gelu(up) if self.gate is None else jax.nn.silu(self.gate(x)) * up)
