"""Cubit's solve in bfloat16, on the r that training makes and on hard cases. docs/mixers.md states these bounds."""

import sysconfig
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from cubit_jax import ops
from cubit_jax.model import Context, LanguageModel, ModelConfig
from cubit_jax.ops.keys import kernel_keys
from tests.ops.test_mixers import assert_close, inputs, mosaic, with_gradients

implementations = pytest.mark.parametrize("implementation", ["xla", "flash", mosaic()])


def both_ways(implementation, r, rhs, scale=None, ridge=1e-10):
    """u and the gradients of r, rhs and the scale: in bfloat16, and from the same numbers in float64."""
    scale = np.ones(r.shape[2], "f") if scale is None else scale
    args = jnp.asarray(r, "bfloat16"), jnp.asarray(rhs, "bfloat16"), scale
    got = with_gradients(partial(ops.krr_solve, ridge=ridge, implementation=implementation), args)
    with jax.enable_x64():
        exact = [np.asarray(x, np.float64) for x in args]
        return got, with_gradients(partial(ops.krr_solve, ridge=ridge, implementation="dense"), exact)


def assert_each_close(got, want, **bounds):
    errors = {name: np.linalg.norm(a - b) / np.linalg.norm(b) for name, a, b in zip(bounds, got, want, strict=True)}
    assert all(errors[name] <= bound for name, bound in bounds.items()), errors


def around_one_direction(size, spread):
    rng = np.random.default_rng(0)
    noise, rhs = rng.normal(size=(2, 1, 256, 2, 64))
    return size * rng.normal(size=(1, 1, 2, 64)) + spread * noise, rhs


@pytest.fixture(scope="module")
def trained():
    """Each layer's r, right-hand side and scale, from a small model trained on Python's source."""
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py")))
    rows = np.frombuffer(text, np.uint8)[: len(text) // 257 * 257].reshape(-1, 257).astype(np.int32)
    model = LanguageModel(ModelConfig(layers=2, width=128, heads=2, vocab_size=256), rngs=nnx.Rngs(0))
    adam, rng = optax.adam(5e-3, 0.9, 0.95), np.random.default_rng(0)

    @jax.jit
    def step(params, moments, tokens):
        def loss(params):
            model_now = model.with_params(params)
            return ops.cross_entropy(model_now.hidden(tokens[:, :-1])[0], model_now.table, tokens[:, 1:])

        updates, moments = adam.update(jax.grad(loss)(params), moments)
        return optax.apply_updates(params, updates), moments

    state = model.params(), adam.init(model.params())
    for _ in range(400):
        state = jax.block_until_ready(step(*state, rng.choice(rows, 4)))
    model, seen = model.with_params(state[0]), []

    class Recording(Context):
        def krr_solve(self, r, rhs, scale, ridge):
            seen.append((r, rhs, scale))
            return super().krr_solve(r, rhs, scale, ridge)

    x = model.embed(rows[:1, :-1])
    for layer in range(2):
        block = jax.tree.map(lambda weights, layer=layer: weights[layer], model.blocks)
        x = block(x, context=Recording(model.config, jnp.arange(256)))
    return seen


@pytest.mark.slow
@implementations
def test_r_from_a_trained_model(trained, implementation):
    assert max(np.linalg.norm(r, axis=-1).mean() for r, _, _ in trained) > 8  # It starts below 2.
    for r, rhs, scale in trained:
        got, want = both_ways(implementation, r, rhs, scale)
        assert_each_close(got, want, u=1e-2, dr=4e-2, drhs=1e-2, dscale=0.2)


@implementations
def test_large_r_that_sees_little_but_itself(implementation):
    """The gradients of the scores are then far smaller than the rounding of u."""
    got, want = both_ways(implementation, *around_one_direction(0, 1.75))
    assert_close(got, want, 2e-2)


@implementations
def test_large_and_nearly_parallel_r(implementation):
    assert_each_close(*both_ways(implementation, *around_one_direction(10, 1)), u=2e-2, dr=4e-2, drhs=2e-2, dscale=2e-2)
    got, want = both_ways(implementation, *around_one_direction(100, 1))  # |r| is 800.
    assert_each_close(got, want, u=0.06, dr=0.3, drhs=0.06, dscale=0.2)


@implementations
def test_repeated_tokens_leave_the_scales_gradient_sound(implementation):
    r, rhs, scale, ridge = inputs("krr", 100, 64, dtype="bfloat16")
    got, want = both_ways(implementation, r.at[:, 30:90].set(r[:, 29:30]), rhs, scale, ridge)
    # A vendor's kernel does not give the row sums that the others use to cancel their rounding.
    assert_close(got[3:], want[3:], 1e-1 if implementation == "flash" else 2e-2)


def test_rounding_keeps_the_keys_length():
    r = jnp.asarray(np.random.default_rng(0).normal(size=(1, 500, 2, 64)), "bfloat16")
    exact = np.asarray(kernel_keys(r.astype("float32"), 1.0))
    ours, plain = ((np.asarray(k, "f") - exact) for k in (kernel_keys(r, 1.0), exact.astype(jnp.bfloat16)))
    assert (ours * exact).sum(-1).std() < (plain * exact).sum(-1).std() / 5
    assert np.linalg.norm(ours) < 1.3 * np.linalg.norm(plain)
