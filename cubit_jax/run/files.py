"""Small files in a run folder, which may be on object storage."""

import json
import os
from collections.abc import Sequence
from os import PathLike
from typing import Any

import fsspec
from etils import epath

from cubit_jax.util.errors import UserError
from cubit_jax.util.paths import atomic, is_remote


def resolve(path: str | PathLike[str]) -> epath.Path:
    if not is_remote(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    # Other processes write here too, so a remembered listing would be wrong.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(path)


def read_object(path: epath.Path) -> dict[str, Any]:
    """A JSON object. It is empty if the file is absent or holds anything else, and a read that fails raises."""
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def is_run(folder: epath.Path) -> bool:
    """Other tools write a run.json too, but not with these keys."""
    return {"version", "corpus", "tokenizer", "parameters"} <= read_object(folder / "run.json").keys()


def find_runs(paths: Sequence[str]) -> list[epath.Path]:
    """A folder that is not a run stands for those directly inside it that have a run.json, sound or not."""
    found = []
    for folder in map(resolve, paths):
        inside = sorted(folder.iterdir()) if not is_run(folder) and folder.is_dir() else []
        runs = [path for path in inside if (path / "run.json").exists()]
        if not runs and not (folder / "run.json").exists():
            raise UserError(f"{folder} is neither a run folder nor a folder of runs: no run.json was found")
        found += runs or [folder]
    return list(dict.fromkeys(found))


def saved_steps(run: epath.Path) -> list[int]:
    """The steps whose checkpoints were written to the end."""
    try:
        paths = [path for path in (run / "checkpoints").iterdir() if path.name.isdecimal()]
    except FileNotFoundError:
        return []
    return sorted(int(path.name) for path in paths if not is_remote(run) or (path / "commit_success.txt").exists())


def write_whole(path: epath.Path, content: str | bytes) -> None:
    """Leave the old content or the new, whenever the process or the machine dies."""
    content = content.encode() if isinstance(content, str) else content
    if is_remote(path):
        path.write_bytes(content)
        return
    with atomic(path, path.with_name(f".{path.name}.{os.getpid()}")) as file:
        file.write(content)
