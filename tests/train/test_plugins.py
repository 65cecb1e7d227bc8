"""A mixer in the user's own file, through the commands."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from cubit_jax.model import Attention, register_mixer
from cubit_jax.model.mixers import MIXERS, find_mixer
from cubit_jax.util.errors import UserError

EXAMPLE = Path(__file__).parents[2] / "examples" / "convolved.py"


def test_an_entry_point_registers_a_mixer(tmp_path, monkeypatch):
    (tmp_path / "pointed.py").write_text("from cubit_jax.model import *\nregister_mixer('pointed')(Cubit)")
    (info := tmp_path / "pointed-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: pointed\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[cubit_jax.mixers]\npointed = pointed\n")
    with pytest.raises(UserError, match="CUBIT_PLUGINS"):
        find_mixer("pointed")
    monkeypatch.syspath_prepend(tmp_path)
    assert find_mixer("pointed") is MIXERS.pop("pointed") is MIXERS["cubit"]


def test_a_name_is_not_taken_from_another_module():
    with pytest.raises(ValueError, match="already registered"):
        register_mixer("cubit")(type("Mine", (Attention,), {"__module__": __name__}))


@pytest.mark.slow
def test_the_example_through_every_command(settings, tmp_path, monkeypatch, logged):
    def cubit(*words, code=0):
        done = subprocess.run([sys.executable, "-m", "cubit_jax", *map(str, words)], capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stderr if code else done.stdout

    monkeypatch.setenv("CUBIT_PLUGINS", str(EXAMPLE))
    sweep, run, export = tmp_path / "sweep.yaml", tmp_path / "runs/three-seed0", tmp_path / "export"
    sweep.write_text("base: demo\nset: {model.mixer: convolved}\naxes: {taps: {three: {model.options.taps: 3}}}")
    cubit("sweep", sweep, *settings, "train.steps=10", "--out", tmp_path / "runs")
    longer = run / "config.yaml", "train.steps=20", "--run-dir", run
    assert "model.options was" in cubit("train", *longer, "model.options.taps=2", code=2)
    cubit("launch", "local", *longer, "mesh.context=2", "--processes", 2)
    assert [step for step, _ in logged(run)] == list(range(1, 21))
    assert json.loads(cubit("eval", run, "--json"))[0]["loss"] < logged(run)[0][1] - 1
    cubit("export", run, "--out", export)
    assert cubit("generate", export, "--prompt", "ridge", "--max-tokens", 9).startswith("ridge")

    monkeypatch.delenv("CUBIT_PLUGINS")
    assert all("CUBIT_PLUGINS=convolved" in cubit("generate", folder, code=2) for folder in (run, export))
    assert "finished" in cubit("status", run)
    cubit("compare", run, "--out", tmp_path / "report.md")
