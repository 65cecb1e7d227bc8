import json

import jax
import pytest

from cubit_jax.cli import main
from cubit_jax.config.schema import load_config
from cubit_jax.parallel.mesh import make_mesh
from cubit_jax.train.plan import plan
from cubit_jax.train.step import Trainer


def test_plan_counts_state_and_time(capsys):
    assert main(["plan", "1.3b", "model.vocab_size=50257", "--devices", "64", "--json"]) == 0
    got = json.loads(capsys.readouterr().out)
    assert got["mesh"] == {"data": 8, "fsdp": 8, "context": 1, "tensor": 1}
    assert got["state"] == pytest.approx(12 * got["parameters"] / 8, rel=0.01)
    products = 6 * (got["parameters"] - 50257 * 2048)
    assert got["flops_per_token"] == pytest.approx(products + 12 * 24 * 2048 * 1024, rel=1e-3)
    assert got["hours"] * 3600 == pytest.approx(got["tokens"] * got["flops_per_token"] / (64 * 0.35 * 989e12))


@pytest.mark.slow
def test_memory_is_near_xlas_own_analysis():
    settings = ["model.vocab_size=8192", "data.batch_size=32", "train.dtype=float32", "train.accumulation=1"]
    settings += ["model.remat=keep_products", "model.unroll=false"]  # A CPU and an H100 would choose differently.
    config = load_config("125m", settings)
    analysis = Trainer(config, make_mesh(config, jax.devices("cpu")), eot=0).lower().compile().memory_analysis()
    expected = analysis.argument_size_in_bytes + analysis.temp_size_in_bytes
    assert plan(config, 8, "h100", 0.35).memory == pytest.approx(expected, rel=0.25)
