"""cubit tasks"""

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cubit_jax.cli._options import add_model, positive, show
from cubit_jax.util.errors import UserError

COLUMNS = {"task": "", "metric": "", "value": ".4f", "standard_error": ".4f", "items": ","}


def register(commands: Any) -> None:
    parser = commands.add_parser("tasks", help="zero-shot tasks, through lm-evaluation-harness")
    add_model(parser)
    parser.add_argument("--tasks", default="", help="default: arc_easy,arc_challenge,hellaswag,piqa, or --task-dir's")
    parser.add_argument("--task-dir", "--include-path", type=Path, metavar="DIR", help="a folder of task definitions")
    parser.add_argument("--limit", type=positive, metavar="N", help="the first N items of each task")
    parser.add_argument("--shots", type=int, metavar="N", help="examples before each item (default: the task's own)")
    parser.add_argument("--max-length", type=positive, metavar="N", help="default: the training length")
    parser.add_argument("--samples", type=Path, metavar="FILE", help="write every item's answers to this new file")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if not find_spec("lm_eval"):
        raise UserError("tasks need lm-evaluation-harness: in a checkout, pip install '.[tasks]'")
    if (args.shots or 0) < 0:
        raise UserError("--shots must be 0 or more")
    if args.samples and args.samples.exists():
        raise UserError(f"{args.samples} exists: remove it, or give --samples another name")
    from cubit_jax.evaluate import harness, tasks
    from cubit_jax.parallel import cluster
    from cubit_jax.run import weights

    with cluster.job():
        model = harness.CubitLM(weights.load(args.model, args.step), args.max_length)
        names, manager = tasks.find_tasks(args.tasks.replace(",", " ").split(), args.task_dir)
        report = tasks.run_tasks(model, names, manager, args.limit, args.shots)
    if not cluster.is_leader():
        return
    rows = tasks.scores(report)
    tasks.keep_scores(args.model, model, args.limit, rows)
    show(rows, COLUMNS, args.json)
    if args.samples:
        tasks.write_samples(report, args.samples)
