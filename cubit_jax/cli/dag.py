"""`cubit dag fit`."""

import argparse
from pathlib import Path

from cubit_jax.cli._options import picture


def register(commands: argparse._SubParsersAction) -> None:
    group = commands.add_parser("dag", help="learn a causal graph from a table")
    parser = group.add_subparsers(required=True, metavar="ACTION").add_parser(
        "fit",
        help="fit an acyclic graph to a CSV file",
        description="Fit an acyclic graph to a table. The method assumes linear effects with equal noise variances, "
        "and its result depends on the columns' scale.",
    )
    add = parser.add_argument
    add("table", type=Path, metavar="TABLE.csv", help="a header of names, then a row of numbers for each sample")
    add("--out", type=Path, required=True, metavar="EDGES.csv", help="where to write from,to,weight")
    add("--plot", type=picture, metavar="FILE", help="also draw the graph, as .png, .svg or .pdf")
    add("--engine", choices=["solver", "transformer"], default="solver", help="what runs the updates (default: solver)")
    add("--forbid", nargs=2, action="append", default=[], metavar=("FROM", "TO"), help="rule out an edge; repeatable")
    add("--forbid-file", type=Path, metavar="FILE.csv", help="rule out the edges in this file's columns from and to")
    add("--standardize", action="store_true", help="scale each column to unit variance; directions become unreliable")
    add("--l1", type=float, default=0.05, help="larger gives fewer edges (default: %(default)s)")
    add("--threshold", type=float, default=0.3, help="drop edges no stronger than this (default: %(default)s)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from cubit_jax.dag.job import fit_table

    options = "plot", "engine", "forbid", "forbid_file", "standardize", "l1", "threshold"
    edges = fit_table(args.table, args.out, **{name: getattr(args, name) for name in options})
    print(f"Wrote {edges} edge{'' if edges == 1 else 's'} to {args.out}")
