"""Writing a token store. The layout follows from the source alone, and each finished shard leaves a receipt."""

import io
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate, count
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from cubit_jax.config.data import Source
from cubit_jax.data import split
from cubit_jax.data.contents import Contents, read_contents
from cubit_jax.data.documents import Document, Skips, documents, nothing_in
from cubit_jax.data.options import check_options
from cubit_jax.data.pieces import Piece, bundles, split_files
from cubit_jax.data.rules import CURRENT, Rules, recorded_rules
from cubit_jax.data.store import BLOCK, VERSION, open_store, read_manifest, sha
from cubit_jax.data.summary import describe_files, describe_splits
from cubit_jax.data.tokenizer import Tokenizer, digest
from cubit_jax.data.workers import ahead
from cubit_jax.util.errors import UserError
from cubit_jax.util.paths import atomic
from cubit_jax.util.progress import progress, say

JOB_BYTES = 2**25  # The least source that a host takes at a time, and the most tokens in a shard of it.
BUNDLE_BYTES = 2**20
FEW_DOCUMENTS = 10**6  # Past this, only the documents with low hashes are listed to choose the validation set from.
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


@dataclass(frozen=True)
class Recipe:
    """All that a store is made from."""

    source: Source
    contents: Contents
    tokenizer: Tokenizer
    rules: Rules

    @cached_property
    def identity(self) -> str:
        """Changes whenever the store would."""
        options = self.source.model_dump(exclude={"path", "weight", "validation_path"})
        files = [(file.url, file.size, file.stamp) for file in self.contents.files]
        named = [file.url for file in self.contents.validation]
        return digest(VERSION, options, self.tokenizer.fingerprint, files, *self.rules.salt, *named)


@dataclass(frozen=True)
class Job:
    """Consecutive pieces that one host turns into shards of about `limit` tokens."""

    number: int
    pieces: list[Piece]
    source: Source
    out: Path
    limit: int
    settings: str
    validation: bool  # Whether the pieces are named as the validation set.

    @cached_property
    def key(self) -> str:
        return digest(
            self.settings,
            self.limit,
            self.validation,
            [(p.file.url, p.file.size, p.file.stamp, p.start, p.size) for p in self.pieces],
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
            rows = tokenizer.encode_documents([document.text for document in sound])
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
            receipt = {
                "key": self.key,
                "name": name,
                "bytes": size,
                "documents": sum(map(len, indices)),
                "validation": self.validation,
            }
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
    out, tokenized = (
        Path(out).expanduser(),
        f"{source.label} is tokenized already. Train on it as it is, with data.path.",
    )
    if any(read_manifest(path) for path in source.paths):
        raise UserError(tokenized)
    finished = read_manifest(str(out))
    rules = recorded_rules(finished) if finished else CURRENT
    recipe = Recipe(source, read_contents(source, rules), tokenizer, rules)
    if recipe.contents.tokenized:
        raise UserError(tokenized)
    check_options(source, recipe.contents)
    if finished and finished["identity"] != recipe.identity:
        raise UserError(f"{out} holds a store of other files or settings. Delete it, or choose another --out.")
    say("\n".join(describe_files(source.label, recipe.contents)))
    if not finished:
        build(recipe, out, workers, host, hosts)
    if (store := open_store(str(out))) is None:
        return None
    if finished:
        store.check()
    say("\n".join(describe_splits(store, recipe.contents)))
    return store.manifest


def build(recipe: Recipe, out: Path, workers: int | None = None, host: int = 0, hosts: int = 1) -> None:
    """Writes this host's shards, and completes the store if they were the last."""
    source, tokenizer = recipe.source, recipe.tokenizer
    training, validation = split_files(recipe.contents.training), split_files(recipe.contents.validation)
    settings = digest(VERSION, source.text_field, source.filter, tokenizer.fingerprint, *recipe.rules.salt)
    size = max(JOB_BYTES, 2 ** (sum(piece.size for piece in training + validation) // 1024).bit_length())
    jobs: list[Job] = []
    for pieces in training, validation:
        for share in bundles(pieces, lambda piece: piece.size, size):
            jobs.append(Job(len(jobs), share, source, out, size, settings, validation=pieces is validation))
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
                return
            _finish(out, [receipt for job in jobs for receipt in job.receipts()], recipe)
        shutil.rmtree(out / WORK, ignore_errors=True)


def _claim(out: Path, settings: str) -> None:
    """Makes the folder ours, unless it holds anything but an earlier try with the same settings."""
    if out.is_file() or (out.exists() and (names := set(os.listdir(out))) and not names & {WORK, "store.json"}):
        raise UserError(f"{out} is neither empty nor a token store. Choose a new folder for --out.")
    (out / WORK).mkdir(parents=True, exist_ok=True)
    with locked(out / ".lock"):
        (path := out / WORK / "settings").parent.mkdir(exist_ok=True)  # Another host may just have finished.
        if path.exists() and path.read_text() != settings and any(p.stat().st_size for p in out.glob("tokens-*.bin")):
            raise UserError(
                f"{out} was begun with another tokenizer, field, filter or version. Delete it, or change --out."
            )
        _write(path, settings.encode())


def _finish(out: Path, receipts: list[dict], recipe: Recipe) -> None:
    source, tokenizer, work = recipe.source, recipe.tokenizer, out / WORK
    shards = {receipt["name"]: receipt["bytes"] // tokenizer.dtype.itemsize for receipt in receipts if receipt["bytes"]}
    if not any(receipt["bytes"] and not receipt["validation"] for receipt in receipts):
        raise nothing_in(source)
    total = sum(receipt["documents"] for receipt in receipts)
    if recipe.contents.validation:
        scored, copies = _named_set(work, receipts)
    else:
        scored, copies = _drawn_set(work, receipts, source.validation_fraction, recipe.rules), np.empty((0, 2), "<i8")
    listing = [{"path": file.url, "bytes": file.size} for file in recipe.contents.files]
    tokenizer.save(work)
    members = {
        "checksums.npy": _npy(np.concatenate([np.load(work / f"{name}.sums") for name in shards])),
        "validation.npy": _npy(np.concatenate([scored, copies])),
        "sources.json": json.dumps(listing, indent=1).encode(),
        **{name: (work / name).read_bytes() for name in ("tokenizer.json", "tokenizer_config.json")},
    }
    for name, data in members.items():
        _write(out / name, data)
    manifest = {
        "version": VERSION,
        "documents": total,
        "tokens": sum(shards.values()),
        "validation_documents": len(scored),
        "validation_tokens": int(scored[:, 1].sum()),
        "validation_copies": len(copies),
        "skipped": sum(receipt["skipped"] for receipt in receipts),
        "source": source.model_dump(exclude={"weight"}),
        "tokenizer": tokenizer.fingerprint,
        "tokenizer_name": tokenizer.hub_name,
        "identity": recipe.identity,
        "rules": asdict(recipe.rules),
        "dtype": tokenizer.dtype.str,
        "files": {name: sha(data) for name, data in members.items()},
        "shards": shards,
    }
    _write(out / "store.json", json.dumps(manifest | {"digest": digest(manifest)}, indent=1).encode())
    for stale in {path.name for path in out.glob("tokens-?????-????.bin")} - set(shards):
        (out / stale).unlink()


def _indices(work: Path, receipts: list[dict], validation: bool) -> Iterator[np.ndarray]:
    """For each shard of one split, a row for each document: its hash, its bytes, its first token and its tokens."""
    position = 0
    for receipt in receipts:
        index = np.load(work / f"{receipt['name']}.index")
        if receipt["validation"] == validation:
            yield np.column_stack([index[:, :2], position + index[:, 2].cumsum() - index[:, 2], index[:, 2]])
        position += int(index[:, 2].sum())


def _named_set(work: Path, receipts: list[dict]) -> tuple[np.ndarray, np.ndarray]:
    """The (start, length) of each validation document in order of hash, and of its copies in the training files."""
    rows = np.concatenate([np.empty((0, 4), "<i8"), *_indices(work, receipts, validation=True)])
    copies = [index[np.isin(index[:, 0], rows[:, 0]), 2:] for index in _indices(work, receipts, validation=False)]
    return rows[np.argsort(rows[:, 0], kind="stable"), 2:], np.concatenate(copies)


def _drawn_set(work: Path, receipts: list[dict], fraction: float, rules: Rules) -> np.ndarray:
    """The (start, length) of each document or passage that is held out, in order of hash."""
    few, found, size = sum(receipt["documents"] for receipt in receipts) <= FEW_DOCUMENTS, [], 0
    for index in _indices(work, receipts, validation=False):
        found.append(index if few else index[index[:, 0] < split.threshold(2 * fraction)])
        size += int(index[:, 1].sum())
    rows = np.concatenate(found)
    keys, sizes, starts, lengths = rows[np.argsort(rows[:, 0], kind="stable")].T
    offsets, held = split.middle(lengths, split.held_shares(keys, sizes, size, fraction, rules))
    return np.column_stack([starts + offsets, held])[held > 0]


def _write(path: Path, data: bytes) -> None:
    """The draft is in the work folder, so that a kill leaves nothing behind in the finished store."""
    with atomic(path, (path.parent if path.parent.name == WORK else path.parent / WORK) / f"{path.name}.draft") as file:
        file.write(data)


def _npy(array: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()
