"""`cubit launch`: the training job on several processes or machines."""

import shlex
from argparse import ArgumentParser, Namespace, _SubParsersAction
from collections.abc import Callable
from pathlib import Path

from cubit_jax.cli._options import add_config, positive
from cubit_jax.launchers import kubernetes, local, slurm, tpu
from cubit_jax.launchers.job import Job, portable_config
from cubit_jax.util.progress import say


def whole(text: str) -> int:
    return 0 if text == "0" else positive(text)


def register(commands: _SubParsersAction) -> None:
    parser = commands.add_parser("launch", help="train on several processes or machines, restarting after faults")
    launchers = parser.add_subparsers(required=True, metavar="LAUNCHER")

    def launcher(name: str, run: Callable[[Job, Namespace], int | None], summary: str) -> ArgumentParser:
        sub = launchers.add_parser(name, help=summary, description=summary)
        add_config(sub)
        sub.add_argument("--run-dir", required=True, help="the run's folder; the same command again resumes")
        sub.add_argument("--restarts", type=whole, default=5, help="restarts after failures (default 5)")
        sub.add_argument("--grace", type=positive, default=300, help="seconds to save in when stopped (default 300)")
        sub.add_argument("--dry-run", action="store_true", help="print what would be submitted, and do nothing")
        if name in ("slurm", "kubernetes"):
            sub.add_argument("--nodes", type=positive, default=1, help="machines (default 1)")
            sub.add_argument("--gpus", type=whole, default=1, help="GPUs on each machine; 0 for CPUs (default 1)")
        if name in ("local", "slurm"):
            sub.add_argument("--processes", type=positive, help="processes on a machine (default: one for each GPU)")
        sub.set_defaults(
            run=lambda a: run(Job(portable_config(a.config, a.overrides), a.run_dir, a.restarts, a.grace), a)
        )
        return sub

    launcher("local", _local, "run as processes on this machine")
    add = launcher("slurm", _slurm, "submit a Slurm job that saves before its time limit and requeues").add_argument
    add("--time", help="limit of each allocation, such as 4:00:00 (default: the partition's)")
    add("--cpus", type=positive, help="CPUs for each process (default: 4 for each GPU)")
    add("--requeues", type=whole, default=100, help="requeues at most (default 100)")
    add("--sbatch", action="append", default=[], metavar="OPTION", help="as in --sbatch=--partition=gpu; repeatable")
    add = launcher("tpu", _tpu, "run on every VM of a TPU slice, through gcloud").add_argument
    add("--tpu", required=True, metavar="NAME", help="the slice")
    add("--zone", help="default: gcloud's")
    add("--project", help="default: gcloud's")
    add("--tunnel-through-iap", action="store_true", help="reach VMs with no public address; needs gcloud's alpha")
    add("--python", default="python3", help="the interpreter on the VMs, from the home folder (default python3)")
    add("--setup", default="", metavar="SHELL", help="run on each VM before each start, to install the package")
    add("--recreate", metavar="SHELL", help="run here to get the slice back when it is preempted or missing")
    add = launcher("kubernetes", _kubernetes, "write a Kubernetes Indexed Job and a Dockerfile").add_argument
    add("--image", required=True, help="where the image built from the Dockerfile is pushed")
    add("--volume", metavar="CLAIM:PATH", help="a ReadWriteMany volume claim, and where to mount it")
    add("--secret", help="a Secret whose keys become environment variables")
    add("--service-account", default="default", help="the pods' identity, for access to a bucket")
    add("--out", type=Path, help="folder for job.yaml and the Dockerfile (default: the job's name)")


def _local(job: Job, args: Namespace) -> int:
    if not args.dry_run:
        return local.launch(job, args.processes)
    print(*map(shlex.join, local.commands(job, args.processes)), sep="\n")
    return 0


def _slurm(job: Job, args: Namespace) -> None:
    request = slurm.Slurm(args.nodes, args.gpus, args.processes, args.cpus, args.time, args.requeues, args.sbatch)
    if args.dry_run:
        print(slurm.script(job, request), end="")
        return
    job_id = slurm.submit(job, request)
    say(f"Submitted. The log will be {slurm.log_folder(job)}/slurm-{job_id}.log")
    print(job_id)


def _tpu(job: Job, args: Namespace) -> int:
    target = tpu.Slice(
        args.tpu, args.zone, args.project, args.python, args.setup, args.recreate, args.tunnel_through_iap
    )
    if not args.dry_run:
        return tpu.launch(job, target)
    print(shlex.join(tpu.command(job, target)))
    return 0


def _kubernetes(job: Job, args: Namespace) -> None:
    pods = kubernetes.Pods(args.image, args.nodes, args.gpus, args.volume, args.secret, args.service_account)
    if args.dry_run:
        print(kubernetes.manifest(job, pods), end="")
        return
    path = kubernetes.write(job, pods, args.out or Path(job.name))
    build = ["docker", "build", "--push", "-t", args.image, "-f", str(path.with_name("Dockerfile")), "."]
    say(f"Next, in a checkout of cubit-jax:\n  {shlex.join(build)}\n  kubectl apply -f {shlex.quote(str(path))}")
    print(path)
