"""Small files in a run folder, which may be on object storage."""

import os
from os import PathLike

import fsspec
from etils import epath

from cubit_jax.paths import atomic, is_remote


def resolve(path: str | PathLike[str]) -> epath.Path:
    if not is_remote(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    # Other processes write here too, so a remembered listing would be wrong.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(path)


def is_run(folder: epath.Path) -> bool:
    return (folder / "run.json").exists()


def write_whole(path: epath.Path, content: str | bytes) -> None:
    """Leave the old content or the new, whenever the process or the machine dies."""
    content = content.encode() if isinstance(content, str) else content
    if is_remote(path):
        path.write_bytes(content)
        return
    with atomic(path, path.with_name(f".{path.name}.{os.getpid()}")) as file:
        file.write(content)
