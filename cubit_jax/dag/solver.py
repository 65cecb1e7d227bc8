"""The controller: it picks each step's size, raises ρ by stages and stops. The solver or the transformer steps."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cubit_jax.dag import finish
from cubit_jax.dag.executor import Executor, decode, encode, steer
from cubit_jax.dag.graphs import least_variance_order, prune
from cubit_jax.dag.update import Controls, Slopes, State, descend, slopes

# The problem is not convex, so it is solved from W = 0 once for each first ρ, and once more with the edges
# held to a likely order of the variables. The lowest objective wins.
FIRST_RHOS = 1e-2, 1e3
H_TOLERANCE, MAX_RHO = 1e-6, 1e16  # ρ grows tenfold a stage until one of these is reached.
# A stage ends when WINDOW trials lower the objective by less than TOLERANCE for each variable, or at MAX_TRIALS.
WINDOW, TOLERANCE, MAX_TRIALS = 50, 1e-6, 3000
MEMORY = 10  # A step must improve on the worst of this many objectives before it.


class Run(NamedTuple):
    """What the controller's loop carries."""

    state: State
    stream: Array | None  # The transformer's, of which `state` is a reading.
    here: Slopes
    controls: Controls  # For the next trial.
    recent: Array  # The latest objectives, newest first.
    mark: Array  # The objective when this window began.
    trials: Array  # In this stage.
    updates: Array
    done: Array


def _objective(state: State, at: Slopes, controls: Controls, l1: float) -> Array:
    return at.loss + l1 * jnp.abs(state.weights).sum() + at.h * (state.alpha + controls.rho * at.h / 2)


@jax.jit
def _start(covariance: Array, mask: Array, block: Executor | None, l1: float, first_rho: float) -> Run:
    zero, nothing, loss = jnp.zeros(()), jnp.zeros_like(covariance), jnp.trace(covariance) / 2
    state, here = State(covariance, mask.astype(float), nothing, zero), Slopes(loss, -covariance, zero, nothing)
    rho, gamma = zero + first_rho, 1 / loss
    controls = Controls(rho, gamma, gamma * l1, zero)
    stream = None if block is None else encode(state, controls)
    count = jnp.zeros((), int)
    return Run(state, stream, here, controls, jnp.full(MEMORY, loss), loss, count, count, jnp.zeros((), bool))


def _trial(run: Run, block: Executor | None, l1: float) -> Run:
    """Tries one update. If it is refused, only the step size changes."""

    rho, gamma, _, gate = map(jnp.asarray, run.controls)
    alpha = run.state.alpha
    if block is None:
        stream, (state, there) = None, descend(run.state, run.controls, run.here)
    else:
        assert run.stream is not None
        stream = block(steer(run.stream, run.controls))
        state = decode(stream)
        there = slopes(state.covariance, state.weights)

    move = state.weights - run.state.weights
    value = _objective(state._replace(alpha=alpha), there, run.controls, l1)
    accepted = value <= run.recent.max() * (1 + 1e-14) - 1e-4 * jnp.sum(move * move) / gamma  # 1e-14 is for rounding.
    # Barzilai and Borwein's shorter step, over the entries that moved.
    change = (there.gradient(alpha, rho) - run.here.gradient(alpha, rho)) * (move != 0)
    curvature = jnp.sum(move * change)
    guess = jnp.where(curvature > 0, curvature / jnp.sum(change * change), 2 * gamma)
    gamma = jnp.clip(jnp.where(accepted, guess, gamma / 4), 1e-100, 1e3)
    state, stream, here, recent = jax.tree.map(
        lambda new, old: jnp.where(accepted, new, old),
        (state, stream, there, jnp.roll(run.recent, 1).at[0].set(value)),
        (run.state, run.stream, run.here, run.recent),
    )

    # The gate opens for a stage's last update, which alone moves α.
    trials, ended = run.trials + 1, accepted & (gate > 0)
    check = trials % WINDOW == 0
    settled = run.mark - recent.min() < TOLERANCE * len(move)
    gate = jnp.where(ended, 0, jnp.where(check & (settled | (trials >= MAX_TRIALS)), 1, gate))
    done = ended & ((here.h < H_TOLERANCE) | (rho > MAX_RHO / 2))
    done |= trials > 2 * MAX_TRIALS  # A stage's last update was never accepted.
    rho = jnp.where(ended & ~done, 10 * rho, rho)
    controls = Controls(rho, gamma, gamma * l1, gate)
    recent = jnp.where(ended, _objective(state, here, controls, l1), recent)
    mark = jnp.where(check | ended, recent.min(), run.mark)
    trials, updates = jnp.where(ended, 0, trials), run.updates + accepted
    return Run(state, stream, here, controls, recent, mark, trials, updates, done)


@jax.jit
def _advance(run: Run, block: Executor | None, l1: float, trials: int) -> Run:
    return jax.lax.while_loop(
        lambda carry: (carry[0] < trials) & ~carry[1].done,
        lambda carry: (carry[0] + 1, _trial(carry[1], block, l1)),
        (0, run),
    )[1]


def follow(
    covariance: np.ndarray,
    mask: np.ndarray,
    l1: float,
    first_rho: float = FIRST_RHOS[0],
    block: Executor | None = None,
    every: int = 1,
) -> Iterator[Run]:
    """One descent from W = 0, in float64. Yields the run as NumPy arrays at the start and after `every` trials."""
    with jax.enable_x64():  # Never across a yield, where it would reach the caller.
        block = jax.tree.map(lambda weight: weight.astype(float), block)
        run = jax.device_get(_start(covariance, mask, block, l1, first_rho))
    yield run
    while not run.done:
        with jax.enable_x64():
            run = jax.device_get(_advance(run, block, l1, every))
        yield run


def fit(
    data: np.ndarray,
    *,
    forbidden: np.ndarray | None = None,
    l1: float = 0.05,
    threshold: float = 0.3,
    transformer: bool = False,
    report: Callable[[int, str], None] = lambda percent, note: None,
) -> np.ndarray:
    """The weighted acyclic graph behind `data`, of shape [rows, p]. `forbidden[i, j]` rules out the edge i -> j."""
    p = data.shape[1]
    covariance = np.cov(data, rowvar=False, bias=True)
    if not np.isfinite(covariance).all() or covariance.diagonal().min() <= 0:
        raise ValueError("Every column must be finite and must vary.")
    # Under the model the least variance is the noise's. Dividing by it frees l1 and ρ from the table's common unit.
    covariance /= covariance.diagonal().min()
    mask = ~np.eye(p, dtype=bool) & (True if forbidden is None else forbidden == 0)
    block = Executor(p) if transformer else None
    every = max(1, min(2000, 10**9 // p**3) // (20 if transformer else 1))  # Returns about once a second.
    starts = [*((rho, mask) for rho in FIRST_RHOS), (FIRST_RHOS[0], mask & least_variance_order(covariance))]
    ends = []
    for index, (first_rho, allowed) in enumerate(starts):
        for run in follow(covariance, allowed, l1, first_rho, block, every):
            part = min(np.log(run.controls.rho / first_rho) / np.log(1e11 / first_rho), 0.99)  # Most end near 1e10.
            report(int(100 * (index + part) / len(starts)), f"ρ {run.controls.rho:.0e}  h {run.here.h:.1e}")
        # A descent can stop far from the optimum, so it is trusted only for the order of the variables.
        found = prune(np.asarray(run.state.weights))
        ordered = allowed if allowed is not mask else mask & finish.in_its_order(found)
        ends.append(finish.on_edges(covariance, ordered, l1, found))
    report(100, "")

    def objective(weights: np.ndarray) -> float:
        residual = weights - np.eye(p)
        return np.sum(residual * (covariance @ residual)) / 2 + l1 * np.abs(weights).sum()

    return finish.above(covariance, min(ends, key=objective), l1, threshold)
