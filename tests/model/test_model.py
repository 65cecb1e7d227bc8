import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from cubit_jax.model import Block, Context, Cubit, LanguageModel, ModelConfig

TINY = ModelConfig(layers=2, width=32, heads=2, vocab_size=50, implementation="dense")
TOKENS = np.random.default_rng(0).integers(1, 50, (2, 24))


def build(config):
    return jax.jit(lambda: LanguageModel(config, rngs=nnx.Rngs(0)))()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"mixer": "attention", "kv_heads": 1, "norm": "rms", "mlp": "swiglu", "tie_embeddings": True},
        {"mixer": ("deltaformer", "local_linear"), "window": 4, "qk_norm": True, "qkv_bias": True},
        {"lrr": False, "reference": "key", "kv_heads": 1},
    ],
)
def test_a_packed_document_reads_as_if_alone_and_every_weight_learns(changes):
    model = build(replace(TINY, **changes))
    tokens = np.where(np.arange(24) == 10, 0, TOKENS)

    @jax.jit
    def run(model):
        gradients = jax.grad(lambda model: jnp.square(model(tokens)).sum())(model)
        return model(tokens, model.segments(tokens, 0))[:, 10:20], model(tokens[:, 10:20]), gradients.params()

    with jax.default_matmul_precision("highest"):
        packed, alone, gradients = run(model)
    np.testing.assert_allclose(packed, alone, atol=1e-5)
    assert all(np.isfinite(g).all() and np.any(g) for g in jax.tree.leaves(jax.device_get(gradients)))


def test_cubit_is_its_formula():
    mixer = Cubit(ModelConfig(width=8, heads=1, ridge=0.1), rngs=nnx.Rngs(0))
    mixer.log_scale[...] += 0.3
    x = 20 * np.random.default_rng(0).normal(size=(9, 8))
    q, k, v, r, w = (x @ np.asarray(m.kernel[...]) for m in (mixer.q, mixer.k, mixer.v, mixer.r, mixer.rescale))
    turn = np.exp(1j * np.arange(9)[:, None] * 1e4 ** (-np.arange(4) / 4))
    q, k, r = (((a[:, :4] + 1j * a[:, 4:]) * turn).view(float) for a in (q, k, r))

    def softmax(scores):
        return np.tril(np.exp(scores)) / np.tril(np.exp(scores)).sum(1, keepdims=True)

    p = softmax(np.exp(0.3) * r @ r.T / np.linalg.norm(r, axis=1))
    u = np.linalg.solve(p + 0.1 * np.eye(9), (0.5 + 1.5 / (1 + np.exp(-w))) * v)
    with jax.default_matmul_precision("highest"):
        got = mixer(jnp.asarray(x[None]))[0]
    np.testing.assert_allclose(got, softmax(q @ k.T / 8**0.5) @ u @ np.asarray(mixer.out.kernel[...]), atol=1e-6)


def test_the_mixer_trains_inside_a_callers_shard_map():
    mixer = Cubit(replace(TINY, implementation="auto"), rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(2, 24, 32)).astype("f")
    gradient = jax.grad(lambda mixer, x: jnp.square(mixer(x)).sum())
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("rows",))
    mapped = jax.shard_map(gradient, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P())
    got, want = (jax.tree.leaves(jax.jit(function)(mixer, x)) for function in (mapped, gradient))
    assert all(np.linalg.norm(a - np.asarray(b)) <= 1e-4 * np.linalg.norm(b) for a, b in zip(got, want, strict=True))


@pytest.mark.slow
def test_keeping_the_sweeps_does_not_solve_again():
    def loops(remat):
        model = LanguageModel.abstract(replace(TINY, remat=remat, implementation="xla"))
        return jax.jit(jax.grad(lambda model: model(TOKENS).sum())).lower(model).compile().as_text().count(" while(")

    assert loops("none") == loops("keep_sweeps") < loops("full")


def test_model_imports_without_the_data_libraries():
    hide = "import sys; sys.modules.update(dict.fromkeys(['grain', 'pydantic', 'zstandard', 'tensorflow_datasets']))"
    assert subprocess.run([sys.executable, "-c", f"{hide}; import cubit_jax.model"]).returncode == 0


def test_segment_ids_beside_a_context_are_refused():
    config = ModelConfig(width=16, heads=2)
    mixer, ids = Cubit(config, rngs=nnx.Rngs(0)), jnp.array([[0, 0, 1, 1]])
    with pytest.raises(ValueError, match="segment_ids of its own"):
        mixer(jnp.ones((1, 4, 16)), ids, context=Context(config, jnp.arange(4)))


def test_only_a_stack_scales_its_output_layers_by_depth():
    config = ModelConfig(layers=8, width=64, heads=2, vocab_size=10)
    alone, stacked = Cubit(config, rngs=nnx.Rngs(0)), build(config).blocks.mixer
    assert [float(mixer.out.kernel[...].std()) for mixer in (alone, stacked)] == pytest.approx([0.02, 0.005], rel=0.05)


def test_forward_mode_goes_through_a_dense_layer():
    block = Block(TINY, rngs=nnx.Rngs(0))
    x, direction, cotangent = np.random.default_rng(0).normal(size=(3, 1, 12, 32)).astype("f")
    tangent = jax.jit(lambda: jax.jvp(block, (x,), (direction,))[1])()
    gradient = jax.jit(jax.grad(lambda x: jnp.vdot(block(x), cotangent)))(x)
    assert float(jnp.vdot(tangent, cotangent)) == pytest.approx(float(jnp.vdot(gradient, direction)), rel=1e-4)


def test_flops_count_each_matmul_and_each_call_of_the_context():
    model = LanguageModel.abstract(TINY)
    weights = 2 * (13 * 32 * 32 + 32 * 2) + 32 * 50
    assert model.flops_per_token(100) == 6 * weights + 2 * 2 * 6 * 32 * 100
