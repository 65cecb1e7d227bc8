"""Probes through the commands, with their controls, and the retrieval of a planted code."""

import json

import numpy as np
import pytest

from cubit_jax.evaluate import needle
from tests.train.conftest import command  # noqa: F401

RECALL = "demo", "data.path=probe://recall@4", "model.mixer=attention", "data.seq_len=18", "data.batch_size=64"
SMALL = (
    *("model.width=64", "model.mlp_width=64", "model.tie_embeddings=true", "model.qk_norm=true"),
    *("model.implementation=dense", "optimizer.learning_rate=1e-3", "train.steps=1000", "train.validate_every=500"),
)


def trained_accuracy(command, cubit, folder, *overrides):  # noqa: F811
    command(["train", *RECALL, *SMALL, *overrides, "--run-dir", folder], folder).finish()
    (result,) = cubit("eval", folder, "--json")
    return result


@pytest.mark.slow
def test_two_layers_of_attention_solve_easy_recall(command, cubit, tmp_path):  # noqa: F811
    result = trained_accuracy(command, cubit, tmp_path / "run")
    assert result["accuracy"] >= 0.99 and result["answers"] == 4 * 256
    cubit("compare", tmp_path / "run", "--out", tmp_path / "report.md")
    assert f"{result['accuracy']:.4f}" in (tmp_path / "report.md").read_text()


@pytest.mark.slow
def test_a_window_that_cannot_reach_the_key_stays_at_chance(command, cubit, tmp_path):  # noqa: F811
    """A question can follow its own value at once, so any wider window reaches some answers."""
    result = trained_accuracy(command, cubit, tmp_path / "run", "model.window=1", "train.steps=300")
    assert result["accuracy"] < result["chance"] + 0.01


@pytest.mark.slow
def test_the_loss_is_the_mean_over_the_answers_however_the_batch_is_cut(cubit, tmp_path):
    losses = []
    for parts in 1, 2:
        words = "data.path=probe://recall@2,4", "train.steps=2", f"train.accumulation={parts}"
        cubit("train", *RECALL, *SMALL, *words, "--run-dir", tmp_path / str(parts))
        lines = map(json.loads, (tmp_path / f"{parts}/metrics.jsonl").read_text().splitlines())
        losses.append([line.get("loss") or line["validation_loss"] for line in lines])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and losses[0] == pytest.approx([np.log(257)] * 3, abs=0.3)


def test_the_gain_is_what_the_planted_code_adds_to_its_likelihood(trained, log_probabilities):
    text = np.arange(40, 120)
    gains = []
    for trial in range(needle.TRIALS):
        windows, size = needle._windows(trained.tokenizer, text, 80, trial)
        planted, other = (trained.tokenizer.decode(x) for x in windows[4:6])
        assert (planted.count(planted[-size:]), other.count(planted[-size:])) == (2, 1)
        sums = [log_probabilities(x[:-1])[np.arange(80), x[1:]][-size:].sum() for x in windows[4:6]]
        gains.append(sums[0] - sums[1])
    middle = needle.retrievals(trained, np.r_[256, text], [80])[2]
    assert (middle.depth, middle.gain) == (0.5, pytest.approx(np.mean(gains), abs=1e-3))
