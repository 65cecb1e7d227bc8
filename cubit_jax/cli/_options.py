"""Arguments and output that several commands share."""

import argparse
from collections.abc import Sequence


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a preset or a YAML file; join several with +")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as train.steps=100")


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def positives(text: str) -> list[int]:
    return list(dict.fromkeys(positive(part) for part in text.rstrip(", ").split(",")))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in (header, *rows))
