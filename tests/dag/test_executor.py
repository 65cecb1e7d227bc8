"""The paper's claims 1 to 3."""

import itertools

import jax
import numpy as np
import pytest

from benchmarks.dag_cases import random_graph, random_state, simulate
from cubit_jax.dag.depth import blocks_needed
from cubit_jax.dag.executor import SCRATCH, Bilinear, Executor, LinearAttention, Relu, channels, decode, encode, stack
from cubit_jax.dag.solver import follow
from cubit_jax.dag.update import Controls, State, acyclicity, update


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def batch(items):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *items)


def formula(state, controls):
    """The update as it is written on paper, in NumPy."""
    (s, m, w, alpha), (rho, gamma, b, gate) = state, controls
    p = len(w)
    n = next(2**k for k in itertools.count() if 2**k >= p)

    def power(w, exponent):
        return np.linalg.matrix_power(np.eye(p) + w * w / n, exponent)

    z = w - gamma * (s @ w - s + (alpha + rho * (np.trace(power(w, n)) - p)) * 2 * w * power(w, n - 1).T)
    w = m * (np.maximum(z - b, 0) - np.maximum(-z - b, 0))
    return w, alpha + gate * rho * (np.trace(power(w, n)) - p)


def scratch(streams):
    where = channels(streams.shape[-2] - 1)
    return np.concatenate([np.asarray(streams)[..., where[name]] for name in SCRATCH], -1)


@jax.jit
def run_both(block, states, controls):
    streams = jax.vmap(block)(jax.vmap(encode)(states, controls))
    return streams, jax.vmap(decode)(streams), jax.vmap(update)(states, controls)


QUICK = 2, 5, 8, 20


@pytest.mark.parametrize("p", [p if p in QUICK else pytest.param(p, marks=pytest.mark.slow) for p in range(2, 21)])
def test_one_block_is_one_update(p):
    rng = np.random.default_rng(p)
    cases = [random_state(p, rng) for _ in range(60)]
    streams, got, reference = jax.device_get(run_both(Executor(p), *batch(cases)))
    assert not scratch(streams).any()
    for weights, alpha in (reference.weights, reference.alpha), batch([formula(*case) for case in cases]):
        error = np.linalg.norm(got.weights - weights, axis=(1, 2))
        assert (error <= 1e-12 * np.linalg.norm(weights, axis=(1, 2))).all()
        np.testing.assert_allclose(got.alpha, alpha, rtol=1e-12)


def test_the_block_is_made_of_three_kinds_of_layer_and_its_depth_is_logarithmic():
    assert {type(layer) for layer in Executor(3).layers} == {LinearAttention, Bilinear, Relu}
    assert [len(Executor(p).layers) for p in (4, 8, 9, 16, 32)] == [21, 23, 25, 25, 27]


def test_h_is_zero_on_a_dag_and_keeps_its_digits_on_a_faint_cycle():
    assert jax.jit(acyclicity)(2.0 * random_graph(6, 12, np.random.default_rng(0)))[0] == 0
    assert jax.jit(acyclicity)(np.array([[0, 1], [1e-15, 0]]))[0] == pytest.approx(0.5e-30, rel=1e-14, abs=0)


def test_200_blocks_follow_the_controllers_trajectory():
    rng = np.random.default_rng(0)
    covariance = np.cov(simulate(random_graph(5, 6, rng), 500, rng).T)
    runs = itertools.pairwise(follow(covariance, 1 - np.eye(5), 0.05))
    steps = list(itertools.islice(((a, b) for a, b in runs if b.updates > a.updates), 200))
    schedule, expected = batch([a.controls for a, _ in steps]), batch([b.state for _, b in steps])
    assert len(steps) == 200 and schedule.gate.sum() >= 1
    streams = stack(Executor(5), encode(steps[0][0].state, steps[0][0].controls), schedule)
    got = jax.vmap(decode)(streams)
    assert not scratch(streams).any()
    np.testing.assert_array_equal(got.covariance, expected.covariance)
    np.testing.assert_allclose(got.weights, expected.weights, rtol=0, atol=1e-9)
    np.testing.assert_allclose(got.alpha, expected.alpha, rtol=1e-9)


def test_the_multiplier_is_needed():
    weights = np.array([[0, 0.5], [0.5, 0]])
    cases = [(State(np.eye(2), 1 - np.eye(2), weights, alpha), Controls(0.0, 0.1, 0.0, 0.0)) for alpha in (0.0, 4.0)]
    _, got, _ = run_both(Executor(2), *batch(cases * 30))
    # S W − S is 0.5 off the diagonal, and ∇h is 2 · 0.5 · 0.25 / 2.
    np.testing.assert_allclose(got.weights[:2, 0, 1], [0.45, 0.45 - 0.1 * 4 * 0.125])


def gentle_stage(seed):
    rng = np.random.default_rng(seed)
    covariance = np.cov((rng.normal(size=(200, 5)) + 0.4 * rng.normal(size=(200, 1))).T)
    return State(covariance, 1 - np.eye(5), np.zeros((5, 5)), np.float64(0.01)), Controls(0.01, 0.4, 0.02, 0.0)


def repeat(state, controls, dtype):
    schedule = Controls(*np.tile(np.array(controls, dtype)[:, None], 200))
    streams = stack(Executor(5), encode(state, controls).astype(dtype), schedule)
    assert streams.dtype == dtype
    return np.asarray(jax.vmap(decode)(streams).weights)


@pytest.mark.parametrize("seed", range(4))
def test_the_depth_promised_is_enough_and_float32_error_does_not_grow(seed):
    state, controls = gentle_stage(seed)
    state = state._replace(weights=repeat(state, controls, np.float64)[2])  # A stage starts from the last one's W.
    exact = repeat(state, controls, np.float64)
    distance = np.linalg.norm(exact - exact[-1], axis=(1, 2))
    for accuracy in 1e-3, 1e-6, 1e-9:
        blocks, rate = blocks_needed(state, controls, accuracy)
        assert rate < 1 and distance[blocks - 1] <= accuracy
        assert blocks <= 3 * (1 + np.argmax(distance <= accuracy))
    assert np.abs(repeat(state, controls, np.float32) - exact).max() < 4 * np.finfo(np.float32).eps


def test_no_depth_is_promised_without_contraction():
    state, controls = gentle_stage(0)
    assert blocks_needed(state, controls._replace(gamma=3.0), 1e-6).blocks is None
    # This one contracts at W, but not on any ball that holds the trajectory.
    blocks, rate = blocks_needed(state._replace(alpha=100.0), controls, 1e-6)
    assert blocks is None and rate < 1
    with pytest.raises(ValueError, match="gate"):
        blocks_needed(state, controls._replace(gate=1.0), 1e-6)
