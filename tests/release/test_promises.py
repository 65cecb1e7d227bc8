"""The two promises: what the first release wrote still opens, and programs that follow its docs still run.

They share a file so that one pytest worker runs both, and the release writes its files once.
"""

import csv
import inspect
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from cubit_jax.cli import main
from tests.release.write import MEASURE, STOPPED, TRAIN

pytestmark = pytest.mark.slow
ROUNDING = 1e-5


@pytest.fixture
def cubit(upgraded, capsys):
    def run(command):
        capsys.readouterr()
        code, output = main(command.split()), capsys.readouterr()
        assert code == 0, output.err
        return output

    return run


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    return pytest.importorskip("datasets")


def losses(run):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[key]) for line in lines for key in ("loss", "validation_loss") if key in line]


def figures(report):
    """A report's numbers, without the timed ones."""
    with open(report) as file:
        rows = [row for row in csv.DictReader(file) if "second" not in row["measure"]]
    columns = "seeds", "mean", "gap"
    return {
        (row["group"], row["measure"], row["at"], key): float(row[key]) for row in rows for key in columns if row[key]
    }


def assert_same_report(cubit, tasks=True):
    cubit("compare runs --out today.csv")
    before, today = figures("report.csv"), figures("today.csv")
    assert any(key[-1] == "gap" for key in before)
    for key, value in before.items():
        if not tasks and "quiz" in key[2]:
            continue
        # A gap is a difference, so its rounding error is that of the means.
        assert today[key] == pytest.approx(value, abs=ROUNDING * abs(before[*key[:-1], "mean"])), key


def assert_same(before, today):
    """Of two JSON values. Today's objects may have more keys."""
    if isinstance(before, dict):
        for key, value in before.items():
            assert_same(value, today[key])
    elif isinstance(before, list):
        for old, new in zip(before, today, strict=True):
            assert_same(old, new)
    elif isinstance(before, float):
        assert today == pytest.approx(before, rel=ROUNDING, abs=1e-6)
    else:
        assert today == before


def assert_same_output(cubit, name):
    before = json.loads(Path(f"{name}.json").read_text())
    assert before
    assert_same(before, json.loads(cubit(MEASURE[name]).out))


@pytest.mark.parametrize("name", ["stored", "streamed", "export", "generate"])
def test_runs_and_an_export_give_the_same_figures(cubit, name):
    assert_same_output(cubit, name)
    assert_same_report(cubit)


def test_a_task_gives_the_same_scores(cubit, datasets):
    if not Path("tasks.json").exists():
        pytest.skip("the release's interpreter lacks lm_eval")
    assert_same_output(cubit, "tasks")
    assert_same_report(cubit)


def test_kept_results_give_the_same_report(cubit):
    assert_same_report(cubit)


@pytest.mark.parametrize("name", STOPPED)
@pytest.mark.parametrize("from_its_config", [False, True])
def test_a_stopped_run_resumes_and_is_compared_with_the_releases_runs(cubit, written, name, from_its_config):
    run = f"runs/{name}"
    shutil.rmtree(run)
    shutil.move(f"stopped/{name}", run)
    command = f"train {run}/config.yaml" if from_its_config else TRAIN[name]
    assert "Resuming from step 6" in cubit(f"{command} --run-dir {run}").err
    np.testing.assert_allclose(losses(run), losses(written / run), rtol=ROUNDING)
    assert_same_output(cubit, name)
    assert_same_report(cubit, tasks=False)


def test_the_store_trains_a_new_run_in_the_same_way(cubit, written):
    cubit(f"{TRAIN['stored']} --run-dir new")
    np.testing.assert_allclose(losses("new"), losses(written / "runs/stored"), rtol=ROUNDING)


@pytest.fixture
def example(release, upgraded):
    """Runs the Python on a page of the released docs, and returns its variables."""
    shutil.copytree("runs/stored", "runs/demo")
    shutil.copytree("export", "demo-model")

    def run(page):
        (source,) = re.findall(r"```python\n(.*?)```", (release / "docs" / page).read_text(), re.DOTALL)
        exec(compile(source, page, "exec"), variables := {})
        return variables

    return run


def test_every_page_with_python_has_a_test(release):
    pages = {path.name for path in release.rglob("*.md") if "```python" in path.read_text()}
    assert pages == {"mixers.md", "models.md", "evaluation.md"}


def test_the_example_of_the_mixers(example):
    variables = example("mixers.md")
    assert variables["z"].shape == (2, 100, 4, 64) and np.isfinite(variables["z"]).all()
    assert variables["y"].shape == (2, 100, 256) and np.isfinite(variables["y"]).all()


def test_the_example_of_loading_and_decoding(example, capsys):
    variables = example("models.md")
    assert variables["logits"].shape == (1, 320)
    assert capsys.readouterr().out


def test_the_example_of_the_harness(example, datasets, monkeypatch):
    items = datasets.Dataset.from_list(
        [{"goal": "Solve", "sol1": "ridge", "sol2": "mixer", "label": i} for i in (0, 1)]
    )
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.DatasetDict(train=items, validation=items))
    assert example("evaluation.md")["report"]["results"]["piqa"]["acc,none"] == 0.5


def test_the_functions_that_the_docs_name_in_their_text():
    from cubit_jax.dag.depth import blocks_needed
    from cubit_jax.dag.solver import fit
    from cubit_jax.model.mixers import MIXERS, Attention
    from cubit_jax.ops import SAVED, delta_solve

    rain, noise = np.random.default_rng(0).normal(size=(2, 1000))
    np.testing.assert_allclose(fit(np.c_[rain, rain + noise]), [[0, 1], [0, 0]], atol=0.15)
    v = np.ones((1, 4, 1, 8), np.float32)
    np.testing.assert_array_equal(delta_solve(v, v, v, np.zeros((1, 4, 1), np.float32)), v)
    assert list(inspect.signature(blocks_needed).parameters)[:3] == ["state", "controls", "accuracy"]
    assert isinstance(SAVED, str) and MIXERS["attention"] is Attention and callable(Attention.coefficients)
