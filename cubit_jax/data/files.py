"""One file and its bytes, here or through fsspec."""

import errno
import io
import os
import posixpath
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import fsspec

from cubit_jax.data.network import describe, passes, patiently
from cubit_jax.util.errors import PassingError, UserError


@dataclass(frozen=True)
class File:
    fs: Any
    path: str
    size: int
    stamp: str = ""  # Changes when the content does.
    archive: "File | None" = None  # The tar or zip file that this one is in, and that it is read through.
    entry: Any = field(default=None, compare=False)  # Its ZipInfo or TarInfo. For an archive, any damage found.

    @property
    def local(self) -> bool:
        return "file" in self.fs.protocol

    @property
    def url(self) -> str:
        return self.path if self.local else self.fs.unstrip_protocol(self.path)

    @property
    def place(self) -> str:
        """The path without a URL's query."""
        return self.path if self.local else self.path.partition("?")[0]

    @property
    def name(self) -> str:
        return posixpath.basename(self.place).lower()

    def open(self, buffer: int = 2**22, until: int | None = None) -> BinaryIO:
        """Little is fetched ahead past `until`."""
        if self.local:
            return open(self.path, "rb")
        return io.BufferedReader(_Remote(self, self.size if until is None else until), buffer)

    def read(self, start: int, stop: int) -> bytes:
        with self.open(buffer=1) as stream:
            stream.seek(start)
            return stream.read(stop - start)


class _Remote(io.RawIOBase):
    """Reads by range. A reply that fails or falls short is asked for again, and is never taken for the end."""

    def __init__(self, file: File, until: int):
        self.file, self.until, self.position, self.whole = file, until, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = (0, self.position, self.file.size)[whence] + offset
        return self.position

    def readinto(self, buffer: Any) -> int:
        start, stop = self.position, min(self.position + len(buffer), self.file.size)
        stop = min(stop, max(start, self.until) + 2**18)
        if start >= stop:
            return 0
        buffer[: stop - start] = self.whole[start:stop] or self._fetch(start, stop)
        self.position = stop
        return stop - start

    def _fetch(self, start: int, stop: int) -> bytes:
        fs = self.file.fs
        options = {} if fs.async_impl else {"cache_type": "none"}  # The others read through a file, and 5 MiB ahead.

        def fetch() -> bytes:
            try:
                data = fs.cat_file(self.file.path, start=start, end=stop, **options)
            except ValueError:  # The server ignores ranges.
                data = fs.cat_file(self.file.path, **options)
            if len(data) == stop - start:
                return data
            if len(data) == self.file.size:
                self.whole = data
                return data[start:stop]
            raise ConnectionError(f"{len(data):,} bytes came instead of {stop - start:,}")

        try:
            return patiently(fetch, self.file.url, answered_before=True)
        except PassingError:
            raise
        except Exception as error:  # Each file system has exceptions of its own.
            raise _refused(self.file.url, error) from None


def _refused(url: str, error: Exception) -> UserError:
    return UserError(f"Cannot read {url} ({describe(error)}). Check the address, and your access to it.")


def failed_read(error: BaseException | None) -> bool:
    """Whether the bytes never came, which says nothing against them. A format's library may have renamed the error."""
    if error is None:
        return False
    by_system = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)  # Bad offsets give EINVAL.
    return by_system or isinstance(error, UserError | PassingError | MemoryError) or failed_read(error.__context__)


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
    headers = {"Accept-Encoding": "identity"}  # Ranges need that.
    return {"client_kwargs": client, "headers": headers, "retries": 0}  # `patiently` does the asking again.


def find(url: str) -> File | None:
    """The file at exactly this path, if there is one."""
    fs, path = locate(url)
    info = look_up(fs, path)
    return as_file(fs, info) if info and info["type"] == "file" else None


def look_up(fs: Any, path: str) -> dict:
    if "file" not in fs.protocol and "*" in path:
        return {}
    return ask(fs, "info", path) or {}


def ask(fs: Any, name: str, path: str, **options: Any) -> Any:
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


def as_file(fs: Any, info: dict) -> File:
    if info["size"] is None:  # A web page's links come without sizes.
        info = look_up(fs, info["name"]) or info
    if info.get("mimetype") == "text/html" and ".htm" not in info["name"]:
        raise UserError(f"{info['name']} is a web page. Give the address of the file itself, or a glob.")
    if info["size"] is None:
        raise UserError(f"The server gives no size for {info['name']}, so a cut could go unseen. Download it first.")
    keys = "mtime", "ETag", "etag", "blob_id", "Last-Modified"
    return File(fs, info["name"], info["size"], next((str(info[key]) for key in keys if key in info), ""))
