"""Small files in a run folder, which may be on object storage."""

import os
from os import PathLike

import fsspec
from etils import epath

from cubit_jax.errors import UserError
from cubit_jax.paths import atomic


def is_remote(path: str | PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def resolve(path: str | PathLike[str]) -> epath.Path:
    if "://" not in os.fspath(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    if not os.fspath(path).startswith("gs://"):
        raise UserError(f"{path} must be on a file system or under gs://, the one object store that Orbax writes to")
    # Other processes write here too, so a remembered listing would be wrong.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(path)


def write_whole(path: epath.Path, content: str | bytes) -> None:
    """Leave the old content or the new, whenever the process or the machine dies."""
    content = content.encode() if isinstance(content, str) else content
    if is_remote(path):
        path.write_bytes(content)
        return
    with atomic(path, path.with_name(f".{path.name}.{os.getpid()}")) as file:
        file.write(content)
