"""One suite for every implementation of the mixers' operations."""

import importlib.util
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from cubit_jax import ops

KINDS = ["attention", "krr", "delta"]
OPS = {"attention": ops.attention, "krr": ops.krr_solve, "delta": ops.delta_solve}
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}
kinds = pytest.mark.parametrize("kind", KINDS)
slow = partial(pytest.param, marks=pytest.mark.slow)
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="applies only to a CPU")
needs_mosaic = pytest.mark.skipif(
    getattr(jax.devices()[0], "compute_capability", "9.0") != "9.0",
    reason="mosaic_gpu needs a Hopper GPU, or none",
)
mosaic = partial(pytest.param, "mosaic_gpu", marks=[needs_mosaic, pytest.mark.slow])
HEADS = {"dense": {}, "xla": {}, "flash": {}, "mosaic_gpu": {"dim": 64, "heads": 1, "dtype": "bfloat16"}}


def inputs(kind, length, dim=16, batch=2, heads=2, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    q, k, v = (jnp.asarray(0.55 * rng.normal(size=(batch, length, heads, dim)), dtype) for _ in range(3))
    if kind == "krr":
        return q, v, *(jnp.asarray(rng.uniform(*span, heads), "float32") for span in ((0.7, 1.4), (1e-3, 1e-1)))
    return (q, k, v) if kind == "attention" else (q, k, v, jnp.asarray(rng.uniform(-0.5, 1, q.shape[:3]), "float32"))


def documents(length, batch=2, mean=40):
    return np.cumsum(np.random.default_rng(1).random((batch, length)) < 1 / mean, axis=1, dtype=np.int32)


def with_gradients(function, args):
    def run(*args):
        out, pull = jax.vjp(function, *args)
        return out, *pull(jnp.asarray(np.random.default_rng(2).normal(size=out.shape), "bfloat16").astype(out.dtype))

    return [np.asarray(x, np.float64) for x in jax.jit(run)(*args)]


def assert_close(got, want, tolerance):
    for a, b in zip(got, want, strict=True):
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


def check(kind, implementation, args, segments=None, window=None):
    """Values and every gradient, against the dense formula in float64."""
    op = partial(OPS[kind], segment_ids=segments, window=window)
    got = with_gradients(partial(op, implementation=implementation), args)
    with jax.enable_x64():
        want = with_gradients(partial(op, implementation="dense"), [np.asarray(x, np.float64) for x in args])
    assert_close(got, want, TOLERANCE[args[0].dtype.name])


@kinds
@pytest.mark.parametrize(
    ("implementation", "dtype", "length", "dim", "packed"),
    [
        ("dense", "float32", 77, 16, True),
        ("xla", "float32", 203, 32, True),
        ("xla", "bfloat16", 256, 64, False),
        ("flash", "float32", 300, 16, True),
        ("flash", "bfloat16", 256, 64, False),
        slow("flash", "float32", 2500, 64, True),
        slow("flash", "bfloat16", 1000, 128, True),
        slow("xla", "float32", 2500, 64, True),
        slow("xla", "bfloat16", 1000, 128, True),
        mosaic("bfloat16", 150, 64, True),
    ],
)
def test_values_and_gradients(kind, implementation, dtype, length, dim, packed):
    check(kind, implementation, inputs(kind, length, dim, dtype=dtype), documents(length) if packed else None)


@kinds
@pytest.mark.parametrize("implementation", ["xla", slow("flash"), mosaic()])
def test_one_token(kind, implementation):
    """Its one weight is 1 whatever the scores, so their gradients are 0 and have no relative error."""
    args = inputs(kind, 1, **HEADS[implementation])
    got = with_gradients(partial(OPS[kind], implementation=implementation), args)
    want = with_gradients(partial(OPS[kind], implementation="dense"), [x.astype("float32") for x in args])
    for a, b in zip(got, want, strict=True):
        if b.any():
            assert_close([a], [b], TOLERANCE[args[0].dtype.name])
        else:
            assert np.linalg.norm(a) < 1e-4 * np.linalg.norm(want[0])


@kinds
@pytest.mark.parametrize("implementation", ["dense", "xla", "flash", mosaic()])
def test_nothing_leaks_from_the_future_or_another_document(kind, implementation):
    segments = np.broadcast_to(np.arange(203) >= 70, (2, 203)).astype(np.int32)
    inside = (np.arange(203) >= 70) & (np.arange(203) < 150)
    args, other = (inputs(kind, 203, seed=seed, **HEADS[implementation]) for seed in (0, 1))
    changed = [
        jnp.where(inside.reshape(-1, *[1] * (a.ndim - 2)), a, 3 * b) if a.ndim > 1 else a
        for a, b in zip(args, other, strict=True)
    ]
    before, after = (np.asarray(OPS[kind](*x, segments, implementation), np.float32) for x in (args, changed))
    np.testing.assert_array_equal(before[:, inside], after[:, inside])
    assert not np.allclose(before[:, ~inside], after[:, ~inside])


@pytest.mark.parametrize("kind", ["krr", slow("delta"), slow("attention")])
@pytest.mark.parametrize("implementation", ["dense", "xla", slow("flash")])
def test_zero_and_repeated_vectors(kind, implementation):
    first, *rest = inputs(kind, 100)
    check(kind, implementation, (first.at[:, :5].set(0).at[:, 30:90].set(first[:, 29:30]), *rest))


def test_solution_satisfies_the_system():
    r, rhs, scale, ridge = (np.asarray(x) for x in inputs("krr", 90, batch=1, heads=1))
    u = np.asarray(ops.krr_solve(r, rhs, scale, ridge))[0, :, 0]
    r = r[0, :, 0].astype(np.float64)
    p = np.tril(np.exp(scale * r @ r.T / np.linalg.norm(r, axis=1)))
    np.testing.assert_allclose(p / p.sum(1, keepdims=True) @ u + ridge * u, rhs[0, :, 0], atol=1e-5)


def test_dense_has_forward_mode_derivatives():
    (r, rhs, scale, ridge), (dr, drhs, _, _) = inputs("krr", 20), inputs("krr", 20, seed=1)
    solve = partial(ops.krr_solve, scale=scale, ridge=ridge)
    tangent = jax.jvp(partial(solve, implementation="dense"), (r, rhs), (dr, drhs))[1]
    gradients = jax.vjp(solve, r, rhs)[1](tangent)
    want = jnp.sum(gradients[0] * dr + gradients[1] * drhs)
    assert jnp.square(tangent).sum() == pytest.approx(float(want), rel=1e-4)


def test_grouped_heads_serve_adjacent_queries():
    q, (_, k, v) = inputs("attention", 40, heads=4)[0], inputs("attention", 40, seed=1)
    want = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    np.testing.assert_allclose(ops.attention(q, k, v), want, atol=2e-3 if jax.default_backend() != "cpu" else 1e-5)


@pytest.mark.parametrize("implementation", ["xla", "flash", mosaic()])
def test_under_vmap_scan_and_remat(implementation):
    r, rhs, scale, ridge = inputs("krr", 130, **HEADS[implementation])

    def twice(implementation, r, rhs):
        def row(r, rhs, segments):
            def layer(u, _):
                return ops.krr_solve(r[None], u, scale, ridge, segments[None], implementation), None

            return jax.lax.scan(jax.checkpoint(layer), rhs[None], length=2)[0]

        return jax.vmap(row)(r, rhs, documents(130))

    results = (with_gradients(partial(twice, name), (r, rhs)) for name in (implementation, "dense"))
    assert_close(*results, TOLERANCE[r.dtype.name])


@pytest.mark.parametrize("implementation", ["xla", "flash"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_solve_has_no_collectives(axis_type, implementation):
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "tensor"), axis_types=(axis_type,) * 2)
    r, rhs, scale, ridge = inputs("krr", 130)
    solve = partial(ops.krr_solve, scale=np.asarray(scale), ridge=np.asarray(ridge), segment_ids=documents(130))
    both = jax.jit(jax.grad(lambda *x: jnp.square(solve(*x, implementation=implementation)).sum(), (0, 1)))
    sharded = jax.device_put((r, rhs), NamedSharding(mesh, P("data", None, "tensor")))
    with jax.set_mesh(mesh):
        compiled = both.lower(*sharded).compile()
    assert not re.search("all-reduce|all-gather|all-to-all|reduce-scatter|collective-", compiled.as_text())
    assert_close(jax.device_get(compiled(*sharded)), jax.device_get(both(r, rhs)), 1e-5)


def test_memory_is_linear_and_the_program_does_not_grow():
    def compiled(length):
        x, head = jax.ShapeDtypeStruct((1, length, 4, 64), "float32"), jnp.ones(4)
        return jax.jit(jax.grad(lambda *x: ops.krr_solve(*x, head, head).sum(), (0, 1))).lower(x, x).compile()

    short, long = compiled(8192), compiled(32768)
    assert long.memory_analysis().temp_size_in_bytes < 1e9
    assert len(long.as_text().splitlines()) < 1.1 * len(short.as_text().splitlines())


@on_cpu
@pytest.mark.parametrize("implementation", ["dense", "xla", "flash"])
def test_no_batch_goes_to_lapack(implementation):
    """A batch waits for XLA's thread pool from inside it. On two cores, two at once hang the process."""
    r, rhs, scale, ridge = inputs("krr", 40)
    both = jax.grad(lambda *x: jnp.square(ops.krr_solve(*x, scale, ridge, None, implementation)).sum(), (0, 1))
    text = jax.jit(jax.vmap(both)).lower(jnp.stack([r, r]), jnp.stack([rhs, rhs])).as_text()
    shapes = set(re.findall(r"custom_call @lapack.* : \(tensor<(\w+)>", text))
    assert shapes == {"dense": {"40x40xf32"}, "xla": set(), "flash": {"128x128xf32"}}[implementation]


def test_bad_arguments_are_named():
    r, rhs, scale, ridge = inputs("krr", 8)
    for message, args in {
        "must agree": (r, rhs[:, :4], scale, ridge),
        "scale must be": (r, rhs, jnp.ones(3), ridge),
        "float16": (r.astype("float16"), rhs, scale, ridge),
        "segment_ids must be": (r, rhs, scale, ridge, jnp.zeros(8, int)),
        "implementation must be": (r, rhs, scale, ridge, None, "triton"),
    }.items():
        with pytest.raises(ValueError, match=message):
            ops.krr_solve(*args)


@kinds
@pytest.mark.slow
def test_against_the_oracle(kind, shared):
    spec = importlib.util.spec_from_file_location("oracle", shared / "oracle.py")
    oracle = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(oracle)
    args = *map(np.asarray, inputs(kind, 203)), documents(203)
    assert_close([np.asarray(OPS[kind](*args))], [getattr(oracle, OPS[kind].__name__)(*args)], 1e-5)


@kinds
@pytest.mark.parametrize(
    ("implementation", "length", "window", "packed"),
    [
        ("xla", 203, 70, False),
        slow("flash", 900, 130, True),
        mosaic(300, 70, True),
    ],
)
def test_a_window_is_a_later_start_for_each_row(kind, implementation, length, window, packed):
    args = inputs(kind, length, **HEADS[implementation])
    check(kind, implementation, args, documents(length, mean=400) if packed else None, window)


def test_a_window_holds_the_token_and_those_just_before_it():
    q, k, v = inputs("attention", 30)
    alone = ops.attention(q[:, -7:], k[:, -7:], v[:, -7:], implementation="dense")
    np.testing.assert_allclose(ops.attention(q, k, v, implementation="dense", window=7)[:, -1], alone[:, -1], atol=1e-6)


@pytest.mark.parametrize("kind", ["attention", slow("krr"), slow("delta")])
def test_a_kernel_takes_values_of_another_width(kind):
    args = list(inputs(kind, 140))
    args[1 if kind == "krr" else 2] = inputs(kind, 140, dim=37)[1]
    check(kind, "flash", args, documents(140))
