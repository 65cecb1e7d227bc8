"""A job on every VM of a TPU slice, through gcloud."""

import json
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from itertools import count

from cubit_jax.launchers.job import Job, fill
from cubit_jax.launchers.supervisor import supervise
from cubit_jax.util.errors import PassingError, UserError
from cubit_jax.util.paths import is_remote
from cubit_jax.util.progress import say

LOST = {"NOT_FOUND", "PREEMPTED", "TERMINATED", "STOPPED"}
LOOKUP_TIMEOUT = 120
SSH_OPTIONS = "ConnectTimeout=30", "ServerAliveInterval=30", "BatchMode=yes"  # Nobody is there to answer a prompt.
ONE_SLICE = "This launcher runs a job on one slice. Create one larger slice, and give its name to --tpu."


@dataclass(frozen=True)
class Slice:
    name: str
    zone: str | None
    project: str | None
    python: str
    setup: str  # Shell text for each VM, before each start.
    recreate: str | None  # Shell text for this machine, when the slice is lost.
    iap: bool = False  # Whether SSH goes through Identity-Aware Proxy.

    def gcloud(self, verb: str, *options: str) -> list[str]:
        where = [f"--{key}={value}" for key, value in (("zone", self.zone), ("project", self.project)) if value]
        track = ["alpha"] if self.iap and verb == "ssh" else []  # No other track has the tunnel.
        return ["gcloud", *track, "compute", "tpus", "tpu-vm", verb, self.name, *where, "--quiet", *options]


def command(job: Job, tpu: Slice) -> list[str]:
    if not is_remote(job.run_dir):
        raise UserError(
            f"The VMs of a slice share no disk, and lose {job.run_dir} when preempted. Give a gs:// folder."
        )
    if len(tpu.name.replace(",", " ").split()) > 1:
        raise UserError(f"--tpu {tpu.name} names several slices. {ONE_SLICE}")
    worker, train = fill("worker.sh", grace=job.grace), shlex.join(job.command(tpu.python))
    script = fill("tpu.sh", setup=shlex.quote(tpu.setup), worker=shlex.quote(worker), command=train, name=job.name)
    flags = [f"--ssh-flag=-o{option}" for option in SSH_OPTIONS]
    if tpu.iap:
        flags += ["--tunnel-through-iap", "--batch-size=all"]  # The workers wait for each other, so all start at once.
    return tpu.gcloud("ssh", "--worker=all", *flags, f"--command={script}")


def _state(tpu: Slice) -> str:
    """Raises `PassingError` if gcloud cannot say."""
    describe = tpu.gcloud("describe", "--format=json")
    try:
        found = subprocess.run(describe, capture_output=True, text=True, timeout=LOOKUP_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise PassingError(f"gcloud did not describe the slice {tpu.name} in {LOOKUP_TIMEOUT} s.") from None
    if found.returncode and "NOT_FOUND" in found.stderr:
        return "NOT_FOUND"
    if found.returncode:
        raise PassingError(f"gcloud cannot look up the slice {tpu.name}:\n{found.stderr.strip()}")
    node = json.loads(found.stdout)
    if node.get("multisliceNode"):  # Its workers would wait for the other slices' workers, which nobody starts.
        raise UserError(f"{tpu.name} is one slice of a Multislice group. {ONE_SLICE}")
    return node.get("state", "")


def launch(job: Job, tpu: Slice) -> int:
    ssh, attempts = command(job, tpu), count()
    if not shutil.which("gcloud"):
        raise UserError("gcloud is not on PATH. Install the Google Cloud CLI, or add --dry-run.")

    def commands() -> list[list[str]]:
        first = next(attempts) == 0
        try:
            state = _state(tpu)
        except PassingError:
            if first:
                raise
            return [ssh]  # If the outage lasts, this fails too, and is tried again after a pause.
        if state in LOST and tpu.recreate:
            say(f"The slice {tpu.name} is {state}. Recreating it.")
            subprocess.run(tpu.recreate, shell=True)  # If this fails, so does the attempt, and it is tried again.
        elif state in LOST:
            raise UserError(f"The slice {tpu.name} is {state}. Create it and launch again, or give --recreate.")
        return [ssh]

    return supervise(commands, job.restarts, job.grace, relayed=True, resume=True)
