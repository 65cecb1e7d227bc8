"""Moves out of a resumed run's way what it would otherwise overwrite, or be credited with."""

import re
import time

from etils import epath

from cubit_jax.run import metrics
from cubit_jax.run.files import write_whole
from cubit_jax.run.folder import Run
from cubit_jax.util.errors import DamageError
from cubit_jax.util.progress import say

_RESULT = re.compile(r"[a-z]+-(\d+)-.*\.json")


def checkpoints(folder: epath.Path, damaged: dict[int, DamageError]) -> None:
    for step, error in damaged.items():
        path, aside = folder / "checkpoints" / str(step), folder / "damaged" / f"{step}-{time.time_ns()}"
        aside.parent.mkdir(exist_ok=True)
        write_whole(aside.with_suffix(".txt"), f"{error}\n")  # On object storage, this makes the folder.
        path.rename(aside)
        say(f"Set {path} aside as {aside}")


def later_work(run: Run, step: int) -> None:
    """When a run goes back to `step` from a checkpoint that is lost, keep its log and that checkpoint's results."""
    results = run.folder / "results"
    paths = list(results.iterdir()) if results.exists() else []
    later = [path for path in paths if (name := _RESULT.fullmatch(path.name)) and int(name[1]) > step]
    if not later and step >= (run.facts["checkpoint"] or {"step": 0})["step"]:
        return
    aside = run.folder / "superseded" / f"{step}-{time.time_ns()}"
    aside.mkdir(parents=True)
    if (log := run.folder / metrics.NAME).exists():
        write_whole(aside / metrics.NAME, log.read_bytes())
    for path in (*later, *(path for path in paths if path.name == "sweep.json")):
        path.rename(aside / path.name)
    say(f"The run had gone beyond step {step}. Its log and results from then are kept in {aside}")
