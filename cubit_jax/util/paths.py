"""Where the package keeps things, and how it writes them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cubit_jax.util.errors import UserError


def cache_folder() -> Path:
    """Token stores made on the way, and compiled programs. All of it can be made again."""
    return Path(os.environ.get("CUBIT_CACHE") or Path.home() / ".cache" / "cubit")


def shipped(name: str) -> Path:
    """`configs` or `launch`: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Whether a path of a run or an export is in a bucket. Any other URL is refused."""
    if "://" in (text := os.fspath(path)) and not text.startswith("gs://"):
        raise UserError(f"{path} must be on a file system or under gs://, the one object store that Orbax writes to")
    return text.startswith("gs://")


@contextmanager
def atomic(path: os.PathLike[str], draft: os.PathLike[str]) -> Iterator[BinaryIO]:
    """Writes `draft` and renames it, so `path` has its old content or the new whenever the machine dies."""
    try:
        with open(draft, "w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
