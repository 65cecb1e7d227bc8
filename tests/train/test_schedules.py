"""Token budgets, the warm-up, stable and decay schedule, and branches."""

import json
import shutil

import numpy as np
import pytest

from cubit_jax import load_config
from cubit_jax.config.schema import OptimizerConfig
from cubit_jax.launchers.sweep import expand
from cubit_jax.run.files import resolve, saved_steps
from cubit_jax.train import train
from cubit_jax.train.optimizer import schedule
from cubit_jax.util.errors import UserError
from tests.train.conftest import SHORT

WSD = "optimizer.schedule=wsd", "optimizer.warmup_steps=3", "checkpoint.keep=1"


def record(folder):
    return json.loads((folder / "run.json").read_text())


def test_the_later_of_steps_and_tokens_sets_the_length(tmp_path):
    def steps(*overrides):
        return load_config("demo", overrides).train.steps

    assert steps("train.tokens=2.5e9") == 1_220_704
    assert (steps("train.tokens=4096", "train.steps=7"), steps("train.steps=7", "train.tokens=4096")) == (7, 2)
    (path := tmp_path / "both.yaml").write_text("train: {steps: 5, tokens: 1e6}")
    with pytest.raises(UserError, match="only one"):
        load_config(str(path))
    path.write_text("base: demo\nset: {train.tokens: 8192}\naxes: {length: {a: {data.seq_len: 64}, b: {}}}")
    assert [run.config.train.steps for run in expand(str(path), [], str(tmp_path))] == [16, 4]


def test_wsd_rises_holds_and_decays():
    rate = schedule(OptimizerConfig(schedule="wsd", learning_rate=1.0, warmup_steps=2, final_rate=0.2), 10)
    np.testing.assert_allclose(rate(np.arange(1, 11)), [0.5, 1, 1, 1, 1, 1, 1, 1, 0.6, 0.2], rtol=1e-6)


@pytest.mark.slow
def test_extending_or_branching_before_the_decay_gives_the_longer_run(tiny, logged, tmp_path):
    longer = tiny(*WSD, "train.tokens=5120")
    train(longer, tmp_path / "longer")
    assert load_config(str(tmp_path / "longer/config.yaml"), ["data.batch_size=4"]).train.steps == 40
    train(tiny(*WSD, "train.steps=10"), tmp_path / "short")
    assert saved_steps(resolve(tmp_path / "short")) == [8, 10]
    train(tiny(*WSD, "train.steps=20", f"train.branch_from={tmp_path}/short@8"), tmp_path / "branch")
    shutil.rmtree(tmp_path / "short/checkpoints/10")
    train(longer, tmp_path / "short")
    for name in "short", "branch":
        assert logged(tmp_path / name) == logged(tmp_path / "longer")
        assert record(tmp_path / name)["checkpoint"] == record(tmp_path / "longer")["checkpoint"]


def test_a_branch_with_nothing_changed_equals_its_trunk_and_outlives_it(tiny, run, finished, logged, tmp_path):
    def interrupt(step, metrics):
        raise KeyError(step)

    config, branch = tiny(*SHORT, f"train.branch_from={run}@6"), tmp_path / "branch"
    with pytest.raises(KeyError, match="7"):
        train(config, branch, on_step=interrupt)
    shutil.rmtree(run)
    train(config, branch)
    assert logged(branch) == logged(finished) and record(branch)["checkpoint"] == record(finished)["checkpoint"]


@pytest.mark.slow
def test_a_branch_of_a_stream_keeps_its_place(tiny, logged, tmp_path):
    train(tiny(*SHORT, "data.stream=true"), tmp_path / "trunk")
    train(tiny(*SHORT, "data.stream=true", f"train.branch_from={tmp_path}/trunk@9"), tmp_path / "branch")
    assert logged(tmp_path / "branch") == logged(tmp_path / "trunk")


@pytest.mark.parametrize(
    ("step", "change", "message"),
    [
        ("@7", "train.seed=0", "no checkpoint at step 7"),
        ("@6", "train.seed=1", "cannot branch from .*train.seed was 0, now 1"),
        ("@12", "train.seed=0", "must be over 12"),
        ("", "train.seed=0", "RUN@STEP"),
    ],
)
def test_an_impossible_branch_is_refused(tiny, finished, tmp_path, step, change, message):
    with pytest.raises(UserError, match=message):
        train(tiny(*SHORT, change, f"train.branch_from={finished}{step}"), tmp_path / "branch")
    assert not (tmp_path / "branch/run.json").exists()
