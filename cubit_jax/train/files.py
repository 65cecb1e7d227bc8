"""Small files in a run folder, which may be on object storage."""

import os
from os import PathLike

from etils import epath


def is_remote(path: str | PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def resolve(path: str | PathLike[str]) -> epath.Path:
    return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))


def write_whole(path: epath.Path, content: str | bytes) -> None:
    """Leave the old content or the new, whenever the process or the machine dies."""
    content = content.encode() if isinstance(content, str) else content
    if is_remote(path):
        path.write_bytes(content)
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
