"""Local linear regression, written as a plug-in would be. docs/mixers.md has the formula."""

import math

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from cubit_jax.config.model import ModelConfig
from cubit_jax.model.context import Context
from cubit_jax.model.layers import linear
from cubit_jax.model.mixers import Attention, register_mixer
from cubit_jax.model.roles import Role
from cubit_jax.util.errors import UserError

LEAST_RIDGE = 1 / 16  # Covariances are differences of moments of at most 1, each of which bfloat16 rounds by 1/512.


def regress(context: Context, q: Array, k: Array, v: Array, f: Array, g: Array, ridge: Array) -> Array:
    """The height at `g` of the plane through the points (`f`, `v`), weighted by attention.

    `f` has the heads of `k`, and `g` and `ridge` those of `q`. Both end in the coordinates.
    """
    m, dim = f.shape[-1], v.shape[-1]
    pairs = [(a, b) for a in range(m) for b in range(a + 1)]
    products = [f[..., a, None] * v for a in range(m)]
    squares = [f[..., a, None] * f[..., b, None] for a, b in pairs]
    moments = context.attention(q, k, jnp.concatenate([v, *products, f, *squares], -1)).astype(jnp.float32)
    mean_v, *mean_fv, rest = jnp.split(moments, [dim * n for n in range(1, m + 2)], -1)
    mean_f, mean_ff = [rest[..., a] for a in range(m)], {pair: rest[..., m + n] for n, pair in enumerate(pairs)}
    system = [
        [mean_ff[max(a, b), min(a, b)] - mean_f[a] * mean_f[b] + (a == b) * ridge for b in range(m)] for a in range(m)
    ]
    slopes = _solve(system, [g[..., a] - mean_f[a] for a in range(m)])
    terms = [slopes[a][..., None] * (mean_fv[a] - mean_f[a][..., None] * mean_v) for a in range(m)]
    return sum(terms, mean_v).astype(v.dtype)


def _solve(system: list[list[Array]], rhs: list[Array]) -> list[Array]:
    """Gaussian elimination on small positive definite systems, entry by entry, which XLA fuses into one pass."""
    if not rhs:
        return []
    (pivot, *top), first = system[0], rhs[0]
    smaller = [[x - row[0] * y / pivot for x, y in zip(row[1:], top, strict=True)] for row in system[1:]]
    rest = _solve(smaller, [x - row[0] * first / pivot for x, row in zip(rhs[1:], system[1:], strict=True)])
    return [(first - sum(x * y for x, y in zip(top, rest, strict=True))) / pivot, *rest]


@register_mixer("local_linear")
class LocalLinear(Attention):
    """z = E[v] + (g − E[f])^T (Cov[f, f] + λI)^-1 Cov[f, v], where E averages under a row of attention."""

    def __init__(self, config: ModelConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        m, ridge = config.options.get("coordinates", 2), config.options.get("ridge", 1.0)
        if m not in range(1, 9) or not isinstance(ridge, int | float) or ridge <= LEAST_RIDGE:
            raise UserError(
                "local_linear needs model.options.coordinates from 1 to 8, and model.options.ridge over 1/16"
            )
        self.f = linear(config, config.width, config.key_heads * int(m), dtype, rngs, Role.GATE)
        self.g = linear(config, config.width, config.heads * int(m), dtype, rngs, Role.GATE)
        self.log_ridge = nnx.Param(jnp.full(config.heads, math.log(ridge - LEAST_RIDGE), jnp.float32))

    @property
    def ridge(self) -> Array:
        return LEAST_RIDGE + jnp.exp(self.log_ridge[...])

    def mix(self, context: Context, x: Array, q: Array, k: Array, v: Array) -> Array:
        f, g = jnp.tanh(self.f(x)).reshape(*k.shape[:3], -1), jnp.tanh(self.g(x)).reshape(*q.shape[:3], -1)
        return regress(context, q, k, v, f, g, self.ridge)

    def health(self) -> dict[str, Array]:
        return {"local_ridge": self.ridge}
