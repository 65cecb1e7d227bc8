"""Training and resuming, in this process, on its eight devices."""

import json
import shutil
import signal
from contextlib import closing

import jax
import numpy as np
import psutil
import pytest
from etils import epath

from cubit_jax.model import Role
from cubit_jax.parallel.mesh import make_mesh
from cubit_jax.parallel.sharding import place_weight, place_weights
from cubit_jax.run import checkpoint, files, lease, metrics, weights
from cubit_jax.train.job import train
from cubit_jax.train.report import Report
from cubit_jax.train.step import Trainer
from cubit_jax.util.errors import DamageError, UserError
from tests import vocabularies
from tests.train.conftest import SHORT


def arrays(folder, **options):
    return jax.device_get(weights.load(folder, **options).model.params())


def test_a_run_learns_and_logs(finished, logged):
    steps, losses = zip(*logged(finished), strict=True)
    assert steps == tuple(range(1, 13)) and losses[-1] < losses[0] - 0.5
    line = json.loads((finished / "metrics.jsonl").read_text().splitlines()[0])
    health = {"u_max", "scale_max", "ridge_max", "lrr_min", "lrr_max"}
    assert {"tokens_per_second", "grad_norm", "learning_rate", "mfu", *health} <= set(line)
    assert logged(finished, "learning_rate")[-1][1] == pytest.approx(3e-4)
    assert [step for step, _ in logged(finished, "validation_loss")] == [12]
    assert checkpoint.saved_steps(finished) == [3, 6, 9, 12]
    assert b"validation_loss" in next(finished.glob("tensorboard/*")).read_bytes()


def test_saves_leave_no_files_open(tmp_path):
    def open_after(steps):
        with closing(checkpoint.Saver(epath.Path(tmp_path), keep=1)) as saver:
            for step in steps:
                saver.save(step, {"params": {"w": jax.numpy.ones(4)}}, {})
        return psutil.Process().num_fds()

    before = open_after([1])
    assert open_after(range(2, 12)) < before + 10


@pytest.mark.parametrize("damage", ["flipped", "missing"])
def test_a_damaged_checkpoint_is_set_aside(tiny, run, finished, logged, capsys, damage):
    victim = max(run.glob("checkpoints/12/params/**/d/*"), key=lambda path: path.stat().st_size)
    if damage == "flipped":
        content = np.fromfile(victim, np.uint8)
        content[len(content) // 2 :][:16] ^= 255
        content.tofile(victim)
    else:
        (run / "checkpoints/12/_CHECKPOINT_METADATA").unlink()
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 13, "lo')
    train(tiny(*SHORT), run)
    assert "Checkpoint 12 is damaged" in capsys.readouterr().err
    assert len(list(run.glob("damaged/12-*/params"))) == 1 and logged(run) == logged(finished)


def test_a_checksum_is_the_sum_of_an_arrays_words_on_any_mesh(tiny):
    x = np.random.default_rng(0).normal(size=(257, 4096)).astype(np.float32)
    sharded = jax.device_put(x, place_weight(x, Role.TABLE, make_mesh(tiny())).sharding)
    assert checkpoint._checksums([x, sharded]) == [x.view(np.uint32).sum(dtype=np.uint32)] * 2


def test_nothing_is_touched_when_no_checkpoint_restores(tiny, run, finished, logged):
    for path in run.glob("checkpoints/*/params"):
        shutil.rmtree(path)
    with pytest.raises(DamageError, match="no whole checkpoint"):
        train(tiny(*SHORT), run)
    assert checkpoint.saved_steps(run) == [3, 6, 9, 12] and logged(run) == logged(finished)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.mixer=attention", "model.mixer was cubit, now attention"),
        ("train.seed=1", "train.seed was 0, now 1"),
        ("data.batch_size=16", "data.batch_size was 8"),
        (f"data.path={__file__}", "the corpus differs"),
        ("model.vocab_size=100", "the tokenizer has 257 tokens"),
    ],
)
def test_another_experiment_is_refused(tiny, finished, change, message):
    with pytest.raises(UserError, match=message):
        train(tiny(*SHORT, change), finished)


def test_another_tokenizer_is_refused(tiny, finished, tmp_path):
    vocabularies.save(vocabularies.byte_level(), tmp_path)
    with pytest.raises(UserError, match="the tokenizer differs"):
        train(tiny(*SHORT, f"data.tokenizer={tmp_path}/tokenizer.json"), finished)


@pytest.mark.slow
def test_extending_on_another_mesh_with_saves_by_time(tiny, run, logged, capsys):
    settings = "train.steps=15", "mesh.tensor=2", "checkpoint.minutes=1e-9", "checkpoint.milestones=null"
    assert train(tiny(*SHORT, *settings, "train.profile=[13,14]"), run) == (15, 0)
    assert "schedule of a 15-step run" in capsys.readouterr().err
    assert [step for step, _ in logged(run)] == list(range(1, 16))
    assert checkpoint.saved_steps(run) == [3, 6, 9, 12, 14, 15] and any(run.glob("profile/**/*.xplane.pb"))


def test_restoring_onto_another_mesh(tiny, finished):
    mesh = make_mesh(tiny("mesh.data=2", "mesh.tensor=2"))
    params = (model := weights.load(finished, mesh=mesh).model).params()
    assert jax.tree.all(jax.tree.map(lambda x, want: x.sharding == want.sharding, params, place_weights(model, mesh)))
    assert params["blocks"]["mlp"]["up"]["kernel"].addressable_shards[0].data.shape == (1, 16, 64)
    np.testing.assert_equal(jax.device_get(params), arrays(finished))


def test_a_new_run_from_anothers_weights(tiny, finished, tmp_path, logged, monkeypatch):
    with pytest.raises(UserError, match=r"model\.layers=1"):
        train(tiny(*SHORT, f"train.init_from={finished}", "model.layers=2"), tmp_path)
    step = Report.step
    monkeypatch.setattr(Report, "step", lambda *args: (step(*args), signal.raise_signal(signal.SIGTERM)))
    assert train(tiny(*SHORT, f"train.init_from={finished}"), tmp_path) == (2, signal.SIGTERM)
    assert logged(tmp_path)[0][1] < logged(finished)[0][1] - 0.5


def test_steps_that_are_not_finite_change_nothing_and_end_the_run(tiny, run, finished, logged, monkeypatch):
    loss = Trainer.loss
    monkeypatch.setattr(Trainer, "loss", lambda *args: (loss(*args)[0] * np.nan, np.float32(0)))
    with pytest.raises(UserError, match="not finite for the last 10 steps"):
        train(tiny(*SHORT, "train.steps=100"), run)
    assert logged(run)[-1] == (22, None)
    np.testing.assert_equal(arrays(run, step=21), arrays(finished))


@pytest.mark.slow
def test_the_protocol_for_object_storage(tiny, finished, tmp_path, logged, monkeypatch):
    """A local folder stands in for a bucket: commit files mark whole checkpoints, and the log is uploaded."""
    for module in (checkpoint, files, lease, metrics):
        monkeypatch.setattr(module, "is_remote", lambda path: str(path).startswith(str(tmp_path)))
    (tmp_path / "tensorboard").mkdir()
    train(tiny(*SHORT), tmp_path)
    (tmp_path / "checkpoints/12/commit_success.txt").unlink()
    assert checkpoint.saved_steps(tmp_path) == [3, 6, 9]
    train(tiny(*SHORT), tmp_path)
    assert logged(tmp_path) == logged(finished) and checkpoint.saved_steps(tmp_path) == [3, 6, 9, 12]


def test_another_object_store_is_refused(tiny):
    with pytest.raises(UserError, match="the one object store"):
        train(tiny(), "s3://bucket/run")
