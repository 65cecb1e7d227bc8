"""How many blocks a stage needs, worked out before any is run."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cubit_jax.dag.update import Controls, State, slopes, update

MAX_VARIABLES = 50  # The Hessian has p⁴ entries.


class Depth(NamedTuple):
    blocks: int | None  # None if the contraction condition fails.
    rate: float  # Each block shrinks the distance by this factor. On failure, the factor at W alone.


@jax.jit
def _measure(state: State, controls: Controls) -> tuple[Array, Array, Array, Array]:
    """The first step's length, the Hessian at W, some radii, and how far the Hessian can drift within each."""

    def gradient(weights: Array, covariance: Array, alpha: Array) -> Array:
        return slopes(covariance, weights).gradient(alpha, controls.rho)

    def row_sums(radius: Array) -> Array:
        # The penalty is a polynomial with no negative coefficient, so no W within `radius` changes an entry of its
        # Hessian more than |W| + radius does. The largest row sum of that change bounds its spectral norm.
        corner = jnp.abs(state.weights) + radius * state.mask
        return jax.jvp(lambda w: gradient(w, 0 * w, jnp.abs(state.alpha)), (corner,), (state.mask,))[1] * state.mask

    step = jnp.linalg.norm(update(state, controls).weights - state.weights)
    radii = step * jnp.concatenate([jnp.zeros(1), 2 ** jnp.arange(0, 30, 0.25)])
    sums = jax.vmap(row_sums)(radii)
    return step, jax.jacfwd(gradient)(state.weights, state.covariance, state.alpha), radii, (sums - sums[0]).max((1, 2))


def blocks_needed(state: State, controls: Controls, accuracy: float) -> Depth:
    """A depth that is sure to bring W within `accuracy` (Frobenius norm) of its fixed point, with α frozen.

    This is Banach's bound, on a ball around W that the update maps into itself and on which it contracts. The
    condition is sufficient only: a stage that fails it may still converge.
    """
    allowed = np.flatnonzero(state.mask)
    if not accuracy > 0 or len(state.mask) > MAX_VARIABLES:
        raise ValueError(f"The accuracy must be above 0, and there may be at most {MAX_VARIABLES} variables.")
    if np.any(controls.gate) or np.any(np.asarray(state.weights)[np.asarray(state.mask) == 0]):
        raise ValueError("The bound needs the gate to be 0, and W to be 0 wherever the mask is.")
    with jax.enable_x64():
        inputs = jax.tree.map(lambda x: np.asarray(x, float), (state, controls))
        step, hessian, radii, drifts = jax.device_get(_measure(*inputs))
    curvatures = np.linalg.eigvalsh(hessian.reshape(state.mask.size, -1)[np.ix_(allowed, allowed)])
    gamma = inputs[1].gamma
    rates = np.abs(1 - gamma * curvatures).max(initial=1e-300) + gamma * drifts
    holds = (rates < 1) & (step <= (1 - rates) * radii)
    if not holds.any():
        return Depth(None, float(rates[0]))
    rate = float(rates[holds].min())
    return Depth(math.ceil(math.log(accuracy / max(step / (1 - rate), accuracy), rate)), rate)
