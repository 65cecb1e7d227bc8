"""The token mixers. Each returns softmax(q k^T / sqrt(D)) U, and they differ in the coefficients U."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from cubit_jax.config.model import ModelConfig
from cubit_jax.config.plugins import REGISTERED, import_plugins, unknown_mixer
from cubit_jax.model.context import Context
from cubit_jax.model.layers import linear
from cubit_jax.model.roles import Role

Tokens = Float[Array, "batch time width"]

MIXERS: dict[str, Any] = REGISTERED


def register_mixer[Mixer: type[nnx.Module]](name: str) -> Callable[[Mixer], Mixer]:
    """Makes a class available as `model.mixer=name`. Defining it again, as in a notebook, replaces it."""

    def register(mixer: Mixer) -> Mixer:
        if (taken := MIXERS.get(name)) and taken.__module__ != mixer.__module__:
            raise ValueError(f"{taken.__module__} has already registered a mixer named {name!r}")
        MIXERS[name] = mixer
        return mixer

    return register


def find_mixer(name: str, module: str | None = None) -> Any:
    """The class. `module` is only for the message if there is none: no name that a file holds is ever imported."""
    if name not in MIXERS:
        import_plugins()
    if name not in MIXERS:
        raise unknown_mixer(name, module)
    return MIXERS[name]


@register_mixer("attention")
class Attention(nnx.Module):
    """U = V."""

    def __init__(self, config: ModelConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config = config
        inner, shared, bias = config.heads * config.head_dim, config.key_heads * config.head_dim, config.qkv_bias
        self.q = linear(config, config.width, inner, dtype, rngs, bias=bias)
        self.k = linear(config, config.width, shared, dtype, rngs, bias=bias)
        self.v = linear(config, config.width, shared, dtype, rngs, bias=bias)
        self.out = linear(config, inner, config.width, dtype, rngs, Role.OUTPUT)
        if config.qk_norm:
            self.q_norm = nnx.RMSNorm(config.head_dim, epsilon=config.norm_epsilon, dtype=dtype, rngs=rngs)
            self.k_norm = nnx.RMSNorm(config.head_dim, epsilon=config.norm_epsilon, dtype=dtype, rngs=rngs)

    def __call__(
        self, x: Tokens, segment_ids: Int[Array, "batch time"] | None = None, *, context: Context | None = None
    ) -> Tokens:
        if context is not None and segment_ids is not None and segment_ids is not context.segment_ids:
            raise ValueError("a context has segment_ids of its own: give them to the Context, and not beside it")
        context = context or Context(self.config, jnp.arange(x.shape[1]), segment_ids)
        q, k = self.split(self.q(x)), self.split(self.k(x))
        if self.config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        z = self.mix(context, x, context.rotate(q), context.rotate(k), self.split(self.v(x)))
        return self.out(z.reshape(*x.shape[:2], -1))

    def mix(self, context: Context, x: Array, q: Array, k: Array, v: Array) -> Array:
        return context.attention(q, k, self.coefficients(context, x, q, k, v))

    def split(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.config.head_dim)

    def coefficients(self, context: Context, x: Array, q: Array, k: Array, v: Array) -> Array:
        return v

    def health(self) -> dict[str, Array]:
        """Learned values that are worth watching during a run."""
        return {}


@register_mixer("cubit")
class Cubit(Attention):
    """(P + λI) U = s ⊙ V, with P_ij = softmax_j(c r_i · r_j / |r_j|) and s = lower + range · sigmoid(w · x)."""

    def __init__(self, config: ModelConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        heads = config.key_heads

        def logarithm(value: float) -> nnx.Param:
            return nnx.Param(jnp.full(heads, math.log(value), jnp.float32))

        self.log_scale, self.log_ridge = logarithm(1), logarithm(config.ridge)
        if config.reference == "separate":
            self.r = linear(config, config.width, heads * config.head_dim, dtype, rngs)
        if config.lrr:
            self.rescale = linear(config, config.width, heads, dtype, rngs, Role.GATE)
            self.log_lower, self.log_range = logarithm(config.lrr_lower), logarithm(config.lrr_range)

    def coefficients(self, context: Context, x: Array, q: Array, k: Array, v: Array) -> Array:
        r = self.reference(context, x, k)
        if self.config.lrr:
            s = jnp.exp(self.log_lower[...]) + jnp.exp(self.log_range[...]) * jax.nn.sigmoid(self.rescale(x))
            v = (s[..., None] * v).astype(v.dtype)
        return context.krr_solve(r, v, jnp.exp(self.log_scale[...]), jnp.exp(self.log_ridge[...]))

    def reference(self, context: Context, x: Array, k: Array) -> Array:
        """r, rotated."""
        return k if self.config.reference == "key" else context.rotate(self.split(self.r(x)))

    def health(self) -> dict[str, Array]:
        values = {"scale": jnp.exp(self.log_scale[...]), "ridge": jnp.exp(self.log_ridge[...])}
        if self.config.lrr:
            lower = jnp.exp(self.log_lower[...])
            values["lrr"] = jnp.stack([lower, lower + jnp.exp(self.log_range[...])])
        return values


@register_mixer("deltaformer")
class DeltaFormer(Attention):
    """u_i = v_i − β_i Σ_{j<i} softmax_{j<i}(q_i · k_j / sqrt(D)) u_j, with β = w · x + b."""

    def __init__(self, config: ModelConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        self.beta = linear(config, config.width, config.heads, dtype, rngs, Role.GATE, bias=True)
        # |β| > 1 can grow U exponentially, so β starts with the same small spread at any width.
        self.beta.kernel[...] *= 8 / config.width**0.5

    def coefficients(self, context: Context, x: Array, q: Array, k: Array, v: Array) -> Array:
        return context.delta_solve(q, k, v, self.beta(x))
