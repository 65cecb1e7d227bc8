import json
import os
import subprocess
import sys
from dataclasses import asdict

import pytest

from cubit_jax.check import kernels, run
from cubit_jax.check.parts import Part, Result, plan
from cubit_jax.check.processes import run_parts
from cubit_jax.check.report import Report
from cubit_jax.cli import main
from cubit_jax.ops import backends, trial
from cubit_jax.ops.backends import Case

H100 = {"platform": "gpu", "devices": 8, "shareable": True, "needs": {"flash": None, "mosaic_gpu": None}, "key": {}}


def results(request, monkeypatch, jobs, limit, *arguments):
    monkeypatch.chdir(request.config.rootpath)
    parts, found = [Part(str(n), "tests.check.planted.act", x) for n, x in enumerate(arguments)], {}
    run_parts(parts, jobs, limit, lambda part, result: found.update({part.name: result}))
    return [found[part.name] for part in parts]


def test_a_crash_or_a_hang_costs_one_row_and_is_named(request, monkeypatch):
    (hung,) = results(request, monkeypatch, 1, 2, {"how": "hang"})
    assert hung.status == "timed out" and "planted.py" in hung.figures["log"]
    faults = {"how": "raise"}, {"how": "abort", "turn": True}, {"how": "well", "turn": True}
    raised, aborted, sound = results(request, monkeypatch, 3, 60, *faults)
    assert (raised.status, aborted.status, sound.status) == ("crashed", "crashed", "pass")
    assert raised.detail.endswith("RuntimeError: planted") and aborted.detail == "while running: Aborted"


@pytest.mark.slow
def test_a_part_has_the_machine_to_itself_for_its_turn(request, monkeypatch):
    found = results(request, monkeypatch, 3, 60, *({"how": "well", "turn": n % 2 == 0} for n in range(7)))
    spans = [span for result in found for span in result.figures["spans"]]
    for start, end in (result.figures["spans"][1] for result in found[::2]):
        assert sum(other_start < end and start < other_end for other_start, other_end in spans) == 1


def test_a_wrong_gradient_and_a_race_are_caught(monkeypatch):
    case, sound = asdict(Case("attention", "float32", 16, 64, True)), backends.mix
    compare = lambda: kernels.compare(lambda: None, "xla", case, 2, 1, timed=False, sharded=False)  # noqa: E731

    def blind_to_keys(name, kind, x, window):
        return sound(name, kind, x._replace(k=kernels.jax.lax.stop_gradient(x.k)) if name == "xla" else x)

    with monkeypatch.context() as patch:
        patch.setattr(backends, "mix", blind_to_keys)
        assert compare() == Result("wrong", "100.0% from float32, in dk")
    errors = iter([0, 0, 0, 0.5])
    monkeypatch.setattr(trial, "worst_error", lambda *_: (next(errors), "values"))
    assert compare() == Result("wrong", "repeat 3 changed values by 5.0e-01: a race")


@pytest.mark.parametrize(("status", "outcome"), [("pass", "pass"), ("timed out", "unproven"), ("wrong", "wrong")])
def test_the_verdict_needs_every_part(status, outcome, monkeypatch, tmp_path, capsys):
    out, spoilt = tmp_path / "report.json", "mosaic_gpu delta 4x700x2x128 packed shard_map"

    def pretend(parts, jobs, limit, finished):
        for part in parts:
            figures = H100 if part.name == "machine" else {"seconds": 1 + ("flash" in part.name)}
            finished(part, Result(status if part.name == spoilt else "pass", "detail", figures))
            assert json.loads(out.read_text())["rows"][-1]["name"] == part.name

    monkeypatch.setattr(run, "run_parts", pretend)
    monkeypatch.setenv("CUBIT_CACHE", str(tmp_path))
    assert run.check(Report(False, out), None, None, 60) == (status == "pass")
    (kept,) = tmp_path.glob("verdicts/*")
    assert json.loads(kept.read_text())["outcomes"] == {"flash": "pass", "xla": "pass", "mosaic_gpu": outcome}
    assert ("will use mosaic_gpu" if status == "pass" else f"Failed: {spoilt}") in capsys.readouterr().out
    kept.unlink()
    assert run.check(Report(False, out), "flash", None, 60) and not kept.exists()


def test_the_plan_starts_with_training_and_names_each_part_once():
    names = [part.name for part in plan(H100)]
    assert names[:3] == ["train cubit", "train attention", "train deltaformer"] and len(set(names)) == len(names)
    assert names[-1] == "collectives" and "step 125m cubit flash" in names
    older = plan(H100 | {"devices": 1, "needs": {"flash": "Ampere", "mosaic_gpu": "Hopper"}})
    assert {part.arguments.get("implementation") for part in older} == {None, "xla"}


def test_mistakes_are_named(tmp_path, capsys):
    assert main(["check", "--out", str(tmp_path / "absent" / "report.txt")]) == 75
    assert main(["check", "--only", "nothing"]) == 2
    assert "train cubit" in capsys.readouterr().err


@pytest.mark.slow
def test_the_short_form_passes_without_the_data_libraries(tmp_path):
    for name in "grain", "tensorflow_datasets", "pytest", "torch", "orbax", "pyarrow", "_zstd", "tokenizers":
        (tmp_path / f"{name}.py").write_text("raise ImportError('hidden')")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-m", "cubit_jax", "check", "--json", "--out", tmp_path / "report.txt"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report == json.loads((tmp_path / "report.txt").read_text()) and report["passed"]
    rows = {row["name"]: row["figures"] for row in report["rows"]}
    assert rows["step demo cubit xla"]["tokens_per_second"] > 0 and rows["collectives"]["all-reduce"] > 0
