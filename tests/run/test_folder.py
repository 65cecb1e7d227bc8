"""Run folders in people's hands: tidied, edited, damaged or someone else's."""

import errno
import json
import os
import shutil
import signal
import threading
import time

import pytest
import yaml
from etils import epath

from cubit_jax.cli import main
from cubit_jax.compare.records import read_record
from cubit_jax.config.schema import load_config
from cubit_jax.run import checkpoint, weights
from cubit_jax.run.files import saved_steps
from cubit_jax.run.folder import Run
from cubit_jax.run.status import status
from cubit_jax.train.feed import Feed
from cubit_jax.train.job import train
from cubit_jax.train.watchdog import Watchdog
from cubit_jax.util.errors import DamageError, PassingError, UserError
from tests import vocabularies
from tests.train.conftest import SHORT


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def evaluate(run):
    return main(["eval", str(run), "--max-tokens", "40"])


def scored(run):
    return [measure for measure in read_record(epath.Path(run)).figures if measure.kind == "loss"]


@pytest.mark.parametrize(
    "names", [["run.json", "config.yaml", "metrics.jsonl"], ["run.json"], ["lease.json"], ["tokenizer_config.json"]]
)
def test_another_tools_folder_is_left_alone(tiny, tmp_path, names):
    for name in names:
        (tmp_path / name).write_text('{"version": 1, "step": 3}')
    before = contents(tmp_path)
    with pytest.raises(UserError, match="not a run folder"):
        train(tiny(), tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("change", ["model.mixer=attention", "model.mixer=cubit"])
def test_a_run_whose_checkpoints_were_deleted_is_not_trained_over(tiny, run, change):
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    with pytest.raises(UserError, match="checkpoints are gone"):
        train(tiny(*SHORT, change), run)
    assert contents(run) == before and status(epath.Path(run)).state == "finished"


@pytest.mark.parametrize(("old", "new"), [("seed: 0", "seed: 1"), ("mixer: cubit", "mixer: attention")])
def test_editing_config_yaml_does_not_change_the_run(run, finished, old, new):
    path = run / "config.yaml"
    path.write_text(path.read_text().replace(old, new).replace("steps: 12", "steps: 13"))
    with pytest.raises(UserError, match=f"now {new.split()[1]}"):
        train(load_config(str(path)), run)
    assert Run.open(run).config == Run.open(finished).config


@pytest.mark.slow
def test_config_yaml_records_what_ran_and_keeps_a_stores_tokenizer(tiny, settings, tmp_path):
    name, corpus = vocabularies.save(vocabularies.byte_level(), tmp_path / "other"), tiny().data.path
    assert main(["prepare", corpus, "--out", str(tmp_path / "store"), "--tokenizer", name]) == 0
    train(tiny("train.steps=1", "model.implementation=auto", f"data.path={tmp_path}/store"), tmp_path / "first")
    first = (tmp_path / "first").rename(tmp_path / "moved")
    written = yaml.safe_load((first / "config.yaml").read_text())
    assert (written["train"]["dtype"], written["model"]["implementation"]) == ("float32", "xla")
    train(load_config(str(first / "config.yaml"), [f"data.path={corpus}"]), tmp_path / "second")
    assert Run.open(tmp_path / "second").facts["tokenizer"] == Run.open(first).facts["tokenizer"]
    assert main(["compare", str(first), "--out", str(tmp_path / "report.md")]) == 0
    assert "Tokenizer bytes" not in (tmp_path / "report.md").read_text()


@pytest.mark.slow
def test_results_stay_with_the_weights_that_they_scored(tiny, run, finished, logged):
    assert evaluate(run) == 0 and scored(run)
    shutil.rmtree(run / "checkpoints/12")
    train(tiny(*SHORT, "optimizer.learning_rate=1e-4"), run)
    (aside,) = run.glob("superseded/*")
    assert not scored(run) and logged(aside) == logged(finished)
    shutil.copy(next(aside.glob("perplexity-12-*")), run / "results")
    assert not scored(run) and "other weights" in read_record(epath.Path(run)).notes[0]
    assert evaluate(run) == 0 and scored(run)


@pytest.mark.slow
def test_a_loss_that_ends_above_its_start_is_a_divergence(tiny, tmp_path):
    for _ in "first", "again":
        with pytest.raises(UserError, match=r"diverged: its loss ended at .* above the 5\."):
            train(tiny("train.steps=4", "model.mixer=attention", "optimizer.learning_rate=3"), tmp_path)
    record = read_record(epath.Path(tmp_path))
    assert record.state == status(epath.Path(tmp_path)).state == "diverged" and not record.figures


def test_lowering_the_steps_below_those_taken_is_refused(tiny, run):
    with pytest.raises(UserError, match="already reached step 12"):
        train(tiny(*SHORT, "train.steps=8"), run)


def test_files_that_can_be_made_again_are(tiny, run, finished, logged, capsys):
    (run / "validation.npz").write_bytes((run / "validation.npz").read_bytes()[:200])
    (run / "config.yaml").unlink()
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"note": "mine"}\n[1]\n')
    assert evaluate(run) == 3 and "validation.npz is missing or damaged" in capsys.readouterr().err
    (run / "tokenizer.json").write_text("{}")
    assert evaluate(run) == 3 and "tokenizer.json" in capsys.readouterr().err
    train(tiny(*SHORT, "train.steps=13"), run)
    assert evaluate(run) == 0 and read_record(epath.Path(run)).finished
    assert '{"note": "mine"}' in (run / "metrics.jsonl").read_text()


def test_a_damaged_record_is_named(tiny, run):
    (run / "run.json").write_text('{"version": 2, "cor')
    with pytest.raises(DamageError, match=r"run\.json"):
        train(tiny(*SHORT), run)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        PermissionError(errno.EACCES, "Permission denied"),
        ValueError("UNAVAILABLE: CURL error Couldn't connect to server"),
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.2GiB"),
        Exception("something never seen before"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_read_that_fails_never_sends_a_run_back(tiny, run, monkeypatch, error):
    load = checkpoint.ocp.load_checkpointables

    def failing(path, *args):
        if path.name == "12":
            raise error
        return load(path, *args)

    monkeypatch.setattr(checkpoint.ocp, "load_checkpointables", failing)
    with pytest.raises(PassingError, match="could not be read"):
        train(tiny(*SHORT, "train.steps=13"), run)
    assert saved_steps(run) == [3, 6, 9, 12] and not (run / "damaged").exists()


def test_a_file_that_is_missing_only_for_a_moment_is_not_damage(run, monkeypatch):
    load, errors = checkpoint.ocp.load_checkpointables, [FileNotFoundError("_METADATA")]

    def failing_once(*args):
        if errors:
            raise errors.pop()
        return load(*args)

    monkeypatch.setattr(checkpoint.ocp, "load_checkpointables", failing_once)
    assert weights.load(run).step == 12 and not errors


def test_a_reader_follows_a_run_that_deletes_its_checkpoints(run, tmp_path, monkeypatch):
    load = checkpoint.ocp.load_checkpointables
    (run / "checkpoints/12").rename(tmp_path / "12")

    def overtaken(path, *args):
        if path.name == "9":
            (tmp_path / "12").rename(run / "checkpoints/12")
            shutil.rmtree(path)
        return load(path, *args)

    monkeypatch.setattr(checkpoint.ocp, "load_checkpointables", overtaken)
    assert weights.load(run).step == 12


def feed_that_fails(monkeypatch, after, fault):
    take, taken = Feed.__next__, []

    def failing(feed):
        taken.append(feed)
        return fault() if len(taken) > after else take(feed)

    monkeypatch.setattr(Feed, "__next__", failing)


def test_when_the_data_fails_the_run_saves_first(tiny, finished, tmp_path, logged, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(FileNotFoundError):
        feed_that_fails(patch, 7, (tmp_path / "corpus").read_text)
        train(tiny(*SHORT), tmp_path)
    stopped = status(epath.Path(tmp_path))
    assert (stopped.state, stopped.checkpoint_step) == ("stopped", 7) and "corpus" in stopped.why_stopped
    train(tiny(*SHORT), tmp_path)
    assert logged(tmp_path) == logged(finished)


def test_a_signal_cuts_short_a_wait_for_data(tiny, tmp_path, monkeypatch):
    def wait():
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
        time.sleep(600)

    feed_that_fails(monkeypatch, 6, wait)
    assert train(tiny(*SHORT), tmp_path) == (5, signal.SIGTERM)
    assert saved_steps(tmp_path)[-1] == 5 and json.loads((tmp_path / "stopped.json").read_text())["why"] == "SIGTERM"


def test_long_work_shows_that_it_is_alive(monkeypatch, capsys):
    monkeypatch.setattr(Watchdog, "FIRST_WORD", 0.01)
    stalled = threading.Event()
    with Watchdog(0.4, lambda _: stalled.set()) as watchdog:
        watchdog.beat("compiling")
        assert stalled.wait(60)
    assert "Still compiling" in capsys.readouterr().err
