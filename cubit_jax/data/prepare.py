"""Writing a token store. The layout follows from the source alone, and each finished shard leaves a receipt."""

import io
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from cubit_jax.config.data import Source
from cubit_jax.data import split
from cubit_jax.data.files import File, Piece
from cubit_jax.data.sources import Document, Skips, bundles, documents, nothing_in, source_files, split_files
from cubit_jax.data.store import BLOCK, VERSION, are_token_files, open_store, read_manifest, sha
from cubit_jax.data.tokenizer import Tokenizer, digest
from cubit_jax.data.workers import ahead
from cubit_jax.util.errors import UserError
from cubit_jax.util.paths import atomic
from cubit_jax.util.progress import progress, say

JOB_BYTES = 2**25  # The least source that a host takes at a time, and the most tokens in a shard of it.
BUNDLE_BYTES = 2**20
FEW_DOCUMENTS = 10**6  # Past this, a hash alone decides the split, and no list of all documents is held.
WORK = ".preparing"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        say(f"Waiting for another process that is preparing this corpus ({path}).")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def identity(source: Source, files: list[File], tokenizer: Tokenizer) -> str:
    """Changes whenever the store would."""
    options = source.model_dump(exclude={"path", "weight"})
    return digest(VERSION, options, tokenizer.fingerprint, [(file.url, file.size, file.stamp) for file in files])


@dataclass(frozen=True)
class Job:
    """Consecutive pieces that one host turns into shards of about `limit` tokens."""

    number: int
    pieces: list[Piece]
    source: Source
    out: Path
    limit: int
    settings: str

    @cached_property
    def key(self) -> str:
        return digest(
            self.settings, self.limit, [(p.file.url, p.file.size, p.file.stamp, p.start) for p in self.pieces]
        )

    def name(self, part: int) -> str:
        return f"tokens-{self.number:05}-{part:04}.bin"

    def complete(self) -> bool:
        return any(receipt["last"] for receipt in self.receipts())

    def receipts(self) -> Iterator[dict]:
        """Of the shards that are finished, whole, and made from the files as they now are."""
        for name in map(self.name, count()):
            try:
                receipt = json.loads((self.out / WORK / f"{name}.json").read_text())
                whole = (self.out / name).stat().st_size == receipt["bytes"]
            except FileNotFoundError:
                return
            if not whole or receipt["key"] != self.key or (receipt["skipped"] and not self.source.skip_bad):
                return
            yield receipt
            if receipt["last"]:
                return

    def _documents(self, start: int, record: int) -> Iterator[tuple[int, Document]]:
        for index in range(start, len(self.pieces)):
            yield from ((index, found) for found in documents(self.pieces[index], self.source, record))
            record = 0

    def run(self, tokenizer: Tokenizer, workers: int, skips: Skips) -> Iterator[int]:
        """Writes the shards that are missing, and yields the bytes of source that are done."""

        def encode(bundle: list[tuple[int, Document]]) -> tuple[list[tuple[int, Document]], np.ndarray, np.ndarray]:
            sound = [document for _, document in bundle if not document.problem]
            rows = tokenizer.encode([document.text for document in sound])
            index = [(document.key, document.size, len(row) + 1) for document, row in zip(sound, rows, strict=True)]
            return bundle, split.join(rows, tokenizer.eot, tokenizer.dtype), np.array(index, "<i8").reshape(-1, 3)

        receipts, before = list(self.receipts()), np.cumsum([0] + [piece.size for piece in self.pieces])
        piece, record = receipts[-1]["next"] if receipts else (0, 0)
        read = bundles(self._documents(piece, record), lambda item: item[1].size + 64, BUNDLE_BYTES)
        encoded, itemsize = ahead(encode, read, workers, workers + 1), tokenizer.dtype.itemsize
        for name in map(self.name, count(len(receipts))):
            indices, skipped, work = [np.empty((0, 3), "<i8")], skips.count, self.out / WORK
            (work / f"{name}.json").unlink(missing_ok=True)
            with atomic(self.out / name, work / f"{name}.draft") as shard:
                for bundle, tokens, index in encoded:
                    shard.write(tokens.data)
                    indices.append(index)
                    for _, document in bundle:
                        skips.keep(document)
                    piece, record = bundle[-1][0], document.record + 1
                    yield int(before[piece]) + document.done
                    if shard.tell() >= self.limit * itemsize:
                        break
                size, _ = shard.tell(), shard.seek(0)
                sums = [zlib.crc32(shard.read(BLOCK * itemsize)) for _ in range(0, size, BLOCK * itemsize)]
            _write(work / f"{name}.sums", _npy(np.array(sums, "<u4")))
            _write(work / f"{name}.index", _npy(np.concatenate(indices)))
            receipt = {"key": self.key, "name": name, "bytes": size, "documents": sum(map(len, indices))}
            receipt |= {"skipped": skips.count - skipped, "next": (piece, record), "last": size < self.limit * itemsize}
            _write(work / f"{name}.json", json.dumps(receipt).encode())
            if receipt["last"]:
                return


def prepare(
    source: Source, out: str | Path, tokenizer: Tokenizer, workers: int | None = None, host: int = 0, hosts: int = 1
) -> dict | None:
    """Does this host's share. Returns the store's manifest, or None while other hosts have work left."""
    if not 0 <= host < hosts or (workers is not None and workers < 1):
        raise UserError("--host counts from 0 and must be below --hosts, and --workers must be at least 1.")
    if "://" in str(out):
        raise UserError(f"A store is written to a disk. Prepare it there, then copy the folder to {out} to train from.")
    if any(read_manifest(path) for path in source.paths) or are_token_files(files := source_files(source)):
        raise UserError(f"{source.label} is tokenized already. Train on it as it is, with data.path.")
    out, key = Path(out).expanduser(), identity(source, files, tokenizer)
    if manifest := _finished(out, key):
        return manifest
    pieces, settings = split_files(files), digest(VERSION, source.text_field, source.filter, tokenizer.fingerprint)
    size = max(JOB_BYTES, 2 ** (sum(piece.size for piece in pieces) // 1024).bit_length())
    shares = bundles(pieces, lambda piece: piece.size, size)
    jobs = [Job(number, share, source, out, size, settings) for number, share in enumerate(shares)]
    _claim(out, settings)
    if any(any(job.receipts()) for job in jobs[host::hosts]):
        say(f"Resuming: the finished shards in {out} are kept.")
    mine, skips = [job for job in jobs[host::hosts] if not job.complete()], Skips()
    edges = list(accumulate((sum(piece.size for piece in job.pieces) for job in mine), initial=0))
    with progress("Tokenizing, MB", edges[-1] // 10**6 + 1) as update:
        for job, before in zip(mine, edges, strict=False):
            with locked(out / WORK / f"{job.number}.lock"):
                if not (out / "store.json").exists() and not job.complete():  # The same command may be running twice.
                    for done in job.run(tokenizer, workers or min(os.cpu_count() or 1, 32), skips):
                        update((before + done) // 10**6)
    skips.report()
    with locked(out / ".lock"):
        if not (out / "store.json").exists():
            if not all(job.complete() for job in jobs):
                return None
            _finish(out, [receipt for job in jobs for receipt in job.receipts()], source, files, tokenizer, key)
        shutil.rmtree(out / WORK, ignore_errors=True)
    return read_manifest(str(out))


def _finished(out: Path, key: str) -> dict | None:
    if (manifest := read_manifest(str(out))) is None:
        return None
    if manifest["identity"] != key:
        raise UserError(f"{out} holds a store of other files or settings. Delete it, or choose another --out.")
    if store := open_store(str(out)):
        store.check()
    return manifest


def _claim(out: Path, settings: str) -> None:
    """Makes the folder ours, unless it holds anything but an earlier try with the same settings."""
    if out.is_file() or (out.exists() and (names := set(os.listdir(out))) and not names & {WORK, "store.json"}):
        raise UserError(f"{out} is neither empty nor a token store. Choose a new folder for --out.")
    (out / WORK).mkdir(parents=True, exist_ok=True)
    with locked(out / ".lock"):
        (path := out / WORK / "settings").parent.mkdir(exist_ok=True)  # Another host may just have finished.
        if path.exists() and path.read_text() != settings and any(p.stat().st_size for p in out.glob("tokens-*.bin")):
            raise UserError(f"{out} was begun with another tokenizer, field or filter. Delete it, or change --out.")
        _write(path, settings.encode())


def _finish(out: Path, receipts: list[dict], source: Source, files: list[File], tokenizer: Tokenizer, key: str) -> None:
    shards = {receipt["name"]: receipt["bytes"] // tokenizer.dtype.itemsize for receipt in receipts if receipt["bytes"]}
    if not shards:
        raise nothing_in(source)
    work, total = out / WORK, sum(receipt["documents"] for receipt in receipts)
    held = _hold_out((np.load(work / f"{name}.index") for name in shards), total, source)
    listing = [{"path": file.url, "bytes": file.size} for file in files]
    tokenizer.save(work)
    members = {
        "checksums.npy": _npy(np.concatenate([np.load(work / f"{name}.sums") for name in shards])),
        "validation.npy": _npy(held),
        "sources.json": json.dumps(listing, indent=1).encode(),
        **{name: (work / name).read_bytes() for name in ("tokenizer.json", "tokenizer_config.json")},
    }
    for name, data in members.items():
        _write(out / name, data)
    manifest = {
        "version": VERSION,
        "documents": total,
        "tokens": sum(shards.values()),
        "validation_documents": len(held) if total > 1 else 0,
        "validation_tokens": int(held[:, 1].sum()),
        "skipped": sum(receipt["skipped"] for receipt in receipts),
        "source": source.model_dump(exclude={"weight"}),
        "tokenizer": tokenizer.fingerprint,
        "tokenizer_name": tokenizer.hub_name,
        "identity": key,
        "dtype": tokenizer.dtype.str,
        "files": {name: sha(data) for name, data in members.items()},
        "shards": shards,
    }
    _write(out / "store.json", json.dumps(manifest | {"digest": digest(manifest)}, indent=1).encode())
    for stale in {path.name for path in out.glob("tokens-?????-????.bin")} - set(shards):
        (out / stale).unlink()


def _hold_out(indices: Iterable[np.ndarray], total: int, source: Source) -> np.ndarray:
    """The (start, length) of each validation document, in order of hash. An index has (hash, bytes, tokens) rows."""
    fraction, position, found = source.validation_fraction, 0, []
    for index in indices:
        rows = np.column_stack([index[:, :2], position + index[:, 2].cumsum() - index[:, 2], index[:, 2]])
        found.append(rows if total <= FEW_DOCUMENTS else rows[rows[:, 0] < split.threshold(fraction)])
        position += int(index[:, 2].sum())
    rows = np.concatenate(found)
    if total == 1 and (length := split.wanted(position, fraction)):
        say(f"{source.label} is a single document, so its last {length:,} tokens are held out for validation.")
        return np.array([(position - length, length)], "<i8")
    if total <= FEW_DOCUMENTS:
        rows = rows[split.held_out(rows[:, 0], rows[:, 1], fraction)]
    return np.ascontiguousarray(rows[np.argsort(rows[:, 0], kind="stable"), 2:])


def _write(path: Path, data: bytes) -> None:
    """The draft is in the work folder, so that a kill leaves nothing behind in the finished store."""
    with atomic(path, (path.parent if path.parent.name == WORK else path.parent / WORK) / f"{path.name}.draft") as file:
        file.write(data)


def _npy(array: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()
