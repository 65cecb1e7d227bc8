"""Weights & Biases, offline or replaced by a stand-in, so that nothing leaves the machine."""

import json

import pytest

from cubit_jax.run import tracker
from cubit_jax.run.files import resolve
from cubit_jax.train import train


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "CONFIG", "CACHE", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))


@pytest.mark.parametrize(
    ("client", "message"),
    [
        ("raise ImportError", "needs the `wandb` extra"),
        ("def Settings(**_): raise OSError('no key')", "no key"),
        ("import time; time.sleep(600)", "did not finish"),
    ],
)
def test_a_client_that_fails_or_hangs_stops_nothing(monkeypatch, tmp_path, capfd, client, message):
    (tmp_path / "wandb.py").write_text(client)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(tracker, "PATIENCE", 1 if "sleep" in client else 60)
    (tmp_path / "run").mkdir()
    watching = tracker.Tracker(resolve(tmp_path / "run"), "project", {})
    for step in range(3000):  # More than a pipe holds.
        watching.log(step, {"loss": 1.0, "grad_norm": 1.0})
    watching.close()
    assert message in capfd.readouterr().err


@pytest.mark.slow
def test_one_run_has_the_config_and_the_steps_of_every_job(tiny, job, logged, tmp_path):
    pytest.importorskip("wandb")
    folder = tmp_path / "run"
    job(folder, "train.steps=3", "train.wandb=team/trial", processes=2).finish()
    train(tiny("train.steps=5", "train.wandb=team/trial"), folder)
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{(folder / 'wandb/id').read_text()}.wandb"] * 2
    first, second = (file.read_bytes() for file in files)
    assert b"model.mixer" in first and b"trial" in first and b"validation_loss" in first
    for step, loss in logged(folder):
        assert [json.dumps(loss).encode() in sent for sent in (first, second)] == [step <= 3, step > 3]
