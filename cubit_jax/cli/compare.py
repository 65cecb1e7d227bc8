"""cubit compare"""

import argparse
from typing import Any

from cubit_jax.cli._options import file_of
from cubit_jax.util.progress import say


def register(commands: Any) -> None:
    parser = commands.add_parser("compare", help="tables and plots of several runs, with gaps to a baseline")
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run folder, or a sweep's folder of runs")
    report = file_of(".html", ".md", ".csv")
    add("--out", type=report, default="comparison.html", metavar="FILE", help=".html, .md or .csv (%(default)s)")
    add("--baseline", help="key=value, a variant's name or a run folder (default: model.mixer=attention)")
    add("--best-over", metavar="KEY", help="compare each arm at its best value of this, as chosen by its lowest seed")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from cubit_jax.compare import pages, report
    from cubit_jax.compare.groups import compare

    comparison, kind = compare(args.runs, args.baseline, args.best_over), args.out.suffix.lower()
    for note in comparison.notes:
        say(note)
    if kind == ".csv":
        pages.write(pages.as_csv(report.rows(comparison), args.out))
    else:
        pages.write((pages.as_html if kind == ".html" else pages.as_markdown)(report.blocks(comparison), args.out))
    print(args.out)
