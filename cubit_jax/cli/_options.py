"""Arguments and output that several commands share."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a preset or a YAML file; join several with +")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as train.steps=100")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="RUN", help="a run folder or an export")
    parser.add_argument("--step", type=int, help="the checkpoint (default: the latest)")


def file_of(*suffixes: str) -> Callable[[str], Path]:
    def file(text: str) -> Path:
        if Path(text).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{text!r} must end in {', '.join(suffixes[:-1])} or {suffixes[-1]}")
        return Path(text).expanduser()

    return file


picture = file_of(".png", ".svg", ".pdf")


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def positives(text: str) -> list[int]:
    return list(dict.fromkeys(positive(part) for part in text.rstrip(", ").split(",")))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in (header, *rows))


def show(results: Sequence[dict[str, Any]], formats: dict[str, str], as_json: bool) -> None:
    """Print all of `results` as JSON, or a table of the keys in `formats`."""
    rows = [["-" if row[key] is None else format(row[key], spec) for key, spec in formats.items()] for row in results]
    print(json.dumps(results, indent=2) if as_json else table(list(formats), rows), flush=True)
