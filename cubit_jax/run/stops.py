"""stopped.json, which says why a run's jobs ended."""

import json
import threading
from contextlib import suppress

from etils import epath

from cubit_jax.run.files import is_run, read_object, write_whole

NAME = "stopped.json"
KILLED = "killed, or cut off without a word"
_PATIENCE = 5  # Seconds.


def why_stopped(folder: epath.Path, running: bool) -> str | None:
    """Why the latest job that has ended did so. A job that began and left no reason was killed."""
    if not (noted := read_object(folder / NAME)):
        return None
    return noted.get("before") if running else noted.get("why") or KILLED


def note_start(folder: epath.Path) -> None:
    write_whole(folder / NAME, json.dumps({"version": 1, "before": why_stopped(folder, running=False)}))


def note_stop(folder: epath.Path, why: str, begun: bool = True) -> None:
    """Once a job has `begun`, the first reason stands: its other processes fail only in consequence.

    The storage may be what ended the job, so this neither raises nor waits for long.
    """

    def write() -> None:
        with suppress(Exception):
            if is_run(folder) and not (begun and "why" in read_object(folder / NAME)):
                write_whole(folder / NAME, json.dumps({"version": 1, "why": why.partition("\n")[0]}))

    thread = threading.Thread(target=write, daemon=True)
    thread.start()
    thread.join(_PATIENCE)
