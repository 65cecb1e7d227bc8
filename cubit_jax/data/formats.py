"""Each format's name, and how its bytes become records.

A reader takes a binary stream and the fields wanted, and yields each record's line or row with its value: a string of
prose, a dict of fields, the bytes of a line of JSON, or a `BadRecord`.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any, BinaryIO, NamedTuple

from cubit_jax.data.archives import ARCHIVE
from cubit_jax.data.files import File
from cubit_jax.data.tfds import SHARD

MAX_DOCUMENT = 128 * 2**20
TOO_LONG = f"it is over the limit of {MAX_DOCUMENT >> 20} MiB for one document; split it"
BINARY = "it is binary or UTF-16; save it as UTF-8 text, or leave it out with a glob like '*.txt'"
BLOCK = 2**20
HEAD = 2**16  # Bytes that are looked at to tell records from prose.
SEPARATOR = re.compile(r"^[ \t]*<\|endoftext\|>[ \t]*$\n?", re.MULTILINE)
OPENS_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[")

Values = Iterator[tuple[int, Any]]


class BadRecord(Exception):
    """Says what is wrong."""


class Format(NamedTuple):
    name: str
    unit: str  # What its records' numbers count.
    read: Callable[[BinaryIO, list[str]], Values]


def _characters(stream: BinaryIO, newline: str | None = None) -> io.TextIOWrapper:
    """Bytes that are not UTF-8 are kept as surrogates, so that only the record that holds them is refused."""
    return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline)


def _prose(stream: BinaryIO, fields: list[str]) -> Values:
    """The whole file, or the parts between lines that hold only the end-of-text token."""
    text, line, first, size = _characters(stream), 1, 1, 0
    parts: list[str] = []
    while block := text.read(BLOCK) + text.readline(MAX_DOCUMENT + 1):
        if "\0" in block:
            raise BadRecord(BINARY)
        for index, part in enumerate(SEPARATOR.split(block) if "<|endoftext|>" in block else [block]):
            if index:
                yield first, "".join(parts).removesuffix("\n")
                parts, size, first, line = [], 0, line + 1, line + 1
            line, size = line + part.count("\n"), size + len(part)
            if size <= MAX_DOCUMENT:
                parts.append(part)
            elif size - len(part) <= MAX_DOCUMENT:
                parts = []
                yield first, BadRecord(TOO_LONG)
    yield first, "".join(parts)


def json_lines(stream: BinaryIO, fields: list[str], length: float = float("inf")) -> Values:
    """The lines that begin within the next `length` bytes."""
    for number in count(1):
        if length <= 0 or not (line := stream.readline(MAX_DOCUMENT + 1)):
            return
        length -= len(line)
        yield number, line if len(line) <= MAX_DOCUMENT else BadRecord(TOO_LONG)
        while len(line) > MAX_DOCUMENT and not line.endswith(b"\n"):
            length -= len(line := stream.readline(MAX_DOCUMENT + 1))


def _json_array(stream: BinaryIO, fields: list[str]) -> Values:
    """Holds one record in memory at a time, so the array may be of any size."""
    text, decoder = _characters(stream), json.JSONDecoder()
    space, after = re.compile(r"\s*"), re.compile(r"\s*([,\]])")
    buffer, at, number = text.read(BLOCK).lstrip()[1:], 0, 1
    closed = buffer.strip() == "]"
    while not closed:
        try:
            record, end = decoder.raw_decode(buffer, space.match(buffer, at).end())  # type: ignore[union-attr]
            if not (mark := after.match(buffer, end)):
                raise ValueError("Expecting ',' or ']'")
        except (ValueError, RecursionError) as error:
            if len(buffer) - at > MAX_DOCUMENT or not (more := text.read(max(BLOCK, len(buffer) - at))):
                cause = getattr(error, "msg", error)
                yield number, BadRecord(f"from here on it is not JSON ({cause}), or {TOO_LONG}, or correct it")
                return
            buffer, at = buffer[at:] + more, 0
            continue
        yield number, record if isinstance(record, dict) else BadRecord('it is not an object such as {"text": "..."}')
        at, number, closed = mark.end(), number + 1, mark[1] == "]"
    if at and (buffer[at:] + text.read(BLOCK)).strip():
        yield number, BadRecord("more follows the array; write one array, or one object on each line")


def _delimiter(header: str, field: str) -> str | None:
    """The one under which the header has the field, and the most columns."""
    if header.strip(' "\r\n') == field:
        return "\0"  # With one column, a spreadsheet leaves the commas in its cells unquoted.
    counts = {}
    for delimiter in ",;\t|":
        with suppress(csv.Error):
            if field in (names := [name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])]):
                counts[delimiter] = len(names)
    return max(counts, key=counts.__getitem__, default=None)


def _table(stream: BinaryIO, fields: list[str]) -> Values:
    """CSV and TSV. The first line that holds anything names the columns."""
    text, skipped = _characters(stream, newline=""), 1
    while re.fullmatch(r'[\s,;"]+|"?sep=."?\s*', header := text.readline(HEAD)):  # Excel reads a line like `sep=;`.
        skipped += 1
    if "\0" in header:
        raise BadRecord(BINARY)
    if not header:
        return
    if (delimiter := _delimiter(header, fields[0])) is None:
        raise BadRecord(
            f"it has no column {fields[0]!r}, for its header is {header.strip()[:100]!r}; put the columns' names in "
            "the first line, or set data.text_field (--text-field)"
        )
    names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter))]
    if repeated := [field for field in fields if names.count(field) > 1]:
        raise BadRecord(f"it has two columns named {repeated[0]!r}; rename one")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT))
    rows = csv.reader(iter(lambda: text.readline(MAX_DOCUMENT + 1), ""), delimiter=delimiter, strict=True)
    while True:
        line = skipped + rows.line_num + 1
        try:
            row = next(rows, None)
        except csv.Error as error:  # Where the next row begins is now unknown.
            yield line, BadRecord(f"from here on it is not CSV ({error}); quote each cell, and double the quotes in it")
            return
        if row is None:
            return
        if len(row) >= len(names) and not any(row[len(names) :]):
            if any(row) and row != names:  # Files that were joined repeat the header.
                yield line, dict(zip(names, row, strict=False))
        elif any(cell.strip() for cell in row):
            yield line, BadRecord(f"it has {len(row)} cells under {len(names)} columns; quote cells with {delimiter!r}")


def columns(names: list[str], fields: list[str]) -> list[str]:
    """The columns that hold the fields. If one is missing, all of them, so that the error can list them."""
    wanted = {field if field in names else field.split(".")[0] for field in fields}
    return sorted(wanted) if wanted <= set(names) else names


def _rows(batches: Iterable[Any]) -> Values:
    small = (batch.slice(start, 64) for batch in batches for start in range(0, len(batch), 64))
    return enumerate((row for batch in small for row in batch.to_pylist()), 1)


def _arrow(stream: BinaryIO, fields: list[str]) -> Values:
    import pyarrow as pa

    if (buffered := io.BufferedReader(stream)).peek().startswith(b"ARROW1"):  # type: ignore[type-var]
        reader = pa.ipc.open_file(buffered)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pa.ipc.open_stream(buffered)
    yield from _rows(batch.select(columns(reader.schema.names, fields)) for batch in batches)


def parquet_rows(stream: BinaryIO, fields: list[str], footer: Any = None, groups: list[int] | None = None) -> Values:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(
        stream, metadata=footer, buffer_size=2**22, pre_buffer=False, page_checksum_verification=True
    )
    return _rows(table.iter_batches(64, groups, columns(table.schema_arrow.names, fields), use_threads=False))


def _parquet_in_archive(stream: BinaryIO, fields: list[str]) -> Values:
    """Parquet is read from its end, which an archive allows only in memory."""
    if len(data := stream.read(MAX_DOCUMENT + 1)) > MAX_DOCUMENT:
        raise BadRecord(f"in an archive, Parquet may be at most {MAX_DOCUMENT >> 20} MiB; unpack it")
    return parquet_rows(io.BytesIO(data), fields)


def _unreadable(name: str, cause: str) -> Format:
    def read(stream: BinaryIO, fields: list[str]) -> Values:
        raise BadRecord(cause)

    return Format(name, "row", read)


TEXT = Format("text", "line", _prose)
JSON_LINES = Format("JSON Lines", "line", json_lines)
JSON = Format("JSON", "record", _json_array)
TABLE = Format("CSV or TSV", "line", _table)
ARROW = Format("Arrow", "row", _arrow)
PARQUET = Format("Parquet", "row", _parquet_in_archive)
TFDS = _unreadable("TFDS", "TFDS cannot be read in an archive; unpack it")
TOKENS = _unreadable("token", "it is binary, and token files cannot be read among text or in an archive")
NESTED = _unreadable("archive", "it is an archive within an archive; unpack the outer one")

_COPY = r"([._-](part)?\d+(-of-\d+)?)?"  # As wget, logrotate and sharding writers number their files.
_ENDING = rf"{_COPY}(\.(gz|zstd?|xz|bz2){_COPY})?$"
_NAMES = {
    TFDS: SHARD,
    NESTED: ARCHIVE,
    JSON_LINES: re.compile(rf"\.(jsonl|jl|ndjson|ldjson|jsonlines?|jsonnl){_ENDING}"),
    JSON: re.compile(rf"\.json{_ENDING}"),
    TABLE: re.compile(rf"\.(csv|tsv|tab){_ENDING}"),
    ARROW: re.compile(rf"\.(arrows?|feather){_ENDING}"),
    PARQUET: re.compile(rf"\.(parquet|pq)(\.gzip|\.snappy)?{_COPY}$"),
    TOKENS: re.compile(r"\.(bin|idx)$"),
}
_CODE = (
    "py pyi ipynb c h cc cpp hpp cu java kt scala js jsx ts tsx go rs rb php pl lua r jl m swift cs sh bat ps1 sql "
    "html css md rst tex yaml yml toml cfg ini log"
)
CODE = re.compile(rf"\.({_CODE.replace(' ', '|')})$")


def named_format(file: File) -> Format:
    name = file.name
    return next((form for form, pattern in _NAMES.items() if pattern.search(name)), TEXT)


def true_format(file: File, stream: BinaryIO, field: str) -> tuple[Format, BinaryIO]:
    """Where a name leaves the format open, the file's first bytes decide. Read on from the stream that is returned."""
    named = named_format(file)
    if named not in (TEXT, JSON) and not file.name.endswith(".jl"):  # Julia's programs end in .jl too.
        return named, stream
    stream = io.BufferedReader(stream, HEAD)  # type: ignore[type-var]
    head = stream.peek()
    if named is JSON:
        return JSON if OPENS_ARRAY.match(head) else JSON_LINES, stream
    start = head.decode("utf-8-sig", "replace").lstrip()
    line = start.partition("\n")[0].strip()
    if named is JSON_LINES:
        return named if line.startswith("{") else TEXT, stream
    if CODE.search(file.name):
        return TEXT, stream
    if re.match(r'\{\s*"[^"]*"\s*:', line) and (line.endswith("}") or "\n" not in start):
        return JSON_LINES, stream
    if re.match(r'\[\s*\{\s*"[^"]*"\s*:', start):
        return JSON, stream
    return TABLE if _is_table(start, field) else TEXT, stream


def _is_table(start: str, field: str) -> bool:
    """Whether a text opens with the names of several columns, with the field among them."""
    header = start.partition("\n")[0]
    named = field in header and re.fullmatch(r'("?[\w.:-][\w .:-]*"?|"")?([,;\t|]"?[\w.:-][\w .:-]*"?)+\r?', header)
    return bool(named) and _delimiter(header, field) is not None
