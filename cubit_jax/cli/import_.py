"""cubit import"""

import argparse
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "import", help="make a run folder from a Llama, Mistral, Qwen or Cubit model of transformers"
    )
    parser.add_argument("model", metavar="MODEL", help="a hub name, such as HuggingFaceTB/SmolLM2-135M, or a folder")
    parser.add_argument("--run-dir", required=True, metavar="DIR", help="the run folder to make")
    parser.add_argument("--mixer", choices=["cubit"], help="turn its attention layers into Cubit layers")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from cubit_jax.convert.importing import import_model

    made = import_model(args.model, args.run_dir, args.mixer)
    print(f"Imported {made.facts['parameters']:,} parameters into {args.run_dir}")
