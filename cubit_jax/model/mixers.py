"""The token mixers. Each returns softmax(q k^T / sqrt(D)) U, and they differ in the coefficients U."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from cubit_jax.model.config import ModelConfig
from cubit_jax.model.context import Context
from cubit_jax.model.layers import linear
from cubit_jax.ops.common import Kind

Tokens = Float[Array, "batch time width"]


class Attention(nnx.Module):
    """U = V."""

    kinds: ClassVar[tuple[Kind, ...]] = ("attention",)
    """The operations that it mixes with."""

    def __init__(self, config: ModelConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config = config
        self.q = linear(config.width, config.width, dtype, rngs)
        self.k = linear(config.width, config.key_heads * config.head_dim, dtype, rngs)
        self.v = linear(config.width, config.key_heads * config.head_dim, dtype, rngs)
        self.out = linear(config.width, config.width, dtype, rngs, depth=config.layers)

    def __call__(
        self, x: Tokens, segment_ids: Int[Array, "batch time"] | None = None, *, context: Context | None = None
    ) -> Tokens:
        if context is not None and segment_ids is not None and segment_ids is not context.segment_ids:
            raise ValueError("a context has segment_ids of its own: give them to the Context, and not beside it")
        context = context or Context(self.config, jnp.arange(x.shape[1]), segment_ids)
        q, k = context.rotate(self.split(self.q(x))), context.rotate(self.split(self.k(x)))
        u = self.coefficients(context, x, q, k, self.split(self.v(x)))
        return self.out(context.attention(q, k, u).reshape(x.shape))

    def split(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.config.head_dim)

    def coefficients(self, context: Context, x: Array, q: Array, k: Array, v: Array) -> Array:
        return v

    def health(self) -> dict[str, Array]:
        """Learned values that are worth watching during a run."""
        return {}


class Cubit(Attention):
    """(P + λI) U = s ⊙ V, with P_ij = softmax_j(c r_i · r_j / |r_j|) and s = lower + range · sigmoid(w · x)."""

    kinds = ("krr", "attention")

    def __init__(self, config: ModelConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        heads = config.key_heads

        def logarithm(value: float) -> nnx.Param:
            return nnx.Param(jnp.full(heads, math.log(value), jnp.float32))

        self.log_scale, self.log_ridge = logarithm(1), logarithm(config.ridge)
        if config.reference == "separate":
            self.r = linear(config.width, heads * config.head_dim, dtype, rngs)
        if config.lrr:
            self.rescale = linear(config.width, heads, dtype, rngs)
            self.log_lower, self.log_range = logarithm(config.lrr_lower), logarithm(config.lrr_range)

    def coefficients(self, context: Context, x: Array, q: Array, k: Array, v: Array) -> Array:
        r = k if self.config.reference == "key" else context.rotate(self.split(self.r(x)))
        if self.config.lrr:
            s = jnp.exp(self.log_lower[...]) + jnp.exp(self.log_range[...]) * jax.nn.sigmoid(self.rescale(x))
            v = (s[..., None] * v).astype(v.dtype)
        return context.krr_solve(r, v, jnp.exp(self.log_scale[...]), jnp.exp(self.log_ridge[...]))

    def health(self) -> dict[str, Array]:
        values = {"scale": jnp.exp(self.log_scale[...]), "ridge": jnp.exp(self.log_ridge[...])}
        if self.config.lrr:
            lower = jnp.exp(self.log_lower[...])
            values["lrr"] = jnp.stack([lower, lower + jnp.exp(self.log_range[...])])
        return values


class DeltaFormer(Attention):
    """u_i = v_i − β_i Σ_{j<i} softmax_{j<i}(q_i · k_j / sqrt(D)) u_j, with β = w · x + b."""

    kinds = ("delta", "attention")

    def __init__(self, config: ModelConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        self.beta = linear(config.width, config.heads, dtype, rngs, bias=True)
        # |β| > 1 can grow U exponentially, so β starts with the same small spread at any width.
        self.beta.kernel[...] *= 8 / config.width**0.5

    def coefficients(self, context: Context, x: Array, q: Array, k: Array, v: Array) -> Array:
        return context.delta_solve(q, k, v, self.beta(x))


MIXERS: dict[str, type[Attention]] = {"cubit": Cubit, "attention": Attention, "deltaformer": DeltaFormer}
