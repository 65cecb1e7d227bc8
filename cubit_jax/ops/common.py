"""What every back end shares: the three kinds of mixing, their mask and their precision."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

# With P the masked row softmax of q k^T, and `coef` one number a row, a back end's `mix` returns
#   attention   P v
#   krr         the u with (P + coef I) u = v
#   delta       the u with (coef P + I) u = v, where P leaves out its diagonal
Kind = Literal["attention", "krr", "delta"]

SAVED = "cubit_sweep"
"""The `checkpoint_name` of a back end's results. A remat policy that keeps it does not mix again."""

IN_PLACE_OF_PRODUCT = "cubit_product"
"""The name of a value that is made from a matmul's result, and is no larger. Remat can keep it instead."""


def wide(x: Array) -> Array:
    """`x` in at least float32."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def rounded(x: Array, dtype: DTypeLike) -> Array:
    """`x` with only the precision of `dtype`. XLA is free to drop a conversion there and back."""
    info = jnp.finfo(dtype)
    return lax.reduce_precision(x, exponent_bits=info.nexp, mantissa_bits=info.nmant)


def dot(spec: str, a: Array, b: Array) -> Array:
    """An einsum with wide sums. Float32 operands keep their bits, which accelerators would round."""
    out = jnp.promote_types(a.dtype, jnp.float32)
    precision = lax.Precision.HIGHEST if a.dtype == out else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=out)


def causal(kind: Kind, size: int) -> Array:
    """Which of `size` consecutive tokens see which."""
    return jnp.tri(size, k=-1 if kind == "delta" else 0, dtype=bool)


def system(kind: Kind, p: Array, coef: Array) -> Array:
    """The lower-triangular matrix of a solve, from a square of P on the diagonal."""
    eye = jnp.eye(p.shape[-1], dtype=p.dtype)
    return p + coef * eye if kind == "krr" else coef * p + eye


class Operands(NamedTuple):
    """What a back end mixes: whole arrays of [batch, time, heads, dim], or one block of each.

    `coef` and `start`, the position at which a token's document begins, have a dim of 1.
    """

    q: Array
    k: Array
    v: Array
    coef: Array
    start: Array | None


def pad_time(x: Array, unit: int) -> Array:
    """Pad to a multiple of `unit`. Padding follows the last token, so no token sees it. Positions repeat."""
    padding = [(0, 0), (0, -x.shape[1] % unit)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, padding, mode="edge" if jnp.issubdtype(x.dtype, jnp.integer) else "constant")
