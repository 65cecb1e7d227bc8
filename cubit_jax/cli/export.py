"""cubit export"""

import argparse
from typing import Any

from cubit_jax.cli._options import add_model


def register(commands: Any) -> None:
    parser = commands.add_parser("export", help="write a checkpoint as safetensors, config and tokenizer")
    add_model(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--format", choices=["cubit-jax", "transformers"], default="cubit-jax", help="who will load it")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="for --format transformers")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from cubit_jax.convert import exporting
    from cubit_jax.run import weights
    from cubit_jax.util.errors import UserError

    if args.format == "transformers":
        trained = exporting.export(args.model, args.out, args.step, args.dtype)
    elif args.dtype != "float32":
        raise UserError("--dtype needs --format transformers. The default format keeps the weights exactly")
    else:
        trained = weights.export(args.model, args.out, args.step)
    print(f"Exported {trained.model.parameter_count():,} parameters at step {trained.step} to {args.out}")
