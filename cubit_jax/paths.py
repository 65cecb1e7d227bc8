"""Where the package keeps things, and how it writes them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def cache_folder() -> Path:
    """Token stores made on the way, and compiled programs. All of it can be made again."""
    return Path(os.environ.get("CUBIT_CACHE") or Path.home() / ".cache" / "cubit")


def shipped(name: str) -> Path:
    """`configs` or `launch`: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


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
