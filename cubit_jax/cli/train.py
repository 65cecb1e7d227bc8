"""cubit train"""

import argparse
from typing import Any

from cubit_jax.cli._options import add_config


def register(commands: Any) -> None:
    parser = commands.add_parser("train", help="train a model; the same command again resumes")
    add_config(parser)
    parser.add_argument("--run-dir", metavar="DIR", help="the run's folder (default: runs/CONFIG)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pathlib import Path

    from cubit_jax.config.presets import check_has_corpus, read_layers
    from cubit_jax.config.schema import load_config
    from cubit_jax.parallel import cluster
    from cubit_jax.train.job import train

    config = load_config(args.config, args.overrides)
    check_has_corpus(read_layers(args.config), args.overrides)
    folder = args.run_dir or f"runs/{Path(args.config).name.removesuffix('.yaml')}"
    step, signal = train(config, folder, may_exit=True)
    if cluster.is_leader():
        print(f"{'Stopped' if signal else 'Finished'} at step {step}, saved in {folder}")
    return 128 + signal if signal else 0
