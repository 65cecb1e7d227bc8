"""What the commands that read weights share."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from cubit_jax.cli._options import table


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="RUN", help="a run folder or an export")
    parser.add_argument("--step", type=int, help="the checkpoint (default: the latest)")


def show(results: Sequence[dict[str, Any]], formats: dict[str, str], as_json: bool) -> None:
    """Print all of `results` as JSON, or a table of the keys in `formats`."""
    rows = [["-" if row[key] is None else format(row[key], spec) for key, spec in formats.items()] for row in results]
    print(json.dumps(results, indent=2) if as_json else table(list(formats), rows), flush=True)
