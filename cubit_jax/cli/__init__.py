"""The `cubit` command. Each module here has a `register(commands)`, and imports JAX only once it runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

from cubit_jax import __version__
from cubit_jax.util.errors import BUG, explain


def main(argv: Sequence[str] | None = None) -> int:
    # In the C locale, Python could neither name nor print users' text.
    if argv is None and sys.getfilesystemencoding() == "ascii" and "utf8" not in sys._xoptions:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    parser = argparse.ArgumentParser(prog="cubit", description="Pretrain and evaluate Cubit language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in iter_modules(__path__):
        if not module.name.startswith("_"):
            import_module(f"{__name__}.{module.name}").register(commands)
    args, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # Overrides may also follow the options.
        args.overrides += rest
    try:
        return args.run(args) or 0
    except Exception as error:
        code, message = explain(error)
        if code == BUG:
            raise
        print(f"cubit: {message}", file=sys.stderr)
        return code
    except KeyboardInterrupt:
        return 130
