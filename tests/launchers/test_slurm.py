import shlex
import signal
import sys
from dataclasses import replace

import pytest

from cubit_jax.launchers import slurm
from cubit_jax.launchers.job import Job
from cubit_jax.util.errors import UserError

JOB = Job(["demo"], "my 100% run", restarts=1, grace=30)
REQUEST = slurm.Slurm(nodes=2, gpus=4, processes=2, cpus=None, time="1:00:00", requeues=3, options=["--comment=a b"])
SRUN = """
import sys
command = sys.argv[sys.argv.index("bash") :]
fan_out(command, lambda i: {"SLURM_NTASKS": "2", "SLURM_PROCID": str(i), "SLURM_LOCALID": str(i)})
"""
SCONTROL = """
import sys
print("node1\\nnode2") if sys.argv[1] == "show" else open("requeued", "w").write(sys.argv[2])
"""


@pytest.fixture
def allocate(rig, fan_out, monkeypatch):
    """Runs the batch script as Slurm would."""

    def start(plan, state="RUNNING", requeued=0):
        rig.tool("srun", fan_out + SRUN)
        rig.tool("scontrol", SCONTROL)
        rig.tool("squeue", f"print({state!r})")
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", rig.python)
            text = slurm.script(replace(JOB, config=["demo", *rig.AWKWARD]), REQUEST)
        assert "\r" not in text and "\n#PBS" not in text
        (rig.folder / "job.sbatch").write_text(text)
        env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_RESTART_COUNT": str(requeued)}
        return rig.start(["bash", "job.sbatch"], plan, **env)

    return start


def test_tasks_are_restarted_with_their_own_gpus_and_intact_overrides(rig, allocate):
    assert allocate([[0, 1], [0, 0]]).wait() == 0
    records = rig.records()
    assert [record["argv"] for record in records] == [["demo", *rig.AWKWARD, "--run-dir=my 100% run"]] * 4
    assert [record["env"]["CUBIT_LOCAL_DEVICES"] for record in records] == ["0,1", "2,3"] * 2
    assert records[0]["env"]["CUBIT_COORDINATOR"] == "node1:20007"
    assert records[0]["env"]["CUBIT_ACCELERATOR"] == "gpu"


def test_a_job_without_gpus_means_the_cpu():
    assert "\nexport JAX_PLATFORMS=cpu\n" in slurm.script(JOB, replace(REQUEST, gpus=0))
    assert "JAX_PLATFORMS" not in slurm.script(JOB, REQUEST)


@pytest.mark.parametrize(("plan", "code", "starts"), [([[134, 2]], 2, 1), ([[3, 134]], 3, 1), ([[1, 1]], 1, 2)])
def test_a_job_that_cannot_succeed_is_not_requeued(rig, allocate, plan, code, starts):
    assert allocate(plan).wait() == code
    assert len(rig.records()) == 2 * starts
    assert not (rig.folder / "requeued").exists()


@pytest.mark.parametrize(
    ("state", "used", "again"), [("RUNNING", 2, True), ("RUNNING", 3, False), ("COMPLETING", 0, False)]
)
def test_the_time_limit_saves_then_requeues_unless_cancelled_or_used_up(rig, allocate, state, used, again):
    batch = allocate([["train", "train"]], state, used)
    rig.started(2)
    batch.send_signal(signal.SIGUSR1)
    assert batch.wait() == 143
    assert rig.saves() == [[signal.SIGTERM]] * 2
    assert (rig.folder / "requeued").exists() == again


def test_sbatch_gets_the_script_of_the_dry_run(rig):
    rig.tool("sbatch", "import sys; open('got', 'w').write(sys.stdin.read()); print('12;cluster')")
    assert slurm.submit(JOB, REQUEST) == "12"
    text = (rig.folder / "got").read_text()
    assert text == slurm.script(JOB, REQUEST)
    options = {shlex.split(line)[1] for line in text.splitlines() if line.startswith("#SBATCH")}
    assert {"--requeue", "--signal=B:USR1@30", "--gres=gpu:4", "--cpus-per-task=8", "--comment=a b"} < options
    assert f"--output={rig.folder}/my 100%% run/logs/slurm-%j.log" in options
    assert slurm.log_folder(JOB).is_dir()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time": "1:30"}, "no time to train"),
        ({"time": "4h"}, "not a Slurm time"),
        ({"processes": 3}, "cannot share"),
        ({"options": ["--comment=a\nb"]}, "line break"),
        ({}, "sbatch refused"),
    ],
)
def test_refusals(rig, change, message):
    with pytest.raises(UserError, match=message):
        slurm.submit(JOB, replace(REQUEST, **change))


@pytest.mark.parametrize(("text", "seconds"), [("5", 300), ("5:03", 303), ("1:02:03", 3723), ("1-2", 93600)])
def test_slurm_times(text, seconds):
    assert slurm._seconds(text) == seconds
