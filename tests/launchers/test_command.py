"""`cubit launch` itself, and the real trainer under it."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from cubit_jax.cli import main
from cubit_jax.config.schema import load_config
from cubit_jax.launchers.job import portable_config

LAUNCHERS = [["local"], ["slurm"], ["tpu", "--tpu=pod"], ["kubernetes", "--image=image"]]
TINY = shlex.split("demo model.layers=1 model.width=32 model.heads=2 data.seq_len=32 data.batch_size=8")


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_dry_run_prints_and_does_nothing_and_a_mistake_is_caught_first(rig, launcher, capsys):
    command = ["launch", *launcher, "demo", "--run-dir", "gs://bucket/run"]
    assert main([*command, "train.steps=7", "--dry-run"]) == 0
    assert "train.steps=7" in capsys.readouterr().out
    assert main([*command, "train.stpes=7"]) == 2
    assert "did you mean train.steps" in capsys.readouterr().err
    assert main([*command, "--run-dir", "s3://bucket/run", "--dry-run"]) == 2
    assert "under gs://" in capsys.readouterr().err
    assert os.listdir() == ["bin"]


def test_a_yaml_file_travels_as_overrides(rig):
    path = rig.folder / "mine.yaml"
    content = {
        "base": "demo",
        "data": {"path": " ".join(rig.AWKWARD)},
        "optimizer": {"learning_rate": 6e-5, "clip": 1e20},
        "train": {"profile": [2, 3], "init_from": "1e3", "steps": 5},
        "checkpoint": {"minutes": None},
    }
    path.write_text(json.dumps(content, ensure_ascii=False))
    expected = load_config("125m+mine.yaml", ["train.steps=9"])
    config, *overrides = portable_config("125m+mine.yaml", ["train.steps=9"])
    path.unlink()
    assert load_config(config, overrides) == expected
    assert portable_config("demo", ["train.steps=9"]) == ["demo", "train.steps=9"]


@pytest.mark.slow
def test_a_real_job_survives_a_killed_worker_saves_on_sigterm_and_resumes(rig):
    def logged():
        path = rig.folder / "run/metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [row["step"] for row in map(json.loads, lines) if "loss" in row]

    def workers():
        found = subprocess.run(["pgrep", "-P", str(launcher.pid), "-f", "cubit_jax train"], capture_output=True)
        return {int(pid) for pid in found.stdout.split()}

    command = [sys.executable, "-m", "cubit_jax", "launch", "local", *TINY, "--run-dir=run", "--processes=2"]
    command += ["train.log_every=1", "checkpoint.every=20"]
    launcher = rig.start([*command, "train.steps=100000"], [])
    rig.until(lambda: len(logged()) > 50, 300)
    first = workers()
    os.kill(max(first), signal.SIGKILL)
    rig.until(lambda: len(workers() - first) == 2)
    before = len(logged())
    rig.until(lambda: len(logged()) > before + 5, 300)
    launcher.terminate()
    assert launcher.wait() == 143
    saved = logged()[-1]
    assert (rig.folder / f"run/checkpoints/{saved}").is_dir()
    assert rig.start([*command, f"train.steps={saved + 5}", "--processes=1"], []).wait() == 0
    assert logged() == list(range(1, saved + 6))


def test_plug_ins_reach_a_pod(monkeypatch, capsys):
    monkeypatch.setenv("CUBIT_PLUGINS", "mine")
    options = "--image i --volume claim:/data --run-dir /data/run --dry-run"
    assert main(["launch", "kubernetes", "demo", "model.mixer=mine", *options.split()]) == 0
    assert "CUBIT_PLUGINS=mine" in capsys.readouterr().out
