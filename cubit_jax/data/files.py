"""Finding files and reading their bytes, here or through fsspec."""

import io
import json
import os
import posixpath
import re
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import fsspec

from cubit_jax.data.network import describe, passes, patiently
from cubit_jax.util.errors import PassingError, UserError

PIECE_BYTES = 2**22
RUN_FILES = {"run.json": {"version", "corpus", "tokenizer", "parameters"}, "lease.json": {"id", "machine", "pid"}}
NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


@dataclass(frozen=True)
class File:
    fs: Any
    path: str
    size: int
    stamp: str = ""  # Changes when the content does.

    @property
    def local(self) -> bool:
        return "file" in self.fs.protocol

    @property
    def url(self) -> str:
        return self.path if self.local else self.fs.unstrip_protocol(self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path if self.local else self.path.partition("?")[0]).lower()

    def open(self, buffer: int = 2**22) -> BinaryIO:
        return open(self.path, "rb") if self.local else io.BufferedReader(_Remote(self), buffer)

    def read(self, start: int, stop: int) -> bytes:
        with self.open(buffer=1) as stream:
            stream.seek(start)
            return stream.read(stop - start)


@dataclass(frozen=True)
class Piece:
    """A text file, an archive, a Parquet row group, or a range of JSON Lines or of a TFDS data set.

    `read(piece, fields, first)` yields (number, record, bytes read) from record `first` on. A record is a dict with
    those fields, the bytes of a line of JSON, or a bytearray of text. A new format needs only such a function.
    """

    read: Callable[["Piece", list[str], int], Iterator[tuple[int, Any, int]]]
    file: File
    size: int
    start: int = 0
    stop: int = 0
    handle: Any = None
    expansion: float = 1  # Bytes of text to a byte of the file, roughly.


class _Remote(io.RawIOBase):
    """Reads by range. A reply that fails or falls short is asked for again, and is never taken for the end."""

    def __init__(self, file: File):
        self.file, self.position, self.whole = file, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = (0, self.position, self.file.size)[whence] + offset
        return self.position

    def readinto(self, buffer: Any) -> int:
        start, stop = self.position, min(self.position + len(buffer), self.file.size)
        if start >= stop:
            return 0
        buffer[: stop - start] = self.whole[start:stop] or self._fetch(start, stop)
        self.position = stop
        return stop - start

    def _fetch(self, start: int, stop: int) -> bytes:
        fs = self.file.fs
        options = {} if fs.async_impl else {"cache_type": "none"}  # The others read through a file, and 5 MiB ahead.

        def ask() -> bytes:
            data = fs.cat_file(self.file.path, start=start, end=stop, **options)
            if len(data) == stop - start:
                return data
            if len(data) == self.file.size:  # The server ignores ranges.
                self.whole = data
                return data[start:stop]
            raise ConnectionError(f"{len(data):,} bytes came instead of {stop - start:,}")

        try:
            return patiently(ask, self.file.url, answered_before=True)
        except PassingError:
            raise
        except Exception as error:  # Each file system has exceptions of its own.
            raise _refused(self.file.url, error) from None


def _refused(url: str, error: Exception) -> UserError:
    return UserError(f"Cannot read {url} ({describe(error)}). Check the address, and your access to it.")


def locate(url: str) -> tuple[Any, str]:
    """The file system of a path or URL, and the path within it."""
    if "://" not in url:
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(url))
    try:
        return fsspec.core.url_to_fs(url, **_web_options() if url.startswith("http") else {})
    except ImportError as error:
        raise UserError(f"Cannot open {url}: {error}. For s3:// and gs://, install the cloud extra.") from None
    except ValueError as error:
        raise UserError(f"Cannot open {url}: {error}.") from None


def _web_options() -> dict[str, Any]:
    from aiohttp import ClientTimeout

    client = {"trust_env": True, "timeout": ClientTimeout(sock_connect=30, sock_read=60)}
    return {"client_kwargs": client, "headers": {"Accept-Encoding": "identity"}}  # Ranges need that.


def find(url: str) -> File | None:
    """The file at exactly this path, if there is one."""
    fs, path = locate(url)
    info = _info(fs, path)
    return _file(fs, info) if info and info["type"] == "file" else None


def list_files(url: str) -> list[File]:
    """The files that a path, folder or glob names, in order."""
    if url == "stdlib":
        fs, root = locate(sysconfig.get_path("stdlib"))
        files = _walk(fs, fs.info(root), set(), NOT_STDLIB)
        return [file for file in files if file.name.endswith(".py") and not file.name.startswith("_sysconfig")]
    fs, path = locate(url)
    if info := _info(fs, path) or _info(fs, path + ".bin"):  # Megatron names a pair of files by their prefix.
        matches = [info]
    else:
        fixed = len(re.split(r"[*?\[]", path)[0].rpartition("/")[0])
        found = _ask(fs, "glob", path, detail=True) if fsspec.core.has_magic(path) else {}
        found = {name: info for name, info in (found or {}).items() if not re.search(r"/\.|__pycache__", name[fixed:])}
        folders = {posixpath.dirname(name) for name in found}
        ours = [f"{name}/" for name in folders if len(name) > fixed and _ours(fs, _ask(fs, "ls", name, detail=True))]
        matches = [found[name] for name in sorted(found) if not name.startswith(tuple(ours))]
    if not matches:
        raise UserError(f"Nothing is at {url}. Give the path of a file, a folder, a glob or a token store.")
    seen: set[str] = set()
    return [file for match in matches for file in _walk(fs, match, seen, set())]


def _walk(fs: Any, info: dict, seen: set[str], ignore: set[str]) -> Iterator[File]:
    if info.get("islink"):
        info = _info(fs, os.path.realpath(info["name"])) | {"name": info["name"]}
    if info.get("type") == "file":
        yield _file(fs, info)
    elif info.get("type") != "directory":
        raise UserError(f"{info['name']} is a broken link, a pipe or a device. Only files and folders can be read.")
    elif (real := os.path.realpath(info["name"])) not in seen:
        seen.add(real)
        entries = _ask(fs, "ls", info["name"], detail=True) or []
        for entry in [] if _ours(fs, entries) else sorted(entries, key=lambda entry: entry["name"]):
            name = posixpath.basename(entry["name"])
            if name and not name.startswith(".") and name not in {"__pycache__", "__MACOSX", "Thumbs.db", *ignore}:
                yield from _walk(fs, entry, seen, ignore)


def _ours(fs: Any, entries: list[dict]) -> bool:
    """Whether these are the contents of a token store, a saved model or a run folder, however new."""
    named = {posixpath.basename(entry["name"].rstrip("/")): entry for entry in entries}
    marks = {".preparing"}, {"store.json", "tokenizer.json"}, {"model.safetensors", "tokenizer.json"}
    if any(mark <= named.keys() for mark in marks):
        return True
    return any(name in named and keys <= _keys(fs, named[name]) for name, keys in RUN_FILES.items())


def _keys(fs: Any, info: dict) -> set[str]:
    """Of a small JSON object. Other tools use the same file names, but not with the same keys."""
    try:
        found = json.loads(_file(fs, info).read(0, 2**22))
    except (ValueError, RecursionError, FileNotFoundError, IsADirectoryError):
        return set()
    return set(found) if isinstance(found, dict) else set()


def _info(fs: Any, path: str) -> dict:
    if "file" not in fs.protocol and "*" in path:
        return {}
    return _ask(fs, "info", path) or {}


def _ask(fs: Any, name: str, path: str, **options: Any) -> Any:
    """Calls a method of a file system. Returns None if nothing is at the path."""
    method = getattr(fs, name)
    try:
        if "file" in fs.protocol:
            return method(path, **options)
        return patiently(lambda: method(path, **options), path, answered_before=False)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:  # Each file system has exceptions of its own.
        if passes(error):
            raise
        raise _refused(path, error) from None


def _file(fs: Any, info: dict) -> File:
    if info["size"] is None:  # A web page's links come without sizes.
        info = _info(fs, info["name"]) or info
    if info.get("mimetype") == "text/html" and ".htm" not in info["name"]:
        raise UserError(f"{info['name']} is a web page. Give the address of the file itself, or a glob.")
    if info["size"] is None:
        raise UserError(f"The server gives no size for {info['name']}, so a cut could go unseen. Download it first.")
    keys = "mtime", "ETag", "etag", "blob_id", "Last-Modified"
    return File(fs, info["name"], info["size"], next((str(info[key]) for key in keys if key in info), ""))
