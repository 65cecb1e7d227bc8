"""A job on every VM of a TPU slice, through gcloud."""

import shlex
import shutil
import subprocess
from dataclasses import dataclass
from itertools import count

from cubit_jax.errors import UserError
from cubit_jax.launchers.job import Job, fill
from cubit_jax.launchers.supervisor import supervise
from cubit_jax.paths import is_remote
from cubit_jax.progress import say

LOST = {"NOT_FOUND", "PREEMPTED", "TERMINATED", "STOPPED"}


@dataclass(frozen=True)
class Slice:
    name: str
    zone: str | None
    project: str | None
    python: str
    setup: str  # Shell text for each VM, before each start.
    recreate: str | None  # Shell text for this machine, when the slice is lost.

    def gcloud(self, verb: str, *options: str) -> list[str]:
        where = [f"--{key}={value}" for key, value in (("zone", self.zone), ("project", self.project)) if value]
        return ["gcloud", "compute", "tpus", "tpu-vm", verb, self.name, *where, "--quiet", *options]


def command(job: Job, tpu: Slice) -> list[str]:
    if not is_remote(job.run_dir):
        raise UserError(
            f"The VMs of a slice share no disk, and lose {job.run_dir} when preempted. Give a gs:// folder."
        )
    worker, train = fill("worker.sh", grace=job.grace), shlex.join(job.command(tpu.python))
    script = fill("tpu.sh", setup=shlex.quote(tpu.setup), worker=shlex.quote(worker), command=train, name=job.name)
    flags = "--ssh-flag=-oServerAliveInterval=30", "--ssh-flag=-oBatchMode=yes"  # Nobody is there to answer a prompt.
    return tpu.gcloud("ssh", "--worker=all", *flags, f"--command={script}")


def launch(job: Job, tpu: Slice) -> int:
    ssh, attempts = command(job, tpu), count()
    if not shutil.which("gcloud"):
        raise UserError("gcloud is not on PATH. Install the Google Cloud CLI, or add --dry-run.")

    def commands() -> list[list[str]]:
        first = next(attempts) == 0
        found = subprocess.run(tpu.gcloud("describe", "--format=value(state)"), capture_output=True, text=True)
        state = "NOT_FOUND" if found.returncode and "NOT_FOUND" in found.stderr else found.stdout.strip()
        if state in LOST and tpu.recreate:
            say(f"The slice {tpu.name} is {state}. Recreating it.")
            subprocess.run(tpu.recreate, shell=True)  # If this fails, so does the attempt, and it is tried again.
        elif state in LOST:
            raise UserError(f"The slice {tpu.name} is {state}. Create it and launch again, or give --recreate.")
        elif first and found.returncode:
            raise UserError(f"gcloud cannot look up the slice {tpu.name}:\n{found.stderr.strip()}")
        return [ssh]

    return supervise(commands, job.restarts, job.grace, relayed=True, resume=True)
