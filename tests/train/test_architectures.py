"""Each architecture through a whole life, by the command line."""

import json

import pytest

from cubit_jax.cli import main
from cubit_jax.compare.records import read_record
from cubit_jax.run.files import resolve

pytestmark = pytest.mark.slow
EVERYTHING = [
    *("model.layers=5", "model.mixer=[cubit,local_linear]", "model.window=[8,null]", "model.qk_norm=true"),
    *("model.rope_scaling={type: yarn, factor: 2, original_max_position_embeddings: 16}", "model.implementation=auto"),
]


def cubit(capsys, *words):
    assert main(list(map(str, words))) == 0
    return capsys.readouterr().out


def test_a_hybrid_shards_resumes_exports_and_generates(settings, logged, tmp_path, capsys):
    words = "demo", *settings, *EVERYTHING, "optimizer.name=muon", "optimizer.schedule=wsd", "optimizer.decay=0"
    cubit(capsys, "train", *words, "train.steps=6", "--run-dir", whole := tmp_path / "whole")
    sharded = "mesh.tensor=2", "mesh.context=2", "train.steps=6", f"train.branch_from={whole}@5"
    cubit(capsys, "train", *words, *sharded, "--run-dir", tmp_path / "sharded")
    assert logged(tmp_path / "sharded")[-1] == pytest.approx(logged(whole)[-1], abs=1e-5)
    size = json.loads((whole / "run.json").read_text())["parameters"]
    assert json.loads(cubit(capsys, "plan", *words, "--json"))["parameters"] == size
    cubit(capsys, "export", whole, "--out", tmp_path / "export")
    texts = {cubit(capsys, "generate", x, "--prompt", "the", "--max-tokens", 40) for x in (whole, tmp_path / "export")}
    assert len(texts) == 1


def test_an_applied_window_or_scaling_is_kept_apart(run, capsys):
    options = [], ["--window", "4"], ["--rope-scaling", "yarn:4"]
    losses = [json.loads(cubit(capsys, "eval", run, "--json", *x))[0]["loss"] for x in options]
    figures = {key.basis: x for key, x in read_record(resolve(run)).figures.items() if key.kind == "loss"}
    assert len(set(losses)) == 3 and sorted(figures.values()) == sorted(losses)
    assert [x for basis, x in figures.items() if "with window=4" in basis] == [losses[1]]
    assert main(["eval", str(run), "--rope-scaling", "yarn"]) == 2


def test_cubit_starts_from_an_attention_run(settings, logged, tmp_path, capsys):
    words = "train", "demo", *settings, "model.layers=2"
    cubit(capsys, *words, "model.mixer=attention", "--run-dir", tmp_path / "trunk")
    for mixer in "attention", "[attention,cubit]":
        again = f"model.mixer={mixer}", "train.steps=2", f"train.init_from={tmp_path}/trunk"
        cubit(capsys, *words, *again, "--run-dir", tmp_path / mixer)
    first, second = (logged(tmp_path / mixer)[0][1] for mixer in ("attention", "[attention,cubit]"))
    assert 0 < abs(first - second) < 0.02
