"""The files that a path, a folder or a glob names."""

import json
import os
import posixpath
import re
import sysconfig
from collections.abc import Callable, Iterator
from typing import Any

import fsspec

from cubit_jax.data.files import File, as_file, ask, locate, look_up
from cubit_jax.util.errors import UserError

LeaveOut = Callable[[str, str], None]  # Takes the reason and the path.

HIDDEN = re.compile(r"(^|/)(\.|(__pycache__|__MACOSX|Thumbs\.db|desktop\.ini)(/|$))")
NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
RUN_FILES = {"run.json": {"version", "corpus", "tokenizer", "parameters"}, "lease.json": {"id", "machine", "pid"}}


def list_files(url: str, leave_out: LeaveOut = lambda reason, path: None) -> list[File]:
    """In sorted order."""
    if url == "stdlib":
        fs, root = locate(sysconfig.get_path("stdlib"))
        files = _walk(fs, fs.info(root), set(), NOT_STDLIB, lambda reason, path: None)
        return [file for file in files if file.name.endswith(".py") and not file.name.startswith("_sysconfig")]
    fs, path = locate(url)
    info = look_up(fs, path) or look_up(fs, path + ".bin")  # Megatron names a pair of files by their prefix.
    if not (matches := [info] if info else _glob(fs, path, leave_out)):
        raise UserError(f"Nothing is at {url}. Give the path of a file, a folder, a glob or a token store.")
    seen: set[str] = set()
    return [file for match in matches for file in _walk(fs, match, seen, set(), leave_out)]


def _glob(fs: Any, pattern: str, leave_out: LeaveOut) -> list[dict]:
    fixed = len(re.split(r"[*?\[]", pattern)[0].rpartition("/")[0])
    found = ask(fs, "glob", pattern, detail=True) if fsspec.core.has_magic(pattern) else {}
    found = {name: info for name, info in (found or {}).items() if not HIDDEN.search(name[fixed:])}
    ours = []
    for folder in sorted({posixpath.dirname(name) for name in found}):
        if len(folder) > fixed and (kind := _our_kind(fs, ask(fs, "ls", folder, detail=True))):
            leave_out(kind, folder)
            ours.append(f"{folder}/")
    return [found[name] for name in sorted(found) if not name.startswith(tuple(ours))]


def _walk(fs: Any, info: dict, seen: set[str], ignore: set[str], leave_out: LeaveOut) -> Iterator[File]:
    if info.get("islink"):
        info = look_up(fs, os.path.realpath(info["name"])) | {"name": info["name"]}
    if info.get("type") == "file":
        yield as_file(fs, info)
    elif info.get("type") != "directory":
        raise UserError(f"{info['name']} is a broken link, a pipe or a device. Only files and folders can be read.")
    elif (real := os.path.realpath(info["name"])) not in seen:
        seen.add(real)
        entries = ask(fs, "ls", info["name"], detail=True) or []
        if kind := _our_kind(fs, entries):
            leave_out(kind, info["name"])
            return
        for entry in sorted(entries, key=lambda entry: entry["name"]):
            if HIDDEN.search(name := posixpath.basename(entry["name"])):
                leave_out("hidden", entry["name"])
            elif name and name not in ignore:
                yield from _walk(fs, entry, seen, ignore, leave_out)


def _our_kind(fs: Any, entries: list[dict]) -> str | None:
    """What a folder with these contents is, if it is no part of a corpus. A new run has only its lease."""
    named = {posixpath.basename(entry["name"].rstrip("/")): entry for entry in entries}
    if ".preparing" in named or {"store.json", "tokenizer.json"} <= named.keys():
        return "a token store"
    if {"model.safetensors", "tokenizer.json"} <= named.keys():
        return "a saved model"
    if any(name in named and keys <= _keys(fs, named[name]) for name, keys in RUN_FILES.items()):
        return "a run folder"
    return None


def _keys(fs: Any, info: dict) -> set[str]:
    """Of a small JSON object. Other tools use the same file names, but not with the same keys."""
    try:
        found = json.loads(as_file(fs, info).read(0, 2**22))
    except (ValueError, RecursionError, FileNotFoundError, IsADirectoryError):
        return set()
    return set(found) if isinstance(found, dict) else set()
