"""A name for the content of local files, which copying or touching them does not change."""

import math
import os
import zlib
from contextlib import suppress

from cubit_jax.data.files import File
from cubit_jax.data.tokenizer import digest
from cubit_jax.data.workers import ahead
from cubit_jax.util.paths import atomic, cache_folder
from cubit_jax.util.progress import progress

VERSION = 1
BLOCK = 2**20
REMEMBER_FROM = 2**28  # Bytes. Less is read again sooner than it is worth remembering.


def content_digest(files: list[File], most: int) -> str:
    """Of every byte, or past `most` bytes of evenly spaced blocks. It is remembered until a file is written to."""
    files = list(dict.fromkeys(file.archive or file for file in files if file.local))
    total = sum(file.size for file in files)
    changed = [(file.path, file.size, file.stamp, os.stat(file.path).st_ctime_ns) for file in files]
    memo = cache_folder() / "checksums" / digest(VERSION, most, changed)
    with suppress(OSError):
        return memo.read_text()
    stride = BLOCK * max(math.ceil(total / most), 1)
    blocks, sums = [(file, start) for file in files for start in range(0, file.size, stride)], []
    with progress("Checking the corpus, MiB", len(blocks)) as update:
        for found in ahead(lambda block: zlib.crc32(block[0].read(block[1], block[1] + BLOCK)), blocks, 8, 32):
            sums.append(found)
            update(len(sums))
    if total >= REMEMBER_FROM:
        with suppress(OSError):  # The cache may be read-only.
            memo.parent.mkdir(parents=True, exist_ok=True)
            with atomic(memo, memo.with_suffix(f".{os.urandom(8).hex()}")) as file:
                file.write(digest(sums).encode())
    return digest(sums)
