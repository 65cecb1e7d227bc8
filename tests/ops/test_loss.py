import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cubit_jax import ops
from cubit_jax.ops.exponential import exp


def test_chunked_loss_and_gradients_match_the_whole_logits():
    rng = np.random.default_rng(0)
    hidden, table = rng.normal(size=(3, 401, 8)).astype("f"), rng.normal(size=(77, 8)).astype("f")
    targets = rng.integers(-1, 77, (3, 401))

    def whole(hidden, table):
        logits = jnp.matmul(hidden, table.T, precision="highest")
        return (targets >= 0) * optax.softmax_cross_entropy_with_integer_labels(logits, targets % 77)

    np.testing.assert_allclose(ops.token_losses(hidden, table, targets), whole(hidden, table), atol=1e-5)
    got = jax.value_and_grad(lambda *x: ops.cross_entropy(*x, targets) / 7, (0, 1))(hidden, table)
    want = jax.value_and_grad(lambda *x: whole(*x).sum() / 7, (0, 1))(hidden, table)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), got, want)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("size", "sure"), [(1, False), (100, False), (1.5, True)])
def test_the_gradient_holds_for_huge_losses_and_tiny_ones(dtype, size, sure):
    """At a size of 100 the losses are far past where their exponentials overflow."""
    rng = np.random.default_rng(0)
    table, targets = jnp.asarray(rng.normal(size=(77, 32)) / 2, dtype), rng.integers(0, 77, (2, 50))
    hidden = (size * (table[targets] if sure else rng.normal(size=(2, 50, 32)))).astype(dtype)

    def whole(hidden, table):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, targets).sum()

    got = jax.value_and_grad(ops.cross_entropy, (0, 1))(jnp.asarray(hidden), table, targets)
    with jax.enable_x64():
        want = jax.device_get(jax.value_and_grad(whole, (0, 1))(np.asarray(hidden, "d"), np.asarray(table, "d")))
    assert float(got[0]) == pytest.approx(want[0], rel=1e-4)
    for a, b in zip(got[1], want[1], strict=True):
        assert np.linalg.norm(np.asarray(a, "d") - b) < (1e-4 if dtype == "float32" else 5e-3) * np.linalg.norm(b)


def test_loss_never_holds_the_whole_logits():
    shapes = jax.ShapeDtypeStruct((8, 8192, 32), "float32"), jax.ShapeDtypeStruct((50257, 32), "float32")
    compiled = jax.jit(jax.grad(ops.cross_entropy, (0, 1))).lower(*shapes, np.zeros((8, 8192), "i")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 8192 * 50257 * 4 / 4


def test_exponential():
    x = np.linspace(-20, 2, 10_001, dtype="f")
    np.testing.assert_allclose(jax.jit(exp)(x), np.exp(x.astype("d")), rtol=2e-6)
    np.testing.assert_array_equal(jax.jit(exp)(jnp.array([-np.inf, 0, np.inf, np.nan])), [0, 1, np.inf, np.nan])
