import json
import shutil
import subprocess
import sys

import pytest
from etils import epath

from cubit_jax.cli import main
from cubit_jax.run.lease import Lease
from cubit_jax.run.metrics import log_ends


def edit(run, **train):
    record = json.loads((run / "run.json").read_text())
    record["config"]["train"] |= train
    (run / "run.json").write_text(json.dumps(record))


def test_each_state_without_jax(finished, tmp_path, logged):
    runs = {name: shutil.copytree(finished, tmp_path / name) for name in ("done", "live", "left", "nan", "torn")}
    for name in "live", "left", "nan":
        edit(runs[name], steps=112)
    (runs["left"] / "stopped.json").write_text('{"version": 1, "why": "SIGTERM"}')
    with (runs["nan"] / "metrics.jsonl").open("a") as log:
        log.write('{"step": 22, "loss": null, "skipped": 10}\n')
    (runs["torn"] / "run.json").write_text("{")
    code = "import sys; sys.modules['jax'] = None; from cubit_jax.cli import main; main()"
    with Lease(epath.Path(runs["live"]), pytest.fail):
        output = subprocess.check_output([sys.executable, "-c", code, "status", tmp_path, "--json"])
    done, left, live, nan, torn = rows = json.loads(output)
    assert [row["state"] for row in rows] == ["finished", "stopped", "running", "diverged", "unreadable"]
    assert (done["step"], done["loss"], done["seconds_left"]) == (*logged(finished)[-1], None)
    assert live["seconds_left"] == pytest.approx(100 * 8 * 32 / logged(finished, "tokens_per_second")[-1][1])
    assert left["why_stopped"] == "SIGTERM" and left["checkpoint_step"] == 12 and left["checkpoint_age"] >= 0
    assert "not finite" in nan["why_stopped"] and "run.json" in torn["why_stopped"]


def test_the_table_has_a_line_a_run(finished, tmp_path, capsys):
    assert main(["status", str(finished)]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == [str(finished), "finished", "12/12"]
    assert main(["status", str(tmp_path)]) == 2


def test_the_ends_of_a_log_are_found_behind_other_lines(tmp_path):
    lines = [{"note": 1}, *({"step": n, "loss": 1 / n} for n in range(1, 999)), {"step": 998, "validation_loss": 2}]
    (tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines) + "x" * 9000)
    assert log_ends(epath.Path(tmp_path)) == (lines[1], lines[-2] | lines[-1])
