"""Hybrids, windows, local linear regression, and attention turned into Cubit."""

import importlib.util
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cubit_jax import load_config
from cubit_jax.model import Context, LanguageModel, ModelConfig, from_attention, stacks
from cubit_jax.model.decoding import Decoder
from cubit_jax.model.local_linear import LEAST_RIDGE, regress
from cubit_jax.util.errors import UserError
from tests.model.test_decoding import TEXT, TINY, build, forward

HYBRID = ("cubit", "attention", "attention")


@pytest.mark.parametrize("seed", range(20))
def test_every_pattern_takes_each_block_once_and_in_order(seed):
    rng = np.random.default_rng(seed)
    layers = int(rng.integers(4, 20))
    mixer = tuple(map(str, rng.choice(["cubit", "attention", "deltaformer"], rng.integers(1, 5))))
    config = ModelConfig(layers=layers, mixer=mixer, window=tuple(rng.integers(1, 3, rng.integers(1, 4)).tolist()))
    numbered = {name: config.places(name) for name in config.mixers}

    def layer(own, count, number):
        return count + 1, jnp.array([count, number, own.window, len(own.mixer)])

    with jax.disable_jit():
        found = stacks.in_order(stacks.scan(layer, 0, numbered, config)[1], config)
    wanted = [[i, i, config.windows[i % len(config.windows)], len(mixer[i % len(mixer)])] for i in range(layers)]
    assert np.array(found).tolist() == wanted


def test_a_hybrid_s_program_does_not_grow_with_depth():
    def lines(layers):
        model = LanguageModel.abstract(replace(TINY, mixer=HYBRID, window=(None, 4, 4), layers=layers))
        return jax.jit(jax.grad(lambda model: model(TEXT).sum())).lower(model).as_text().count("\n")

    assert lines(6) == lines(60)


def test_a_hybrid_counts_as_the_sum_of_its_layers():
    hybrid, cubit, attention = (LanguageModel.abstract(replace(TINY, mixer=x, layers=3)) for x in (HYBRID, *HYBRID[:2]))
    assert 3 * hybrid.parameter_count() == cubit.parameter_count() + 2 * attention.parameter_count()
    assert 3 * hybrid.flops_per_token(64) == cubit.flops_per_token(64) + 2 * attention.flops_per_token(64)
    windowed = LanguageModel.abstract(replace(attention.config, window=16))
    assert attention.flops_per_token(64) - windowed.flops_per_token(64) == 3 * 6 * 32 * 36  # Of 64, 48² / 64 unseen.


def test_a_window_limits_what_is_seen_and_what_is_cached():
    model, other = build({"mixer": "attention", "window": (3, 5)}), TEXT.copy()
    other[2, 20] += 1
    moved = np.abs(forward(model, other) - forward(model, TEXT))[2].max(-1)
    assert np.flatnonzero(moved).tolist() == list(range(20, 27))
    decoder = Decoder(model.changed(window=(40, None)), [TEXT[2]], room=1024)
    assert [cache.slots[0].shape[2] for cache in decoder._caches] == [64, 192 + 1024]


def test_without_positions_one_layer_ignores_the_order_of_earlier_tokens():
    model, swapped = build({"mixer": "attention", "layers": 1, "positions": "none"}), TEXT[:, [1, 0, 2]]
    np.testing.assert_allclose(forward(model, swapped)[:, 2], forward(model, TEXT[:, :3])[:, 2], atol=1e-5)


def regression_inputs(m, dtype="float32", length=40):
    rng = np.random.default_rng(m)
    q, k, v = (jnp.asarray(rng.normal(size=(1, length, heads, 8)), dtype) for heads in (4, 2, 2))
    f, g = (jnp.asarray(np.tanh(rng.normal(size=(1, length, heads, m))), dtype) for heads in (2, 4))
    return q, k, v, f, g, np.array([LEAST_RIDGE, 0.1, 1, 10], "f")


def regressed(*arrays):
    context = Context(ModelConfig(width=32, heads=4), jnp.arange(arrays[0].shape[1]))
    return np.asarray(jax.jit(lambda *x: regress(context, *x))(*arrays), float)


@pytest.mark.parametrize(("m", "dtype", "error"), [(1, "float32", 1e-5), (3, "float32", 1e-5), (2, "bfloat16", 3e-2)])
def test_local_linear_is_weighted_least_squares(m, dtype, error):
    got = regressed(*(arrays := regression_inputs(m, dtype)))[0]
    q, k, v, f, g = (np.asarray(x[0], float) for x in arrays[:5])
    wanted = np.zeros_like(got)
    for t, h in np.ndindex(*got.shape[:2]):
        weights = np.exp(k[: t + 1, h // 2] @ q[t, h] / 8**0.5)
        root = np.sqrt(weights / weights.sum())[:, None]
        design = np.r_[
            root * np.c_[np.ones(t + 1), f[: t + 1, h // 2] - g[t, h]], arrays[5][h] ** 0.5 * np.eye(m + 1)[1:]
        ]
        wanted[t, h] = np.linalg.lstsq(design, np.r_[root * v[: t + 1, h // 2], np.zeros((m, 8))])[0][0]
    assert np.linalg.norm(got - wanted) < error * np.linalg.norm(wanted)


@pytest.mark.slow
def test_local_linear_agrees_with_the_oracle(shared):
    spec = importlib.util.spec_from_file_location("oracle", shared / "oracle.py")
    spec.loader.exec_module(oracle := importlib.util.module_from_spec(spec))
    q, k, v, f, g, ridge = regression_inputs(2, length=200)
    wanted = oracle.local_linear(q, *(x.repeat(2, axis=2) for x in (k, v, f)), g, ridge)
    np.testing.assert_allclose(regressed(q, k, v, f, g, ridge), wanted, atol=1e-4)


@pytest.mark.parametrize("changes", [{"mixer": "cubit"}, {"mixer": HYBRID[::-1], "lrr": False, "reference": "key"}])
def test_under_a_large_ridge_converted_attention_computes_the_same(changes):
    old = build({"mixer": "attention", "layers": 3, "kv_heads": 2, "qkv_bias": True})
    config = replace(old.config, ridge=1e5, **changes)
    new = LanguageModel.abstract(config).with_params(from_attention.converted(old.params(), config))
    np.testing.assert_allclose(forward(new, TEXT), forward(old, TEXT), atol=1e-4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.mixer=[cubit,mamba]", "not 'mamba'"),
        ("model.mixer=[]", "mixer lists 0 values"),
        ("model.window=[1,2,3]", "window lists 3 values"),
        ("model.window=[8,0]", "window must be above 0"),
        ("model.rope_scaling={type: yarn, factor: 4}", "needs original_max_position_embeddings"),
        ("model.rope_scaling={type: linear, factr: 4}", "did you mean model.rope_scaling.factor"),
        ("model.rope_scaling.factor=4", "model.rope_scaling.type is required"),
    ],
)
def test_impossible_architectures_are_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_config("demo", [override])
