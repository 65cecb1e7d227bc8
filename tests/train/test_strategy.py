"""A step is fitted to its device."""

import pytest

from cubit_jax.config.schema import load_config
from cubit_jax.parallel.mesh import make_mesh
from cubit_jax.train import memory
from cubit_jax.train.job import train
from cubit_jax.train.plan import plan
from cubit_jax.train.step import Trainer


def planned(preset, kind, *settings):
    return plan(load_config(preset, ["model.vocab_size=50257", *settings]), 8, kind, 0.35)


def test_a_large_device_is_used_and_a_small_one_not_overflowed():
    large, small = (planned("350m", kind, "data.batch_size=512") for kind in ("h200", "tpu-v5e"))
    assert (large.micro_batches, large.remat) == (1, "keep_products")  # 65,536 tokens a device.
    assert small.micro_batches > 4 and small.memory < small.available == 16e9


@pytest.mark.slow
def test_remat_is_the_least_that_fits_and_settings_are_kept(monkeypatch):
    assert planned("125m", "h100").remat == "none"
    assert planned("1.3b", "h100", "data.seq_len=2048").remat == "keep_products"
    assert planned("1.3b", "tpu-v5e", "data.seq_len=8192").remat in ("keep_sweeps", "full")
    assert planned("1.3b", "h100", "data.seq_len=2048", "train.accumulation=1").remat == "full"
    assert planned("1.3b", "h200", "data.seq_len=2048", "train.accumulation=1").remat == "keep_sweeps"
    fixed = planned("125m", "h100", "model.remat=full", "train.accumulation=4", "model.unroll=false")
    assert (fixed.remat, fixed.micro_batches, fixed.unroll, fixed.gather_once) == ("full", 4, False, True)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".1")
    assert planned("125m", "h100").memory < 8e9


def test_only_long_runs_on_gpus_unroll():
    assert planned("125m", "h100").unroll
    assert not planned("125m", "h100", "train.steps=100").unroll
    assert not planned("125m", "h100", "data.seq_len=32768").unroll
    assert not planned("125m", "tpu-v5p").unroll


def test_a_step_that_xla_finds_too_large_is_compiled_leaner(tiny, h100, monkeypatch, capsys):
    config = tiny("data.batch_size=32", "data.seq_len=16").for_vocabulary(257)
    trainer, sizes = Trainer(config, make_mesh(config), eot=0), iter([1e15, 1])
    monkeypatch.setattr(memory, "used_by", lambda *_: next(sizes))
    before = trainer.strategy.micro_batches, trainer.compile().as_text()
    assert before[0] == 1 < trainer.strategy.micro_batches and "too much" in capsys.readouterr().err
    assert "while/body/" in before[1].partition("jvp")[0].rpartition('op_name="')[2]  # The new strategy was traced.


@pytest.mark.slow
def test_an_h100s_default_path_trains_as_float32_does(tiny, logged, h100, tmp_path, capsys):
    """With cuDNN emulated, and on every device."""
    settings = ["model.width=64", "model.heads=1", "data.seq_len=192", "train.steps=30", "checkpoint.every=100"]
    default = "model.implementation=auto", "train.dtype=bfloat16", "model.unroll=true"
    train(tiny(*settings, *default), tmp_path / "flash")
    assert "bfloat16, implementation flash" in capsys.readouterr().err
    train(tiny(*settings), tmp_path / "exact")
    got, want = ([loss for _, loss in logged(tmp_path / name)] for name in ("flash", "exact"))
    assert got == pytest.approx(want, abs=0.02) and got[-1] < got[0] / 2
