import json
import shutil
import signal
from dataclasses import replace

import pytest

from cubit_jax.launchers import tpu
from cubit_jax.launchers.job import Job
from cubit_jax.util.errors import PassingError, UserError

pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="the VMs' script needs Linux")

JOB = Job(["demo"], "gs://bucket/my run", restarts=1, grace=30)
SLICE = tpu.Slice("pod", "us-east5-a", None, "python3", "echo 'set up' >> ~/setup.log", None)
GCLOUD = """
import json, os, sys
if sys.argv[4] == "describe":
    if not os.path.exists("state"):
        sys.exit("ERROR: NOT_FOUND: no such node")
    if os.path.exists("outage") and os.path.exists("ssh"):
        sys.exit("ERROR: UNAVAILABLE")
    sys.exit(print(json.dumps({"state": open("state").read(), "multisliceNode": os.path.exists("multislice")})))
json.dump(["gcloud", *sys.argv[1:]], open("ssh", "w"))
# Renamed, so that nothing here can look for a real slice.
script = sys.argv[-1].removeprefix("--command=").replace("CUBIT_CLUSTER=", "CUBIT_STAND_IN=")
fan_out(["bash", "-c", script], lambda i: {"CUBIT_PROCESS_ID": str(i), "HOME": os.path.abspath(f"vm{i}")})
"""


@pytest.fixture
def launch(rig, fan_out):
    rig.tool("gcloud", fan_out + GCLOUD)
    (rig.folder / "state").write_text("READY")
    for name in ("vm0", "vm1"):
        (rig.folder / name).mkdir()

    def start(plan, job=JOB, **change):
        return rig.start(f"tpu.launch({job!r}, tpu.{replace(SLICE, python=rig.python, **change)!r})", plan)

    return start


def test_every_vm_is_set_up_and_gets_the_overrides_intact(rig, launch):
    job = replace(JOB, config=["demo", *rig.AWKWARD])
    assert launch([[0, 0]], job).wait() == 0
    assert [record["argv"] for record in rig.records()] == [[*job.config, "--run-dir=gs://bucket/my run"]] * 2
    assert rig.records()[0]["env"]["CUBIT_STAND_IN"] == "tpu"
    assert (rig.folder / "vm1/setup.log").read_text() == "set up\n"
    sent = json.loads((rig.folder / "ssh").read_text())
    assert sent == tpu.command(job, replace(SLICE, python=rig.python))
    assert {"--worker=all", "--zone=us-east5-a", "--ssh-flag=-oConnectTimeout=30"} < set(sent)


def test_a_tunnel_takes_the_alpha_track_and_reaches_all_vms_at_once(rig, launch):
    assert launch([[0, 0]], iap=True).wait() == 0
    sent = json.loads((rig.folder / "ssh").read_text())
    assert sent[:6] == ["gcloud", "alpha", "compute", "tpus", "tpu-vm", "ssh"]
    assert {"--tunnel-through-iap", "--batch-size=all"} < set(sent)


def test_a_failed_lookup_does_not_end_a_job_under_way(rig, launch):
    (rig.folder / "outage").touch()
    assert launch([[75, 75], [0, 0]]).wait() == 0


def test_several_slices_are_refused(rig, launch):
    with pytest.raises(UserError, match="names several slices"):
        tpu.launch(JOB, replace(SLICE, name="pod-0,pod-1"))
    (rig.folder / "multislice").touch()
    with pytest.raises(UserError, match="Multislice"):
        tpu.launch(JOB, SLICE)
    assert not (rig.folder / "ssh").exists()


def test_a_lookup_that_hangs_is_given_up(rig, monkeypatch):
    rig.tool("gcloud", "import time; time.sleep(600)")
    monkeypatch.setattr(tpu, "LOOKUP_TIMEOUT", 0.1)
    with pytest.raises(PassingError, match="did not describe"):
        tpu.launch(JOB, SLICE)


@pytest.mark.parametrize(("plan", "code", "starts"), [([[143, 143], [0, 0]], 0, 2), ([[1, 2]], 2, 1), ([[0, 1]], 1, 2)])
def test_preemptions_and_failures_are_restarted_but_mistakes_are_not(rig, launch, plan, code, starts):
    assert launch(plan).wait() == code
    assert len(rig.records()) == 2 * starts


def test_a_frozen_worker_is_killed_before_the_next_start(rig, launch):
    assert launch([[1, "freeze"], [0, 0]], replace(JOB, grace=1)).wait() == 0
    assert len(rig.records()) == 4
    assert rig.workers_gone()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_workers_save_when_the_launcher_is_stopped_or_lost(rig, launch, number):
    launcher = launch([["train", "train"]])
    rig.started(2)
    launcher.send_signal(number)
    rig.until(rig.workers_gone)
    assert rig.saves() == [[signal.SIGTERM]] * 2
    assert launcher.wait() in (130, -9)


@pytest.mark.parametrize(("state", "recreated"), [("PREEMPTED", True), (None, True), ("REPAIRING", False)])
def test_only_a_lost_slice_is_recreated(rig, launch, state, recreated):
    (rig.folder / "state").write_text(state) if state else (rig.folder / "state").unlink()
    assert launch([[0, 0]], recreate="touch recreated").wait() == 0
    assert (rig.folder / "recreated").exists() == recreated


def test_refusals(rig, launch):
    with pytest.raises(UserError, match="gs://"):
        tpu.launch(replace(JOB, run_dir="runs/a"), SLICE)
    (rig.folder / "state").write_text("PREEMPTED")
    with pytest.raises(UserError, match="--recreate"):
        tpu.launch(JOB, SLICE)
    rig.tool("gcloud", "raise SystemExit('ERROR: log in first')")
    with pytest.raises(PassingError, match="log in first"):
        tpu.launch(JOB, replace(SLICE, recreate="touch injected"))
