"""What can be told of an export for transformers without PyTorch."""

import jax
import numpy as np
import pytest

import cubit_jax
from cubit_jax.data.tokenizer import load_tokenizer
from tests.convert.test_transformers import OURS, write_run


@pytest.mark.parametrize("name", ["hybrid", pytest.param("llama", marks=pytest.mark.slow)])
def test_an_export_is_imported_as_it_was_without_running_its_code(cubit, tmp_path, name):
    (run := tmp_path / "run").mkdir()
    write_run(run, OURS[name] | {"implementation": "auto", "mlp_width": 40}, load_tokenizer("bytes"))
    cubit("export", run, "--format", "transformers", "--out", tmp_path / "out")
    (tmp_path / "out/modeling_cubit.py").write_text("raise SystemExit")
    cubit("import", tmp_path / "out", "--run-dir", tmp_path / "back")
    before, after = cubit_jax.load(run), cubit_jax.load(tmp_path / "back")
    assert (before.config.model, before.tokenizer.fingerprint) == (after.config.model, after.tokenizer.fingerprint)
    jax.tree.map(np.testing.assert_array_equal, before.model.params(), after.model.params())
    assert "not an empty folder" in cubit(
        "export", run, "--format", "transformers", "--out", tmp_path / "out", fails=True
    )


def test_the_card_has_results_and_no_path(cubit, random_run, tmp_path):
    (text := tmp_path / "secret.txt").write_text("kernel ridge regression")
    (result,) = cubit("eval", random_run, "--data", text, "--json")
    cubit("export", random_run, "--format", "transformers", "--out", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert f"{result['perplexity']:.4f}" in card and "on 2,048 tokens" in card
    for path in (tmp_path / "out").iterdir():
        assert not any(word.encode() in path.read_bytes() for word in ("secret", "/private", str(tmp_path.parent)))


def test_a_plug_in_is_refused_by_name(cubit, tmp_path):
    (run := tmp_path / "run").mkdir()
    write_run(run, {"mixer": ("cubit", "padded")}, load_tokenizer("bytes"))
    message = cubit("export", run, "--format", "transformers", "--out", tmp_path / "out", fails=True)
    assert "'padded' is a plug-in" in message and not (tmp_path / "out").exists()
