"""A cheaper exponential for the sweep. XLA's takes a tenth of the solve's time on a CPU."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cubit_jax.ops.partition import on_cpu

# (2^f - 1) / f on [0, 1], lowest power first. It leaves 2^f within 3e-7, and 2^0 exact.
_SERIES = np.polynomial.Chebyshev.interpolate(lambda f: (2**f - 1) / f, 4, domain=(0, 1))
_COEFFICIENTS = _SERIES.convert(kind=np.polynomial.Polynomial).coef.tolist()


def exp(x: Array) -> Array:
    """e^x, as 2^fraction by a polynomial times 2^whole written straight into a float's exponent."""
    if x.dtype != jnp.float32 or not on_cpu():
        return jnp.exp(x)
    power = jnp.clip(x * float(np.log2(np.e)), -127, 128)  # The exponents of 0 and of infinity.
    whole = jnp.floor(power)
    fraction = power - whole
    series = jnp.zeros_like(x)
    for coefficient in reversed(_COEFFICIENTS):
        series = (series + coefficient) * fraction
    # Adding 2^23 leaves the biased exponent in the low bits, more cheaply than a conversion.
    bits = lax.bitcast_convert_type(whole + (2.0**23 + 127), jnp.int32) << 23
    return (1 + series) * lax.bitcast_convert_type(bits, jnp.float32)
