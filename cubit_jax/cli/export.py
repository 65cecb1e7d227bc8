"""cubit export"""

import argparse
from typing import Any

from cubit_jax.cli._options import add_model


def register(commands: Any) -> None:
    parser = commands.add_parser("export", help="write a checkpoint as safetensors, config and tokenizer")
    add_model(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder, or an earlier export")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from cubit_jax.run.weights import export

    trained = export(args.model, args.out, args.step)
    print(f"Exported {trained.model.parameter_count():,} parameters at step {trained.step} to {args.out}")
