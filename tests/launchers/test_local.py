import os
import signal
from types import SimpleNamespace

import pytest

from cubit_jax.launchers import local, supervisor
from cubit_jax.launchers.job import Job
from cubit_jax.util.errors import UserError


def launch(rig, plan, restarts=2, grace=30, **env):
    return rig.start(f"local.launch({Job(['demo', *rig.AWKWARD], 'my run', restarts, grace)!r}, 2)", plan, **env)


def test_workers_join_over_loopback_and_get_the_overrides_intact(rig):
    assert launch(rig, [[0, 0]], CUBIT_CLUSTER="inherited").wait() == 0
    first, second = rig.records()
    assert first["argv"] == second["argv"] == ["demo", *rig.AWKWARD, "--run-dir=my run"]
    assert second["env"] == first["env"] | {"CUBIT_PROCESS_ID": "1"}
    assert first["env"]["CUBIT_COORDINATOR"].startswith("127.0.0.1:")
    assert first["env"]["CUBIT_PROCESSES"] == "2"
    assert "CUBIT_CLUSTER" not in first["env"]


@pytest.mark.parametrize(
    ("plan", "code", "starts"),
    [
        ([[1, 0], [0, 0]], 0, 2),
        ([[1, 1]], 1, 3),
        ([[1, "late 2"]], 2, 1),
        ([[134, 3]], 3, 1),
        ([[75, 134]], 75, 3),
        ([[143, 130]], 143, 1),
        ([[143, 1], [0, 0]], 0, 2),
        ([[1, "freeze"], [0, 0]], 0, 2),
    ],
)
def test_only_failures_are_restarted_and_not_for_ever(rig, plan, code, starts):
    assert launch(rig, plan).wait() == code
    assert len(rig.records()) == 2 * starts
    assert rig.workers_gone()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_each_worker_once_and_the_launcher_waits(rig, number):
    launcher = launch(rig, [["train", "train"]])
    rig.started(2)
    os.killpg(launcher.pid, number)  # As a terminal does.
    assert launcher.wait() == 128 + number
    assert rig.saves() == [[signal.SIGTERM]] * 2
    assert len(rig.records()) == 2


@pytest.mark.parametrize(
    ("starts", "pauses"),
    [
        ([(75, 1)] * 6, [0, 30, 60, 120, 240]),
        ([(75, 1), (1, 1), (75, 7200), (75, 1), (143, 1), (75, 1)], [0, 30, 0, 30, 0]),
    ],
)
def test_pauses_grow_to_outlast_an_outage_and_begin_again_after_a_good_start(monkeypatch, starts, pauses):
    clock, slept, remaining = [0], [], iter(starts)

    def attempt(*_):
        code, seconds = next(remaining)
        clock[0] += seconds
        return [code]

    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(supervisor, "_attempt", attempt)
    monkeypatch.setattr(supervisor, "_sleep", lambda seconds, _: slept.append(seconds))
    assert supervisor.supervise(list, restarts=5, grace=1, resume=True) == 75
    assert slept == pauses


def test_a_signal_ends_a_pause(rig, capfd):
    launcher = launch(rig, [[75, 75]], pauses=(600,))
    rig.until(lambda: "in 600 s" in capfd.readouterr().err)
    launcher.terminate()
    assert launcher.wait(60) == 143
    assert len(rig.records()) == 2


def test_a_worker_that_cannot_save_is_killed_after_the_grace(rig, capfd):
    launcher = launch(rig, [["freeze", "freeze"]], grace=0.2)
    rig.started(2)
    launcher.terminate()
    assert launcher.wait() == 143
    assert rig.workers_gone()
    assert "without saving" in capfd.readouterr().err


def test_a_second_ctrl_c_kills(rig):
    launcher = launch(rig, [["train", "freeze"]], grace=600)
    rig.started(2)
    launcher.send_signal(signal.SIGINT)
    rig.until(lambda: (rig.folder / "saved-0").exists())
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 130
    assert rig.workers_gone()


def test_workers_do_not_outlive_a_killed_launcher(rig):
    launcher = launch(rig, [["train", "freeze"]])
    rig.started(2)
    launcher.kill()
    rig.until(rig.workers_gone)
    assert len(rig.records()) == 2


def test_gpus_are_divided(rig, monkeypatch):
    def shares(processes):
        commands = local.commands(Job(["demo"], "run", 0, 1), processes)
        return [word.split("=")[1] for command in commands for word in command if "LOCAL_DEVICES" in word]

    rig.tool("nvidia-smi", "for i in range(4): print(f'GPU {i}: NVIDIA H100 (UUID: GPU-{i})')")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert shares(3) == []
    monkeypatch.delenv("JAX_PLATFORMS")
    assert shares(2) == ["0,1", "2,3"]
    assert shares(None) == ["0", "1", "2", "3"]
    with pytest.raises(UserError, match="one of 1, 2, 4"):
        shares(3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    assert shares(None) == ["0", "1"]  # JAX counts among the visible ones.
