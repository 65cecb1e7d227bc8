"""Reading the tokens of a store at random."""

import hashlib
import io
import json
import mmap
import re
import resource
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np

from cubit_jax.data import split
from cubit_jax.data.files import File, find
from cubit_jax.data.tokenizer import Tokenizer, digest, parse_tokenizer
from cubit_jax.util.errors import DamageError, UserError

VERSION = 1
BLOCK = 4096  # Tokens under one checksum.
CHECK_AT_ONCE = 2**26  # A store of fewer tokens is checked whole on opening. Any store is checked as it is read.


def damaged(url: str, how: str) -> DamageError:
    return DamageError(f"{url} {how}. To prepare the corpus again, delete its folder first.")


class Shard:
    """A file of tokens: memory-mapped if it is local, and read by range if not."""

    def __init__(self, file: File, dtype: str, tokens: int, header: int = 0, sums: np.ndarray | None = None):
        self.file, self.dtype, self.tokens, self.header, self.sums = file, np.dtype(dtype), tokens, header, sums
        if file.size != (expected := header + tokens * self.dtype.itemsize):
            raise damaged(file.url, f"has {file.size:,} bytes instead of {expected:,}")
        self.view = None
        if file.local and file.size:
            with file.open() as stream:
                self.view = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))

    def read(self, start: int, stop: int) -> np.ndarray:
        first, last, size = start // BLOCK, -(-stop // BLOCK), self.dtype.itemsize
        low, high = self.header + first * BLOCK * size, self.header + last * BLOCK * size
        data = self.file.read(low, high) if self.view is None else self.view[low:high]
        blocks = (data[at : at + BLOCK * size] for at in range(0, len(data), BLOCK * size))
        if self.sums is not None and list(map(zlib.crc32, blocks)) != self.sums[first:last].tolist():
            raise damaged(self.file.url, f"has changed since it was written, between bytes {low:,} and {high:,}")
        return np.frombuffer(data, self.dtype, stop - start, start % BLOCK * size)


class Store:
    """Shards end to end. `held` lists the (start, length) of each stretch kept from training, in scoring order."""

    def __init__(self, label: str, shards: list[Shard], tokenizer: Tokenizer):
        self.label, self.shards, self.tokenizer = label, shards, tokenizer
        self.manifest: dict = {}  # Token files have none.
        self.edges = list(accumulate((shard.tokens for shard in shards), initial=0))
        self.total = self.edges[-1]

    def hold_out(self, held: np.ndarray, content: str, unscored: int = 0, cut: bool = True) -> "Store":
        """The last `unscored` stretches are only kept from training. With `cut`, what follows one starts a segment."""
        self.scored, self.cut = held[: len(held) - unscored], cut
        self.held, self.fingerprint = held, digest(content, self.tokenizer.fingerprint, sha(held.tobytes()))
        starts, lengths = held[np.argsort(held[:, 0])].T
        self.kept_starts = np.append(0, starts + lengths).data
        self.kept_edges = np.append(0, np.cumsum(np.append(starts, self.total) - self.kept_starts)).data
        self.tokens: int = self.kept_edges[-1]
        return self

    def read(self, start: int, stop: int) -> np.ndarray:
        """Tokens of both splits, in the order of the source."""
        parts = [self.shards[index].read(low, high) for index, low, high in _spans(self.edges, start, stop)]
        tokens = np.concatenate(parts or [np.empty(0)], dtype=np.int32, casting="unsafe")
        if parts and self.shards[0].sums is None and tokens.view(np.uint32).max() >= self.tokenizer.vocab_size:
            raise UserError(
                f"{self.label} holds the token {tokens.view(np.uint32).max()}, but the tokenizer has only "
                f"{self.tokenizer.vocab_size}. Set data.tokenizer to the one that made it."
            )
        return tokens

    def training(self, start: int, stop: int) -> np.ndarray:
        parts = []
        for index, low, high in _spans(self.kept_edges, start, stop):
            parts.append(self.read(self.kept_starts[index] + low, self.kept_starts[index] + high))
            if self.cut and index and not low:
                parts[-1][0] = self.tokenizer.eot
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0, np.int32)])

    def validation(self, limit: int) -> np.ndarray:
        starts, lengths = self.scored[:, 0], split.scored_lengths(self.scored[:, 1], limit)
        stretches = zip(starts[lengths > 0].tolist(), lengths[lengths > 0].tolist(), strict=True)
        return split.join_passages([self.read(at, at + length) for at, length in stretches], self.tokenizer.eot, limit)

    def check_if_small(self) -> None:
        if self.total < CHECK_AT_ONCE and self.shards[0].file.local:
            self.check()

    def check(self) -> None:
        for start in range(0, self.total, 2**22):
            self.read(start, min(start + 2**22, self.total))


def _spans(edges: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Cuts a range at the edges, into (part, start, stop) within each part."""
    while start < stop:
        index = bisect_right(edges, start) - 1
        end = min(stop, edges[index + 1])
        yield index, start - edges[index], end - edges[index]
        start = end


def sha(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_manifest(folder: str) -> dict | None:
    """The store.json of a finished store, or None if the path is no store."""
    if (
        folder == "stdlib"
        or re.search(r"^tfds://|://.*\?", folder)
        or not (file := find(f"{folder.rstrip('/')}/store.json"))
    ):
        return None
    try:
        manifest = json.loads(file.read(0, file.size))
        version = manifest["version"]
    except (ValueError, LookupError, TypeError):
        raise damaged(file.url, "is not the manifest of a token store") from None
    if version != VERSION:
        raise UserError(f"{folder} is a store of version {version}, and this cubit-jax reads {VERSION}. Upgrade it.")
    if manifest.pop("digest", None) != digest(manifest):
        raise damaged(file.url, "has changed since it was written")
    return manifest


def open_store(folder: str) -> Store | None:
    if (manifest := read_manifest(folder)) is None:
        return None

    def member(name: str) -> File:
        if file := find(url := f"{folder.rstrip('/')}/{name}"):
            return file
        raise damaged(url, "is missing")

    def content(name: str) -> bytes:
        file = member(name)
        if sha(data := file.read(0, file.size)) != manifest["files"][name]:
            raise damaged(file.url, "has changed since it was written")
        return data

    allow_open_files()
    sums, held = (np.load(io.BytesIO(content(name))) for name in ("checksums.npy", "validation.npy"))
    counts = manifest["shards"]
    own_sums = np.split(sums, np.cumsum([-(-tokens // BLOCK) for tokens in counts.values()]))
    shards = [Shard(member(name), manifest["dtype"], counts[name], 0, own_sums[i]) for i, name in enumerate(counts)]
    store = Store(folder, shards, parse_tokenizer(content("tokenizer.json"), content("tokenizer_config.json")))
    store.manifest = manifest
    return store.hold_out(held, manifest["files"]["checksums.npy"], unscored=manifest.get("validation_copies", 0))


def allow_open_files() -> None:
    """Each mapped shard holds a descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
