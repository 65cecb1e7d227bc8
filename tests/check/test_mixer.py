import json

import pytest

from cubit_jax.check import mixer
from cubit_jax.cli import main
from cubit_jax.config.schema import load_config
from tests.model import plugged


@pytest.mark.parametrize(
    ("name", "test", "status"),
    [
        ("peeking", "future", "wrong"),
        ("padded", "future", "pass"),
        ("padded", "documents", "wrong"),
        pytest.param("padded", "decoding", "wrong", marks=pytest.mark.slow),
        pytest.param("rooted", "gradients", "wrong", marks=pytest.mark.slow),
    ],
)
def test_a_planted_fault_is_caught(name, test, status):
    small = [*mixer._SMALL.split(), "model.implementation=dense", "model.options.gain=0.01"]
    assert mixer.TESTS[test](load_config("default", [*small, f"model.mixer={name}"])).status == status


@pytest.mark.slow
def test_a_mixer_that_uses_all_of_its_context_passes(monkeypatch, capsys):
    monkeypatch.setenv("CUBIT_PLUGINS", plugged.__file__)
    code, rows = main(["check", "--mixer", "everything", "--json"]), json.loads(capsys.readouterr().out)["rows"]
    assert [row["status"] for row in rows] == ["pass"] * 6 and code == 0, rows
