"""The process of one part. It tells its parent "ready" if it wants the machine to itself, and then its result."""

import faulthandler
import json
import os
import sys
from dataclasses import asdict
from importlib import import_module

import jax

from cubit_jax.check.parts import Part


def main(part: Part, limit: float) -> None:
    parent = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What libraries print is for the log.
    faulthandler.enable()
    faulthandler.dump_traceback_later(limit, exit=True)  # It shows where a part hung, and works without the parent.
    if not part.all_devices:
        jax.config.update("jax_cuda_visible_devices", "0")

    def wait_for_turn() -> None:
        faulthandler.cancel_dump_traceback_later()
        print("ready", file=parent)
        if not sys.stdin.readline():
            os._exit(1)  # The parent has gone.
        faulthandler.dump_traceback_later(limit, exit=True)

    module, name = part.function.rsplit(".", 1)
    result = getattr(import_module(module), name)(wait_for_turn, **part.arguments)
    print(json.dumps(asdict(result)), file=parent)


if __name__ == "__main__":
    main(Part(**json.loads(sys.argv[1])), float(sys.argv[2]))
