"""The reference update: a proximal gradient step on an augmented Lagrangian, then a step of its multiplier.

    h  = trace(B^N) − p,  B = I + W ⊙ W / N
    W' = M ⊙ soft(W − γ (S W − S + (α + ρ h(W)) ∇h(W)), b)
    α' = α + gate · ρ h(W')

Everything here computes in its inputs' type. For float64, call it inside `with jax.enable_x64():`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class State(NamedTuple):
    covariance: Array  # S
    mask: Array  # M: 1 where an edge is allowed, and 0 on the diagonal.
    weights: Array  # W: entry (i, j) is the edge i -> j.
    alpha: Array


class Controls(NamedTuple):
    rho: ArrayLike
    gamma: ArrayLike
    shrink: ArrayLike  # b
    gate: ArrayLike  # 0 freezes α.


class Slopes(NamedTuple):
    """The least-squares loss and h at some W, with their gradients."""

    loss: Array
    d_loss: Array
    h: Array
    d_h: Array

    def gradient(self, alpha: ArrayLike, rho: ArrayLike) -> Array:
        return self.d_loss + (alpha + rho * self.h) * self.d_h


def squarings(p: int) -> int:
    """log2 N, where N is the least power of two that is at least p."""
    return max(1, (p - 1).bit_length())


def acyclicity(weights: Array) -> tuple[Array, Array]:
    """h and ∇h. Powers of B are held less the identity, so every sum is of non-negative terms and nothing cancels."""
    rounds = squarings(len(weights))
    power = product = weights * weights / 2**rounds  # After k rounds: B^(2^k) − I and B^(2^(k+1) − 1) − I.
    for _ in range(rounds - 1):
        power = 2 * power + power @ power
        product = product + power + product @ power
    h = 2 * jnp.trace(power) + jnp.sum(power * power.T)  # The last squaring is needed only for its trace.
    return h, 2 * weights * (product.T + jnp.eye(len(weights), dtype=weights.dtype))


def slopes(covariance: Array, weights: Array) -> Slopes:
    residual = weights - jnp.eye(len(weights), dtype=weights.dtype)
    d_loss = covariance @ residual
    return Slopes(jnp.sum(residual * d_loss) / 2, d_loss, *acyclicity(weights))


def descend(state: State, controls: Controls, here: Slopes) -> tuple[State, Slopes]:
    """The update, given the slopes at W. It also returns those at W', for the next one."""
    z = state.weights - controls.gamma * here.gradient(state.alpha, controls.rho)
    weights = state.mask * jnp.sign(z) * jnp.maximum(jnp.abs(z) - controls.shrink, 0)
    there = slopes(state.covariance, weights)
    return state._replace(weights=weights, alpha=state.alpha + controls.gate * controls.rho * there.h), there


def update(state: State, controls: Controls) -> State:
    return descend(state, controls, slopes(state.covariance, state.weights))[0]
