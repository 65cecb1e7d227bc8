"""Each arm at its own best rate, and at equal cost."""

import json

import pytest

from cubit_jax.cli import main
from cubit_jax.launchers import sweep
from cubit_jax.launchers.sweep_runner import Options, Runner
from tests.compare.test_compare import ATTENTION, figures, make, report

RATES = 0.001, 0.003, 0.01


def test_the_seed_that_chooses_the_rate_is_not_reported(tmp_path):
    choosing = {"attention": [2.5, 1.0, 2.4], "cubit": [2.5, 2.4, 0.5]}
    for mixer, losses in choosing.items():
        for index, rate in enumerate(RATES):
            for seed, loss in enumerate([losses[index], 2.0 + index / 10, 2.2 + index / 10]):
                words = f"model.mixer={mixer}", f"optimizer.learning_rate={rate}", f"train.seed={seed}"
                make(tmp_path / f"{mixer}-{rate}-seed{seed}", *words, loss=loss)
    rows = figures(tmp_path, "--best-over", "optimizer.learning_rate")
    assert {name: (float(row["mean"]), row["seeds"]) for name, row in rows.items()} == {
        "attention-0.003": (pytest.approx(2.2), "2"),
        "cubit-0.01": (pytest.approx(2.3), "2"),
    }
    assert float(rows["cubit-0.01"]["gap"]) == pytest.approx(0.1)
    lines = report(tmp_path, ".md", "--best-over", "optimizer.learning_rate").split("\n")
    (edge,) = (line for line in lines if line.startswith("> Note") and "edge" in line)
    assert "cubit-0.01-seed0" in edge and "attention" not in edge
    assert "| attention-0.003-seed0 | 2.5000 | 1.0000 (**best**) | 2.4000 |" in lines
    assert main(["compare", str(tmp_path), "--best-over", "optimizer.rate"]) == 2


def test_a_costlier_run_is_read_where_the_cheapest_ended(tmp_path):
    for name, words, cost in ("attention", [ATTENTION], 1), ("cubit", [], 2):
        folder = make(tmp_path / name, *words)
        lines = [{"step": s, "loss": 5 - s / 20, "validation_loss": 5 - s / 20, "tokens": s} for s in (10, 30, 40)]
        lines = [x | {"flops": 1e9 * cost * x["step"], "seconds": cost**2 * x["step"]} for x in lines]
        (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    rows = [x.split(",") for x in report(tmp_path, ".csv").splitlines() if x.startswith("cubit,equal")]
    assert {row[2]: float(row[4]) for row in rows} == {"4e+10 FLOPs": 4.0, "40 seconds": 4.5}


def test_a_sweep_gives_later_seeds_only_the_best_rate(tmp_path):
    axes = "{model.mixer: [attention, cubit], optimizer.learning_rate: [1e-3, 3e-3, 1e-2]}"
    text = f"base: demo\nset: {{train.steps: 40}}\naxes: {axes}\nseeds: [1, 0]\nbest_over: optimizer.learning_rate"
    (path := tmp_path / "sweep.yaml").write_text(text)
    runs = {run.folder.name: run for run in sweep.expand(str(path), [], str(tmp_path))}
    for rate, loss in zip(RATES, [2.5, 2.0, 2.4], strict=True):
        make(tmp_path / f"cubit-learning_rate_{rate}-seed0", f"optimizer.learning_rate={rate}", loss=loss)
    assert next(iter(runs)) == "attention-learning_rate_0.001-seed0"
    assert [runs[f"cubit-learning_rate_{rate}-seed1"].state() for rate in RATES] == ["skipped", "new", "skipped"]
    assert Runner(Options()).advance_all([runs["attention-learning_rate_0.01-seed1"]]) == ["waiting"]
    states = [run.state() for run in sweep.expand(str(path), [], str(tmp_path), ["cubit", "seed1"])]
    assert states == ["skipped", "new", "skipped"]
