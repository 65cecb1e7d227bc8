import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import cubit_jax
from cubit_jax.run import weights


@pytest.fixture(scope="module")
def original(random_run, tmp_path_factory):
    weights.export(random_run, folder := tmp_path_factory.mktemp("export"))
    return folder


@pytest.fixture
def export(original, tmp_path):
    return shutil.copytree(original, tmp_path / "export")


def test_an_export_is_the_same_model_and_names_no_path(export, trained):
    loaded = cubit_jax.load(export)
    jax.tree.map(np.testing.assert_array_equal, loaded.model.params(), trained.model.params())
    assert (loaded.step, loaded.config.data.seq_len) == (2, 32)
    assert loaded.tokenizer.fingerprint == trained.tokenizer.fingerprint
    assert load_file(export / "model.safetensors")["blocks.mixer.r.kernel"].shape == (1, 16, 16)
    assert "private" not in (export / "config.json").read_text()


def test_commands_take_an_export_and_leave_it_alone(cubit, export, random_run, tmp_path):
    (data := tmp_path / "a.txt").write_text("Some text to score, in more than one window.")
    ours, theirs = (cubit("eval", path, "--data", data, "--json")[0]["loss"] for path in (export, random_run))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert "give --data" in cubit("eval", export, fails=True)
    assert "it has [2]" in cubit("generate", export, "--step", 1, fails=True)
    cubit("export", export, "--out", tmp_path / "again")
    assert {x.name: x.read_bytes() for x in export.iterdir()} == {
        x.name: x.read_bytes() for x in (tmp_path / "again").iterdir()
    }


def test_only_an_earlier_export_is_overwritten(cubit, export, random_run, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    for out in (tmp_path, tmp_path / "config.json", random_run, export):
        assert "another --out" in cubit("export", export, "--out", out, fails=True)
    assert (tmp_path / "config.json").read_text() == '{"model_type": "llama"}'
    assert "cubit import" in cubit("generate", tmp_path, fails=True)
    cubit("export", random_run, "--out", export, "--step", 1)
    assert cubit_jax.load(export).step == 1


@pytest.mark.parametrize(
    ("change", "message", "code"),
    [
        ({"version": 2}, "newer", 2),
        ({"sha256": "0"}, "sha256", 3),
        ({"tokenizer": "0"}, "tokenizer", 3),
        ({"model": {"layers": 2, "width": 16, "heads": 2, "vocab_size": 260}}, "does not fit", 3),
        ({"model": {}}, "vocab_size", 2),
    ],
)
def test_a_damaged_or_newer_export_is_refused(cubit, export, change, message, code):
    (export / "config.json").write_text(json.dumps(json.loads((export / "config.json").read_text()) | change))
    assert message in cubit("generate", export, fails=code)


def test_the_package_imports_without_jax():
    code = "import sys, cubit_jax; assert cubit_jax.load and 'jax' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
