"""A job as several processes on this machine, joined over loopback."""

import socket
import sys

from cubit_jax.launchers.job import Job
from cubit_jax.launchers.supervisor import supervise
from cubit_jax.util.errors import UserError
from cubit_jax.util.gpus import count_gpus


def commands(job: Job, processes: int | None) -> list[list[str]]:
    """One command for each worker, on a port that is free now."""
    gpus = count_gpus()
    processes = processes or gpus or 1
    share, left = divmod(gpus, processes)
    if left:
        fits = ", ".join(str(n) for n in range(1, gpus + 1) if gpus % n == 0)
        raise UserError(
            f"{processes} processes cannot share {gpus} GPUs evenly. Give --processes one of {fits}, "
            "or set JAX_PLATFORMS=cpu."
        )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common = ["env", "-u", "CUBIT_CLUSTER", f"CUBIT_COORDINATOR=127.0.0.1:{port}", f"CUBIT_PROCESSES={processes}"]
    result = []
    for index in range(processes):
        devices = ",".join(str(index * share + offset) for offset in range(share))
        own = [f"CUBIT_PROCESS_ID={index}", *([f"CUBIT_LOCAL_DEVICES={devices}"] if devices else [])]
        result.append([*common, *own, *job.command(sys.executable)])
    return result


def launch(job: Job, processes: int | None) -> int:
    return supervise(lambda: commands(job, processes), job.restarts, job.grace)
