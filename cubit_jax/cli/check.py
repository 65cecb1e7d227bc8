"""cubit check"""

import argparse
from pathlib import Path
from typing import Any

from cubit_jax.cli._options import positive
from cubit_jax.util.errors import UserError


def register(commands: Any) -> None:
    parser = commands.add_parser("check", help="test and time every implementation on this machine's accelerator")
    parser.add_argument("--mixer", metavar="NAME", help="test this mixer instead: leaks, decoding, gradients, sharding")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="for --mixer's small model")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the report here, as it grows")
    parser.add_argument("--only", metavar="WORDS", help="run only the parts whose names have all these words")
    parser.add_argument("--jobs", type=positive, metavar="N", help="parts that compile at once (default: by the cores)")
    parser.add_argument("--limit", type=positive, default=150, metavar="SECONDS", help="for each part (default: 150)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from cubit_jax.check.parts import for_mixer
    from cubit_jax.check.report import Report
    from cubit_jax.check.run import check
    from cubit_jax.config.plugins import check_may_exist

    parts = None
    if args.mixer:
        check_may_exist(args.mixer)
        parts = for_mixer(args.mixer, args.overrides)
    elif args.overrides:
        raise UserError("key=value is only for --mixer")
    report = Report(args.json, args.out and args.out.expanduser())
    return 0 if check(report, args.only, args.jobs, args.limit, parts) else 1
