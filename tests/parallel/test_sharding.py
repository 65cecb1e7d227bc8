"""Every layout computes what one device does."""

import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from cubit_jax.config.schema import load_config
from cubit_jax.parallel.mesh import imagined_mesh, make_mesh, mesh_shape, row_sharding
from cubit_jax.train.step import Trainer
from cubit_jax.util.errors import UserError

MODEL = "model.implementation=xla model.layers=2 data.seq_len=96 data.batch_size=16 train.dtype=float32"
TOKENS = np.random.default_rng(0).integers(0, 40, (16, 97), dtype=np.int32)
slow = partial(pytest.param, marks=pytest.mark.slow)


def gradients(config, devices, params=None, **strategy):
    trainer = Trainer(config.for_vocabulary(41), make_mesh(config, jax.devices("cpu")[:devices]), eot=0)
    trainer.strategy = replace(trainer.strategy, **strategy)
    params = jax.device_put(params, trainer.shardings.params) if params else trainer.initial_state().params
    with jax.set_mesh(trainer.mesh):
        tokens = jax.device_put(TOKENS, row_sharding(trainer.mesh))
        compiled = jax.jit(trainer.gradients).lower(params, tokens).compile()
    return jax.device_get((params, compiled(params, tokens))), compiled.as_text()


def assert_close(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(b)


@pytest.fixture(scope="module")
def one_device(tiny):
    return gradients(tiny(*MODEL.split()), 1)[0]


@pytest.mark.parametrize(
    "layout",
    [
        "mesh.data=2 mesh.fsdp=4 train.accumulation=2",
        "mesh.fsdp=2 mesh.tensor=2 mesh.context=2 model.remat=keep_sweeps",
        slow("mesh.data=8"),
        slow("mesh.data=2 mesh.fsdp=2 mesh.tensor=2 train.accumulation=2 model.implementation=flash"),
        slow("mesh.fsdp=2 mesh.tensor=2 mesh.context=2 model.implementation=flash model.unroll=true"),
        slow("mesh.data=2 mesh.tensor=4 model.remat=full"),
        slow("mesh.data=2 mesh.context=4 model.remat=none"),
    ],
)
def test_layout_gives_one_devices_gradients(tiny, one_device, layout):
    params, want = one_device
    (_, got), program = gradients(tiny(*MODEL.split(), *layout.split()), 8, params)
    assert_close(got, want)
    collectives = re.findall(r" (all-\w+|all-to-all|reduce-scatter|collective-\w+)\(.*op_name=\"(.*?)\"", program)
    in_the_solve = [name for _, name in collectives if re.search(r"solve\)+/shard_map/.", name)]
    assert collectives and not in_the_solve
    assert "mesh.context" not in layout or "all-to-all" in dict(collectives)


@pytest.mark.parametrize(
    "layout", ["mesh.data=2 mesh.fsdp=4", slow("mesh.fsdp=2 mesh.tensor=2 mesh.context=2 model.implementation=flash")]
)
def test_weights_gathered_once_give_one_devices_gradients(tiny, one_device, layout):
    params, want = one_device
    config = tiny(*MODEL.split(), *layout.split(), "train.accumulation=2")
    (_, got), program = gradients(config, 8, params, gather_once=True)
    assert_close(got, want)
    in_loops = re.findall(r" (?:all-\w+|reduce-scatter)\(.*op_name=\".*while", program)
    assert bool(in_loops) == ("mesh.tensor" in layout)


@pytest.mark.slow
def test_no_micro_batch_crosses_the_data_axis(tiny):
    _, program = gradients(tiny(*MODEL.split(), "mesh.data=8", "train.accumulation=2"), 8)
    reductions = re.findall(r" all-reduce\(.*op_name=\"(.*?)\"", program)
    assert reductions and not [name for name in reductions if "while" in name]


def test_a_mesh_that_does_not_fit_is_refused_with_one_that_does(tiny):
    for settings in (["mesh.tensor=8"], ["mesh.data=3"], ["data.batch_size=4"], ["data.batch_size=3"]):
        with pytest.raises(UserError, match="This would fit") as error:
            mesh_shape(tiny(*settings), 8)
        assert np.prod(mesh_shape(tiny(*settings, *re.findall(r"\S+=\d+", str(error.value))), 8)) == 8


def test_the_data_axis_crosses_the_slow_network(tiny):
    assert mesh_shape(tiny("data.batch_size=64", "mesh.tensor=2"), 32, islands=4) == (4, 4, 1, 2)


def test_muon_orthogonalises_matrices_and_decay_spares_the_solves_parameters(tiny):
    config = tiny("optimizer.name=muon").for_vocabulary(41)
    trainer = Trainer(config, make_mesh(config, jax.devices()[:1]), eot=0)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), trainer.shapes.params)
    update = jax.jit(lambda grads: trainer.optimizer.update(grads, trainer.optimizer.init(params), params)[0])
    decay = update(jax.tree.map(np.zeros_like, params))
    np.testing.assert_allclose(decay["head"], -0.1 * params["head"], rtol=1e-6)
    assert not any(np.any(x) for name, x in decay["blocks"]["mixer"].items() if name.startswith("log_"))
    grads = jax.tree.map(lambda x: x * np.linspace(0.1, 1, x.shape[-1], dtype="f"), params)
    step, decay = (tree["blocks"]["mlp"]["down"]["kernel"][0] for tree in (update(grads), decay))
    assert np.linalg.cond(step - decay) < 2


@pytest.mark.parametrize(("platform", "kind"), [("tpu", "TPU v5"), slow("cuda", "NVIDIA H100 80GB HBM3")])
def test_the_largest_preset_lowers_for_256_devices(platform, kind, cudnn_without_devices):
    config = load_config("1.3b", ["data.seq_len=8192", "mesh.tensor=2", "mesh.context=2"]).for_vocabulary(50257)
    mesh = imagined_mesh(config, 256, 4, platform, kind)
    text = Trainer(config, mesh, eot=0).lower(platform).as_text()
    assert "num_partitions = 256" in text and "bf16" in text
    assert ("tpu_custom_call" if platform == "tpu" else "__cudnn$fmha") in text


def test_embedding_a_few_tokens_leaves_the_table_where_it_is(tiny):
    config = tiny("mesh.fsdp=4", "mesh.data=1").for_vocabulary(257)
    trainer = Trainer(config, make_mesh(config, jax.devices()[:4]), eot=0)
    table = "f32[{},{}]".format(*trainer.shapes.params["embedding"].shape)
    embed = jax.jit(lambda params, tokens: trainer.model.with_params(params).embed(tokens))
    with jax.set_mesh(trainer.mesh):
        few, many = (embed.lower(trainer.shapes.params, np.zeros((4, n), "i")).compile().as_text() for n in (1, 512))
    assert (table in few, table in many) == (False, True)


@pytest.mark.slow
def test_a_batch_smaller_than_the_vocabulary_gives_one_devices_gradients(tiny):
    settings = *MODEL.split(), "model.vocab_size=2048"
    params, want = gradients(tiny(*settings), 1)[0]
    (_, got), _ = gradients(tiny(*settings, "mesh.fsdp=2", "mesh.tensor=2", "mesh.context=2"), 8, params)
    assert_close(got, want)
