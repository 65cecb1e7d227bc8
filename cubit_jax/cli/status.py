"""cubit status"""

import argparse
import json
import os
from typing import Any

from cubit_jax.cli._options import table

HEADER = "state", "step", "loss", "tokens/s", "left", "checkpoint"


def register(commands: Any) -> None:
    parser = commands.add_parser("status", help="each run's state, step, loss, speed and time left")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder of runs")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    parser.set_defaults(run=run)


def _duration(seconds: float) -> str:
    for unit, size in ("d", 86_400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


def _cells(status: Any) -> list[str]:
    return [
        status.state,
        "-" if status.step is None else f"{status.step:,}/{status.steps:,}",
        "-" if status.loss is None else f"{status.loss:.4f}",
        "-" if status.tokens_per_second is None else f"{status.tokens_per_second:,.0f}",
        "-" if status.seconds_left is None else _duration(status.seconds_left),
        "-" if status.checkpoint_age is None else f"{_duration(status.checkpoint_age)} ago",
    ]


def run(args: argparse.Namespace) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from cubit_jax.run.files import find_runs
    from cubit_jax.run.status import status
    from cubit_jax.util.paths import is_remote

    with ThreadPoolExecutor(32 if any(map(is_remote, args.runs)) else 1) as pool:
        statuses = list(pool.map(status, find_runs(args.runs)))
    if args.json:
        print(json.dumps([vars(each) for each in statuses], indent=2))
        return
    names = ["run", *(each.run.removeprefix(os.getcwd() + os.sep) for each in statuses)]
    figures = table(HEADER, [_cells(each) for each in statuses]).splitlines()
    reasons, width = ["last stop", *(each.why_stopped or "" for each in statuses)], max(map(len, names))
    for name, middle, reason in zip(names, figures, reasons, strict=True):
        print(f"{name:{width}}  {middle}  {reason}".rstrip())
