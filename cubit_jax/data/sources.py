"""Every kind of source as pieces that can be read apart, and pieces as documents."""

import bz2
import gzip
import hashlib
import json
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, count
from typing import Any, BinaryIO, NamedTuple, TypeVar

from cubit_jax.config.data import Source
from cubit_jax.data import tfds
from cubit_jax.data.files import PIECE_BYTES, File, Piece, list_files
from cubit_jax.data.workers import at_once
from cubit_jax.util.errors import DamageError, PassingError, UserError
from cubit_jax.util.progress import say

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_DOCUMENT = 128 * 2**20
TOO_LONG = f"it is over the limit of {MAX_DOCUMENT >> 20} MiB for one document; split it"
ARCHIVES: dict[str, Any] = {"gz": gzip, "zst": zstd, "zstd": zstd, "xz": lzma, "bz2": bz2}
JSON_LINES = re.compile(r"\.(jsonl?|ndjson|jsonlines)(\.(gz|zstd?|xz|bz2))?$")
RECORDS = re.compile(r"\.(parquet$|bin$|jsonl|ndjson|json\.)")
PAPERWORK = re.compile(r"(readme|licen[cs]e)(\.\w+)?|_success|dataset_infos?\.json")
T = TypeVar("T")


class Document(NamedTuple):
    record: int  # Its number in the piece.
    done: int  # Bytes of the piece read so far.
    text: str = ""
    key: int = 0  # A hash of the text.
    size: int = 0
    problem: str = ""  # Set, instead of the text, for a bad record that is skipped.


class BadRecord(Exception):
    """Says what is wrong, and may add the line."""


def source_files(source: Source) -> list[File]:
    """Each file once, without the paperwork that lies beside a data set's records."""
    files: dict[str, File] = {}
    for path in source.paths:
        found = tfds.shards(path) if path.startswith("tfds://") else list_files(path)
        if any(tfds.SHARD.search(file.path) for file in found):
            found = tfds.one_split(found)
        if any(RECORDS.search(file.name) for file in found):
            found = [file for file in found if not PAPERWORK.fullmatch(file.name)]
        files |= {file.url: file for file in found}
    if not files:
        raise UserError(f"{source.label} holds no files, apart from hidden ones, token stores and run folders.")
    return list(files.values())


def split_files(files: list[File]) -> list[Piece]:
    parquet = [file for file in files if file.name.endswith((".parquet", ".pq"))]
    groups = dict(zip(parquet, at_once(_row_groups, parquet), strict=True))  # Remote footers are slow one by one.
    return [piece for file in files for piece in (groups[file] if file in groups else _split(file))]


def _split(file: File) -> list[Piece]:
    if tfds.SHARD.search(file.path):
        return tfds.pieces(file)
    read = _read_lines if JSON_LINES.search(file.name) else _read_text
    if _archive(file) or read is _read_text:
        return [Piece(read, file, file.size, stop=sys.maxsize, expansion=3 if _archive(file) else 1)]
    ranges = [(start, min(start + PIECE_BYTES, file.size)) for start in range(0, file.size, PIECE_BYTES)]
    return [Piece(_read_lines, file, stop - start, start, stop) for start, stop in ranges]


def _archive(file: File) -> Any:
    return ARCHIVES.get(file.name.rpartition(".")[2]) if "." in file.name else None


def _unpacked(file: File, raw: BinaryIO) -> BinaryIO:
    if _archive(file) and not file.size:
        raise EOFError("it is empty")
    return archive.open(raw) if (archive := _archive(file)) else raw


def _read_text(piece: Piece, fields: list[str], first: int) -> Iterator[tuple[int, Any, int]]:
    with piece.file.open() as raw:
        stream, data = _unpacked(piece.file, raw), bytearray()
        while len(data) <= MAX_DOCUMENT and (block := stream.read(2**20)):
            data += block
    if first == 0:
        yield 0, data, piece.size


def _read_lines(piece: Piece, fields: list[str], first: int) -> Iterator[tuple[int, Any, int]]:
    """The lines that begin within the piece."""
    with piece.file.open() as raw:
        stream, position = _unpacked(piece.file, raw), piece.start
        if position:
            position = stream.seek(position - 1) + len(stream.readline(piece.size + 1))
        for number in count():
            if position >= piece.stop or not (line := stream.readline(MAX_DOCUMENT + 1)):
                break
            position += len(line)
            if number >= first:
                yield number, line, min(raw.tell() - piece.start, piece.size)
            while len(line) > MAX_DOCUMENT and not line.endswith(b"\n"):
                position += len(line := stream.readline(MAX_DOCUMENT + 1))
    if position < piece.stop <= piece.file.size:
        raise PassingError(f"{piece.file.url} became shorter while it was being read.")


@lru_cache(maxsize=256)
def _footer(file: File) -> Any:
    import pyarrow.parquet as pq

    with file.open(buffer=1) as stream:
        return pq.read_metadata(stream)


def _row_groups(file: File) -> list[Piece]:
    try:
        footer = _footer(file)
    except (ValueError, OSError) as error:
        if _failed_read(error):
            raise
        return [Piece(_read_parquet, file, file.size)]  # Reading it meets the damage, and reports or skips it.
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    scale = file.size / max(sum(group.total_byte_size for group in groups), 1)
    rows = list(accumulate((group.num_rows for group in groups), initial=0))
    sizes = [int(group.total_byte_size * scale) + 1 for group in groups]
    return [Piece(_read_parquet, file, size, rows[i], rows[i + 1], i, expansion=1.7) for i, size in enumerate(sizes)]


def _read_parquet(piece: Piece, fields: list[str], first: int) -> Iterator[tuple[int, Any, int]]:
    import pyarrow.parquet as pq

    with piece.file.open(buffer=1) as stream:
        table = pq.ParquetFile(
            stream, metadata=_footer(piece.file), buffer_size=2**22, pre_buffer=False, page_checksum_verification=True
        )
        names = table.schema_arrow.names
        columns = {field if field in names else field.split(".")[0] for field in fields}
        wanted = sorted(columns) if columns <= set(names) else None  # With every column, the error can list them.
        batches = table.iter_batches(64, [piece.handle], wanted, use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            if number >= first:
                yield number, row, piece.size * (number + 1) // (piece.stop - piece.start)


def documents(piece: Piece, source: Source, first: int = 0) -> Iterator[Document]:
    """The documents of a piece from record `first` on, without empty ones and those that the filter drops."""
    number, kept = first - 1, False
    fields = [source.text_field, source.filter.partition("=")[0].strip()] if source.filter else [source.text_field]
    try:
        for number, record, done in piece.read(piece, fields, first):
            if number == first + 100_000 and source.filter and not kept:
                say(f"None of 100,000 records in {piece.file.url} has {source.filter}. Is it spelled right?")
            try:
                text = _text(record, source).removeprefix("\ufeff")
                text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
                if len(data := text.encode()) > MAX_DOCUMENT:
                    raise BadRecord(TOO_LONG)
            except (BadRecord, UnicodeError) as error:
                yield Document(number, done, problem=_complain(piece, source, number, error))
                continue
            if text and not text.isspace():
                kept = True
                yield Document(number, done, text, int.from_bytes(hashlib.sha256(data).digest()[:8]) >> 1, len(data))
    except Exception as error:  # Each format has exceptions of its own.
        if _failed_read(error):
            raise
        damage = BadRecord(f"the file is cut short or damaged from here on ({error}); fetch it again")
        yield Document(number + 1, piece.size, problem=_complain(piece, source, number + 1, damage, DamageError))


def _failed_read(error: Exception) -> bool:
    """Whether the bytes never came, which says nothing against them."""
    return isinstance(error, UserError | PassingError | MemoryError) or bool(getattr(error, "errno", None))


def _text(record: Any, source: Source) -> str:
    if isinstance(record, bytes | bytearray) and len(record) > MAX_DOCUMENT:
        raise BadRecord(TOO_LONG)
    if isinstance(record, bytearray):
        if source.filter:
            raise BadRecord("a text file has no fields to filter on; drop the filter")
        if b"\0" in record:
            raise BadRecord("it is binary or UTF-16; save it as UTF-8 text, or leave it out with a glob like '*.txt'")
        return record.decode()
    if isinstance(record, bytes):
        line = record.decode().removeprefix("\ufeff")
        if not line or line.isspace():
            return ""
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise BadRecord(f"it is not JSON ({cause}); write one whole object on each line") from None
    if not isinstance(record, dict):
        raise BadRecord(f"it holds a {type(record).__name__}; write one JSON object on each line")
    if source.filter:
        name, _, wanted = source.filter.partition("=")
        value = _field(record, name.strip(), "the filter")
        if (value if isinstance(value, str) else str(value).lower()) not in map(str.strip, wanted.split(",")):
            return ""
    if not isinstance(text := _field(record, source.text_field, "data.text_field (--text-field)"), str):
        raise BadRecord(f"its field {source.text_field!r} holds {text!r:.40}, not text; correct it")
    return text


def _field(record: Any, name: str, setting: str) -> Any:
    for key in [name] if name in record else name.split("."):
        if not isinstance(record, dict) or key not in record:
            present = f", only {', '.join(map(repr, list(record)[:20]))}" if isinstance(record, dict) and record else ""
            raise BadRecord(f"it has no field {name!r}{present}; correct it or {setting}")
        record = record[key]
    return record.decode() if isinstance(record, bytes) else record


def _complain(piece: Piece, source: Source, number: int, error: Exception, kind: type[Exception] = UserError) -> str:
    """Raises, or returns the message if bad records are skipped."""
    place, cause = f", row {piece.start + number + 1}", str(error)
    if isinstance(error, UnicodeError):
        cause = f"it is not UTF-8 ({getattr(error, 'reason', '')}); save it as UTF-8 text"
    if piece.read is _read_text:
        line = error.object.count(b"\n", 0, error.start) + 1 if isinstance(error, UnicodeDecodeError) else 0
        place = f", line {line}" if line else ""
    elif piece.read is _read_lines and piece.start and source.skip_bad:  # Counting lines each time is quadratic.
        place = f", line {number + 1} after byte {piece.start}"
    elif piece.read is _read_lines:
        edges = [(at, min(at + PIECE_BYTES, piece.start - 1)) for at in range(0, piece.start - 1, PIECE_BYTES)]
        place = f", line {sum(piece.file.read(*edge).count(10) for edge in edges) + bool(piece.start) + number + 1}"
    message = f"{piece.file.url}{place}: {cause}."
    if not source.skip_bad:
        raise kind(f"{message} To skip bad records, set data.skip_bad=true (--skip-bad).") from None
    return message


class Skips:
    """Counts bad records, and reports the first few and then ever fewer."""

    def __init__(self) -> None:
        self.count = 0

    def keep(self, document: Document) -> bool:
        if document.problem:
            self.count += 1
            if self.count <= 5 or self.count.bit_count() == 1:
                say(f"Skipped bad record {self.count}: {document.problem}")
        return not document.problem

    def report(self) -> None:
        if self.count:
            say(f"Bad records skipped: {self.count:,}.")


def bundles(items: Iterable[T], size: Callable[[T], int], target: int) -> Iterator[list[T]]:
    """Consecutive items in lists that just reach the target size."""
    bundle, total = [], 0
    for item in items:
        bundle.append(item)
        total += size(item)
        if total >= target:
            yield bundle
            bundle, total = [], 0
    if bundle:
        yield bundle


def nothing_in(source: Source) -> UserError:
    return UserError(f"{source.label} holds no text" + (f" with {source.filter}." if source.filter else "."))
