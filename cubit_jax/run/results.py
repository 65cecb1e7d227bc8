"""Keeps each evaluation in RUN/results/, where `cubit compare` finds it."""

import json
import re
from os import PathLike
from typing import Any

from etils import epath

from cubit_jax.data.tokenizer import digest
from cubit_jax.run.files import is_run, resolve, write_whole
from cubit_jax.util.errors import UserError
from cubit_jax.util.progress import say

VERSION = 1
_NAME = re.compile(r"(perplexity|tasks|probe)-.*\.json")


def keep(run: str | PathLike[str], kind: str, step: int, weights: str, settings: Any, content: dict[str, Any]) -> None:
    """The same `settings` on the same weights replace their file. An export is left as it was written."""
    if not is_run(resolve(run)):
        return
    path = resolve(run) / "results" / f"{kind}-{step}-{digest(settings)[:12]}.json"
    try:
        path.parent.mkdir(exist_ok=True)
        write_whole(path, json.dumps({"version": VERSION, "step": step, "weights": weights} | content, indent=2))
        say(f"Kept in {path}")
    except OSError as error:
        say(f"The result is not kept in {path.parent}: {error.strerror or error}")


def kept(run: epath.Path) -> list[tuple[str, dict[str, Any]]]:
    """The kind and the content of each of a run's results."""
    folder = run / "results"  # epath's glob would take brackets in the run's name for a pattern.
    files = sorted(path for path in folder.iterdir() if _NAME.fullmatch(path.name)) if folder.exists() else []
    results = [(path.name.split("-")[0], json.loads(path.read_bytes())) for path in files]
    if any(content["version"] > VERSION for _, content in results):
        raise UserError(f"{folder} is from a newer cubit-jax: upgrade")
    return results
