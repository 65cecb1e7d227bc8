"""The parts of a block that every transformer has."""

import jax
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from cubit_jax.config.model import ModelConfig
from cubit_jax.model.roles import Role
from cubit_jax.ops.projection import project

INITIAL_SCALE = 0.02


def linear(
    config: ModelConfig,
    inputs: int,
    outputs: int,
    dtype: DTypeLike,
    rngs: nnx.Rngs,
    role: Role = Role.INPUT,
    bias: bool = False,
) -> nnx.Linear:
    init = nnx.initializers.normal(INITIAL_SCALE / (config.output_scale if role is Role.OUTPUT else 1))
    # `project` has its own backward pass, and so no forward-mode derivative.
    matmul = jax.lax.dot_general if config.implementation == "dense" else project
    layer = nnx.Linear(inputs, outputs, use_bias=bias, dtype=dtype, kernel_init=init, dot_general=matmul, rngs=rngs)
    layer.kernel = nnx.Param(layer.kernel[...], role=role)
    return layer


def norm(config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm:
    kind = nnx.LayerNorm if config.norm == "layer" else nnx.RMSNorm
    return kind(config.width, epsilon=config.norm_epsilon, dtype=dtype, rngs=rngs)


class Mlp(nnx.Module):
    def __init__(self, config: ModelConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.up = linear(config, config.width, config.hidden, dtype, rngs)
        self.gate = linear(config, config.width, config.hidden, dtype, rngs) if config.mlp == "swiglu" else None
        self.down = linear(config, config.hidden, config.width, dtype, rngs, Role.OUTPUT)

    def __call__(self, x: Array) -> Array:
        up = self.up(x)
        return self.down(jax.nn.gelu(up) if self.gate is None else jax.nn.silu(self.gate(x)) * up)
