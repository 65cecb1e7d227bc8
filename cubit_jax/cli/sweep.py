"""cubit sweep"""

import argparse
from typing import Any

from cubit_jax.cli import launch
from cubit_jax.cli._options import positive, table
from cubit_jax.util.errors import UserError
from cubit_jax.util.progress import say


def register(commands: Any) -> None:
    parser = commands.add_parser("sweep", help="train and evaluate a grid of runs; the same command again resumes")
    add = parser.add_argument
    add("sweep", metavar="SWEEP", help="a YAML file of up to 1,000 runs, or a shipped sweep such as study or probes")
    add("overrides", nargs="*", default=[], metavar="key=value", help="for every run, such as data.path=books")
    add("--out", required=True, metavar="DIR", help="gets a folder for each run")
    add("--only", action="append", default=[], metavar="NAMES", help="keep these variants, such as cubit,seed0")
    add("--dry-run", action="store_true", help="check and list the runs, and start none")
    add("--no-train", action="store_true", help="only evaluate the runs that have finished")
    add("--no-eval", action="store_true", help="only train")
    add("--jobs", type=positive, default=1, metavar="N", help="runs at once on this machine, for small models")
    add("--launch", nargs=argparse.REMAINDER, help="last: a launcher of `cubit launch`, and its options")
    parser.set_defaults(run=run)


def _check_launcher(name: str, *options: str) -> None:
    parser = argparse.ArgumentParser(prog="cubit")
    launch.register(parser.add_subparsers())
    if parser.parse_args(["launch", name, "CONFIG", "--run-dir=RUN", *options]).overrides:
        parser.error("give key=value before --launch")


def run(args: argparse.Namespace) -> int:
    from cubit_jax.launchers import sweep
    from cubit_jax.launchers.sweep_runner import Options, Runner

    if args.launch is not None:
        _check_launcher(*args.launch or [""])
        if args.jobs > 1:
            raise UserError("--jobs shares this machine between runs, so it cannot go with --launch")
    only = [name.strip() for names in args.only for name in names.split(",") if name.strip()]
    runs = sweep.expand(args.sweep, args.overrides, args.out, only)
    runner = Runner(Options(args.launch or (), not args.no_train, not args.no_eval, args.jobs))
    states = [run.state() for run in runs] if args.dry_run else runner.advance_all(runs)
    if runner.signal:
        say("The sweep has stopped. The same command resumes it.")
    tokens = [run.config.train.steps * run.config.data.batch_size * run.config.data.seq_len for run in runs]
    rows = [[run.folder.name, f"{count:,}", state] for run, count, state in zip(runs, tokens, states, strict=True)]
    print(table(["run", "tokens", "state"], rows))
    return 128 + runner.signal if runner.signal else any(state.startswith("failed") for state in states)
