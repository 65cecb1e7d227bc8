"""Compressed files, and the files in tar and zip archives, all read in place."""

import bz2
import gzip
import lzma
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

from compression import zstd

from cubit_jax.data.files import File, failed_read

CODECS: dict[str, Any] = {"gz": gzip, "zst": zstd, "zstd": zstd, "xz": lzma, "bz2": bz2}
COMPRESSED = re.compile(r"\.t?(gz|zstd?|xz|bz2)(\.\d+)?$")
ARCHIVE = re.compile(r"\.(zip|tar(\.(gz|zstd?|xz|bz2))?|t(gz|zst|xz|bz2))(\.\d)?$")


def is_compressed(file: File) -> bool:
    return bool(COMPRESSED.search(file.name))


def unpacked(file: File, raw: BinaryIO) -> BinaryIO:
    if not (match := COMPRESSED.search(file.name)):
        return raw
    if not file.size:
        raise EOFError("it is empty")
    return CODECS[match[1]].open(raw)


def members(archive: File) -> list[File]:
    """The regular files in an archive. If it is damaged, the archive itself follows those that are whole."""
    found: list[File] = []
    try:
        with archive.open(buffer=2**22 if is_compressed(archive) else 2**16) as raw:
            for name, size, entry in _zip_entries(raw) if _is_zip(archive) else _tar_entries(unpacked(archive, raw)):
                inner = posixpath.normpath(name.replace("\\", "/")).lstrip("/")  # PowerShell writes backslashes.
                found.append(replace(archive, path=f"{archive.place}/{inner}", size=size, archive=archive, entry=entry))
    except Exception as error:  # Each format has exceptions of its own.
        if failed_read(error):
            raise
        return [*found[:-1], replace(archive, entry=error)]
    return found


@contextmanager
def opened(archive: File) -> Iterator[Callable[[File], Any]]:
    """Yields a function that opens a member."""
    with archive.open() as raw:
        if _is_zip(archive):
            with zipfile.ZipFile(raw) as zipped:
                yield lambda member: zipped.open(member.entry)
        else:
            with tarfile.open(fileobj=unpacked(archive, raw), mode="r:") as tar:
                yield lambda member: tar.extractfile(member.entry)


def _is_zip(archive: File) -> bool:
    return bool(re.search(r"\.zip(\.\d)?$", archive.name))


def _zip_entries(raw: BinaryIO) -> Iterator[tuple[str, int, Any]]:
    with zipfile.ZipFile(raw) as zipped:
        for entry in zipped.infolist():
            if not entry.filename.endswith(("/", "\\")):
                yield entry.filename, entry.file_size, entry


def _tar_entries(stream: BinaryIO) -> Iterator[tuple[str, int, Any]]:
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        yield from ((entry.name, entry.size, entry) for entry in tar if entry.isfile())
        # The library takes a missing or broken header for the end. A true end is two blocks of zeros.
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("its end is missing")
        while block := stream.read(2**20):  # A compressed file's checksum comes last.
            if block.strip(b"\0"):
                raise ValueError("data follow its end")
