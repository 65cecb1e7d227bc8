"""A job as a Slurm batch script. Run as a module, this is the part that stays inside the allocation."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cubit_jax.launchers.job import Job, device_variable, fill
from cubit_jax.launchers.supervisor import STOPPED, supervise
from cubit_jax.util.errors import UserError
from cubit_jax.util.paths import is_remote
from cubit_jax.util.progress import say


@dataclass(frozen=True)
class Slurm:
    nodes: int
    gpus: int  # On each node.
    processes: int | None  # On each node.
    cpus: int | None  # For each process.
    time: str | None
    requeues: int
    options: Sequence[str]  # For sbatch. They come last, so they win.


def _seconds(limit: str) -> int:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)
    if not match:
        raise UserError(f"--time {limit} is not a Slurm time. Give minutes, HH:MM:SS or DAYS-HH:MM:SS.")
    parts = match[2].split(":")
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(int(part) * unit for part, unit in zip(parts, units, strict=False))


def _one_line(*words: str) -> str:
    """Quoted for bash, with no line break: sbatch refuses some, and reads others as the start of a directive."""
    return shlex.join(words).replace("\n", r"'$'\n''").replace("\r", r"'$'\r''")


def log_folder(job: Job) -> Path:
    return Path.cwd() if is_remote(job.run_dir) else Path(job.run_dir, "logs").expanduser().absolute()


def script(job: Job, slurm: Slurm) -> str:
    processes = slurm.processes or slurm.gpus or 1
    if slurm.gpus % processes:
        raise UserError(f"{processes} processes cannot share a node's {slurm.gpus} GPUs. Change --processes or --gpus.")
    if slurm.time and 0 < _seconds(slurm.time) <= job.grace + 60:  # Slurm may signal up to a minute early.
        raise UserError(f"--time {slurm.time} leaves no time to train before the {job.grace} s of --grace. Raise it.")
    options = [
        f"--job-name={job.name}",
        f"--output={str(log_folder(job)).replace('%', '%%')}/slurm-%j.log",
        f"--nodes={slurm.nodes}",
        f"--ntasks-per-node={processes}",
        f"--cpus-per-task={slurm.cpus or 4 * slurm.gpus // processes or 1}",
        *([f"--gres=gpu:{slurm.gpus}"] if slurm.gpus else []),
        *([f"--time={slurm.time}"] if slurm.time else []),
        *slurm.options,
    ]
    for option in options:
        if not re.fullmatch(r"--[^\\\n\r]+", option):
            raise UserError(f"sbatch cannot take {option!r}. Write --name=value, with no backslash or line break.")
    return fill(
        "job.sbatch",
        directives="\n".join(f"#SBATCH {shlex.quote(option)}" for option in options),
        signal=f"B:USR1@{job.grace}",
        grace=job.grace,
        folder=_one_line(str(Path.cwd())),
        worker=shlex.quote(fill("worker.sh", grace=job.grace)),
        devices="=".join(device_variable(slurm.gpus)),
        gpus_each=slurm.gpus // processes,
        python=_one_line(sys.executable),
        restarts=job.restarts,
        requeues=slurm.requeues,
        command=_one_line(*job.command(sys.executable)),
    )


def submit(job: Job, slurm: Slurm) -> str:
    """Returns the job's id."""
    text = script(job, slurm)
    if not shutil.which("sbatch"):
        raise UserError("sbatch is not on PATH. Run this on the cluster's login node, or add --dry-run.")
    log_folder(job).mkdir(parents=True, exist_ok=True)
    result = subprocess.run(["sbatch", "--parsable"], input=os.fsencode(text), stdout=subprocess.PIPE)
    if result.returncode:
        raise UserError("sbatch refused the job. Check --nodes, --gpus, --cpus, --time and --sbatch against `sinfo`.")
    return result.stdout.decode().strip().split(";")[0]


def _in_allocation(restarts: str, requeues: str, grace: str, *srun: str) -> int:
    code = supervise(lambda: [srun], int(restarts), int(grace), relayed=True)
    job_id = os.environ["SLURM_JOB_ID"]
    if code != STOPPED:
        return code
    # Requeueing a cancelled job would bring it back to life.
    if subprocess.check_output(["squeue", "-h", "-t", "all", "-j", job_id, "-o", "%T"]).strip() != b"RUNNING":
        return code
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= int(requeues):
        say(f"Not requeueing: the job has used its {requeues} requeues.")
    else:
        say(f"Requeueing job {job_id}.")
        subprocess.run(["scontrol", "requeue", job_id])
    return code


if __name__ == "__main__":
    raise SystemExit(_in_allocation(*sys.argv[1:]))
