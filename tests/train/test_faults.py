"""Faults, with real processes and real files."""

import json
import random
import shutil
import signal

import numpy as np
import pytest
from etils import epath

from cubit_jax.run.files import saved_steps
from cubit_jax.run.status import status

slow = pytest.mark.slow
SLOWLY = (  # Leaves a test time to act between steps.
    "import time; from cubit_jax.train.feed import Feed\n"
    "take = Feed.__next__; Feed.__next__ = lambda self: time.sleep(0.05) or take(self)\n"
)


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    return job(tmp_path_factory.mktemp("unbroken") / "run").finish().folder


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def assert_as_unbroken(run, unbroken, logged):
    def check(tolerance=0):
        for key in ("loss", "validation_loss"):
            np.testing.assert_allclose(logged(run, key), logged(unbroken, key), rtol=tolerance)

    return check


def test_kill_during_the_first_save_and_later(job, run, assert_as_unbroken):
    job(run).until(lambda: any(run.glob("checkpoints/*tmp*"))).kill()
    job(run).until_step(random.Random(0).randrange(32, 45)).kill()
    assert "Resuming from step" in job(run).finish().output
    assert_as_unbroken()
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["50", "55", "60"]


@slow
def test_signals_to_a_lone_process_save_and_exit(job, run, logged, assert_as_unbroken):
    for number, step in ((signal.SIGTERM, 7), (signal.SIGINT, 37)):
        running = job(run, "checkpoint.every=1000", prelude=SLOWLY).until_step(step)
        running.processes[0].send_signal(number)
        assert running.wait() == [128 + number], running.output
        assert "Traceback" not in running.output and saved_steps(run)[-1] == logged(run)[-1][0]
    job(run).finish()
    assert_as_unbroken()


@slow
def test_sigterm_to_one_of_several_and_resuming_on_2_1_4(job, run, logged, assert_as_unbroken):
    for processes, step in ((2, 7), (1, 33)):
        running = job(run, "checkpoint.every=1000", processes=processes, prelude=SLOWLY).until_step(step)
        running.processes[-1].terminate()
        assert running.wait() == [143] * processes, running.output
        assert saved_steps(run)[-1] == logged(run)[-1][0]
    job(run, "mesh.tensor=2", processes=4).finish()
    assert_as_unbroken(1e-5)


@slow
def test_a_stream_resumes_on_another_number_of_processes(job, run, logged):
    whole = job(run.with_name("whole"), "data.stream=true").finish().folder
    job(run, "data.stream=true", processes=2).until_step(23).kill()
    assert "Resuming from step" in job(run, "data.stream=true").finish().output
    np.testing.assert_allclose(logged(run), logged(whole), rtol=1e-5)


@slow
def test_a_damaged_checkpoint_on_two_processes(job, run, unbroken, assert_as_unbroken):
    shutil.copytree(unbroken, run)
    max(run.glob("checkpoints/60/params/**/d/*"), key=lambda path: path.stat().st_size).write_bytes(b"")
    assert "Resuming from step 55" in job(run, processes=2).finish().output
    assert_as_unbroken(1e-5)


@slow
def test_a_failed_save_keeps_the_earlier_checkpoint(job, run, assert_as_unbroken):
    import resource

    running = job(run, "checkpoint.keep=1", prelude=SLOWLY).until(lambda: saved_steps(run))
    resource.prlimit(running.processes[0].pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
    assert running.wait() == [75]
    assert "could not save a checkpoint" in running.output and "Traceback" not in running.output
    assert "Resuming from step" in job(run).finish().output
    assert_as_unbroken()


@slow
@pytest.mark.parametrize(
    ("place", "fault"),
    [
        ("report.Report.step", "1 / 0"),
        ("report.Report.step", "os._exit(9)"),
        ("report.Report.step", "time.sleep(1000)"),
        ("checkpoint.read", "1 / 0"),
        ("checkpoint.read", "time.sleep(1000)"),
    ],
)
def test_one_process_in_trouble_ends_them_all(job, run, unbroken, place, fault):
    shutil.copytree(unbroken, run)
    shutil.rmtree(run / "checkpoints" / "60")
    imports = "import os, time; from cubit_jax.run import checkpoint; from cubit_jax.train import report"
    prelude = f"{imports}; {place} = lambda *_: {fault}"
    running = job(run, f"train.stall_timeout={20 if 'sleep' in fault else 250}", processes=2, prelude=prelude)
    assert all(running.wait())
    assert {"1": "ZeroDivisionError", "t": "stalled while", "o": "process 0"}[fault[0]] in running.output
    assert saved_steps(run) == [50, 55] and not (run / "damaged").exists()


SWAPPED = """
import jax
from jax._src import distributed
join = jax.distributed.initialize
def initialize(*args, **options):
    join(*args, **options)
    state = distributed.global_state
    state.process_id = 1 - state.process_id
    jax.devices()
    state.process_id = 1 - state.process_id
    assert jax.process_index() != state.process_id
jax.distributed.initialize = initialize
"""


@slow
def test_resuming_when_the_process_index_is_not_the_distributed_id(job, run, unbroken, assert_as_unbroken):
    """As on a TPU slice."""
    shutil.copytree(unbroken, run)
    for step in 55, 60:
        shutil.rmtree(run / "checkpoints" / str(step))
    assert "Resuming from step 50" in job(run, processes=2, everywhere=SWAPPED).finish().output
    assert saved_steps(run) == [50, 55, 60] and not (run / "damaged").exists()
    assert_as_unbroken(1e-5)


@slow
def test_when_one_process_loses_its_data_all_save(job, run, logged, assert_as_unbroken):
    prelude = (
        "import itertools; from cubit_jax.train.feed import Feed; take, calls = Feed.__next__, itertools.count(1)\n"
        "Feed.__next__ = lambda self: take(self) if next(calls) < 14 else open('/absent/corpus')\n"
    )
    running = job(run, processes=2, prelude=prelude)
    assert running.wait()[1] == 75 and "/absent/corpus" in running.output
    assert saved_steps(run)[-1] == logged(run)[-1][0] == 13
    job(run).finish()
    assert_as_unbroken(1e-5)


@slow
def test_a_disk_that_fills_under_tensorboard_ends_the_job_at_once(job, run):
    prelude = "import tensorboardX.record_writer as r; r.open_file = lambda path: open('/dev/full', 'wb')"
    running = job(run, "train.steps=100000", "checkpoint.every=100000", prelude=prelude)
    assert running.wait() == [75] and "Traceback" not in running.output
    assert "could not write the log" in running.output and "No space left" in status(epath.Path(run)).why_stopped


@slow
def test_a_live_run_can_be_watched_copied_and_read(job, command, run, tiny, logged):
    live = job(run, "train.steps=100000", "checkpoint.keep=1", "checkpoint.every=1", prelude=SLOWLY)
    live.until(lambda: saved_steps(run))
    assert status(epath.Path(run)).state == "running"
    for words in ["export", run, "--out", run.with_name("export")], ["eval", run, "--max-tokens", "40"]:
        assert "Traceback" not in command(words, run).finish().output
    live.processes[0].send_signal(signal.SIGSTOP)
    copy = shutil.copytree(run, run.with_name("copy"))
    live.processes[0].send_signal(signal.SIGCONT)
    prelude = "from cubit_jax.run import lease; lease.EXPIRE = 1"
    assert "Resuming" in job(copy, f"train.steps={logged(copy)[-1][0] + 2}", prelude=prelude).finish().output
    live.until_step(logged(run)[-1][0] + 2).kill()
    after = status(epath.Path(run))
    assert after.state == "stopped" and after.why_stopped.startswith("killed")


@slow
def test_a_job_that_has_lost_its_lease_writes_no_more(job, run):
    prelude = SLOWLY + "from cubit_jax.run import lease; lease.RENEW = 1000"
    running = job(run, "train.steps=100000", "checkpoint.every=40", prelude=prelude).until_step(1)
    (run / "lease.json").write_text(json.dumps({"id": "another", "machine": "elsewhere", "pid": 1}))
    assert running.wait() == [2] and "taken over" in running.output
    assert not list(run.glob("checkpoints/*")) and "another" in (run / "lease.json").read_text()


@slow
def test_the_c_locale(job, command, tmp_path, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0"}.items():
        monkeypatch.setenv(name, value)
    run = job(tmp_path / "données", "train.steps=2").finish().folder
    assert "café" in command(["generate", run, "--prompt", "café", "--max-tokens", "30"], run).finish().output
    assert "données" in command(["status", run], run).finish().output
    command(["compare", run, "--out", tmp_path / "report.md"], run).finish()
    assert "données" in (tmp_path / "report.md").read_text()


@slow
def test_a_second_job_is_refused(job, run, logged):
    first = job(run, "train.steps=100000", prelude=SLOWLY).until_step(1)
    second = job(run, "train.steps=100000")
    assert second.wait() == [2] and "is in use by" in second.output
    first.until_step(logged(run)[-1][0] + 2).kill()


@slow
def test_evaluation_that_leaves_a_process_without_windows(command, run, unbroken):
    shutil.copytree(unbroken, run)
    arguments = ["eval", run, "--lengths", "16,64", "--max-tokens", "40", "--json"]
    outputs = [command(arguments, run, processes=n).finish().output for n in (1, 2)]
    alone, shared = (json.JSONDecoder().raw_decode(text, text.index("[\n"))[0] for text in outputs)
    assert [row["tokens"] for row in shared] == [40, 40]
    assert [row["loss"] for row in shared] == pytest.approx([row["loss"] for row in alone], rel=1e-5)
