"""Faults, with real processes and real files."""

import json
import random
import shutil
import signal

import numpy as np
import pytest

from cubit_jax.train.checkpoint import saved_steps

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
    prelude = f"import os, time; from cubit_jax.train import checkpoint, report; {place} = lambda *_: {fault}"
    running = job(run, f"train.stall_timeout={20 if 'sleep' in fault else 250}", processes=2, prelude=prelude)
    assert all(running.wait())
    assert {"1": "ZeroDivisionError", "t": "stalled while", "o": "process 0"}[fault[0]] in running.output
    assert saved_steps(run) == [50, 55] and not (run / "damaged").exists()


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
