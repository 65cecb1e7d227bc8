"""Files as pieces that can be read apart, and pieces as records."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, groupby
from typing import Any, BinaryIO, NamedTuple

from cubit_jax.data import archives, formats, tfds
from cubit_jax.data.files import File, failed_read
from cubit_jax.data.formats import BadRecord
from cubit_jax.data.workers import at_once
from cubit_jax.util.errors import PassingError

PIECE_BYTES = 2**22
MOST_PIECES = 256  # Of one archive, since each of them reads its table of contents again.


class Record(NamedTuple):
    value: Any  # As a reader in formats.py yields it.
    done: int  # Bytes of the piece read so far.
    file: File
    unit: str = ""
    number: int = 0  # Of its line or row, from 1. It is 0 for a fault of the whole file.
    after: int = 0  # The byte after which lines are counted.


class Damage(BadRecord):
    """The file's own format shows that it is cut short or changed."""


@dataclass(frozen=True)
class Piece:
    """A whole file, a Parquet row group, some members of an archive, or a range of JSON Lines or of a TFDS data set."""

    read: Callable[["Piece", list[str]], Iterator[Record]]
    file: File
    size: int
    start: int = 0
    stop: int = 0
    handle: Any = None
    expansion: float = 1  # Bytes of text to a byte of the file, roughly.

    def records(self, fields: list[str]) -> Iterator[Record]:
        return _guarded(self.read(self, fields), self.file, self.size)


def split_files(files: list[File]) -> list[Piece]:
    return [piece for pieces in at_once(_split, _groups(files)) for piece in pieces]  # Remote footers are slow.


def split_lazily(files: list[File]) -> Iterator[Piece]:
    """Touches no file before its pieces are asked for."""
    return (piece for group in _groups(files) for piece in _split(group))


def bundles[T](items: Iterable[T], size: Callable[[T], int], target: float) -> Iterator[list[T]]:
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


def _groups(files: list[File]) -> Iterator[list[File]]:
    """Each file alone, but the members of an archive together."""
    return (list(group) for _, group in groupby(files, lambda file: file.archive or file.url))


def _split(group: list[File]) -> list[Piece]:
    file, named = group[0], formats.named_format(group[0])
    if file.archive:
        return _split_archive(file.archive, group)
    if named is formats.TFDS:
        ranges = tfds.ranges(file, file.size // PIECE_BYTES + 1)
        return [Piece(_read_tfds, file, file.size // len(ranges), start, stop) for start, stop in ranges]
    if named is formats.PARQUET:
        return _row_groups(file)
    if archives.is_compressed(file):
        return [Piece(_read_file, file, file.size, expansion=3)]
    if named in (formats.JSON, formats.JSON_LINES) and not 0 < file.size <= PIECE_BYTES and _holds_lines(file):
        ranges = [(start, min(start + PIECE_BYTES, file.size)) for start in range(0, file.size, PIECE_BYTES)]
        return [Piece(_read_range, file, stop - start, start, stop) for start, stop in ranges]
    return [Piece(_read_file, file, file.size)]


def _holds_lines(file: File) -> bool:
    with file.open(buffer=formats.HEAD) as stream:
        return formats.true_format(file, stream, "")[0] is formats.JSON_LINES or not file.size


def _split_archive(archive: File, members: list[File]) -> list[Piece]:
    total = sum(member.size for member in members)
    target = total + 1 if archives.is_compressed(archive) else max(PIECE_BYTES, total // MOST_PIECES)
    shares = enumerate(bundles(members, lambda member: member.size, target))
    return [Piece(_read_members, archive, sum(x.size for x in share), index, handle=share) for index, share in shares]


@lru_cache(maxsize=256)
def _footer(file: File) -> Any:
    import pyarrow.parquet as pq

    with file.open(buffer=1) as stream:
        return pq.read_metadata(stream)


def _row_groups(file: File) -> list[Piece]:
    try:
        footer = _footer(file)
    except (ValueError, OSError) as error:
        if failed_read(error):
            raise
        return [Piece(_read_row_group, file, file.size)]  # Reading it meets the damage, and reports or skips it.
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    scale = file.size / max(sum(group.total_byte_size for group in groups), 1)
    rows = list(accumulate((group.num_rows for group in groups), initial=0))
    sizes = [int(group.total_byte_size * scale) + 1 for group in groups]
    return [Piece(_read_row_group, file, size, rows[i], rows[i + 1], i, expansion=1.7) for i, size in enumerate(sizes)]


def _guarded(records: Iterator[Record], file: File, done: int) -> Iterator[Record]:
    """A fault of the data becomes a last, bad record. A read that fails is raised."""
    last = Record(None, done, file)
    try:
        for last in records:
            yield last
    except BadRecord as error:
        yield Record(error, done, file)
    except Exception as error:  # Each format has exceptions of its own.
        if failed_read(error):
            raise
        damage = Damage(f"the file is cut short or damaged from here on ({error})")
        yield last._replace(value=damage, done=done, number=last.number + 1 if last.number else 0)


def _read_stream(file: File, raw: BinaryIO, fields: list[str], before: int = 0) -> Iterator[Record]:
    form, stream = formats.true_format(file, archives.unpacked(file, raw), fields[0])
    for number, value in form.read(stream, fields):
        yield Record(value, before + min(raw.tell(), file.size), file, form.unit, number)


def _read_file(piece: Piece, fields: list[str]) -> Iterator[Record]:
    if isinstance(piece.file.entry, Exception):
        raise piece.file.entry
    with piece.file.open() as raw:
        yield from _read_stream(piece.file, raw, fields)


def _read_members(piece: Piece, fields: list[str]) -> Iterator[Record]:
    def read(member: File, before: int) -> Iterator[Record]:
        try:
            raw = open_member(member)
        except RuntimeError as error:  # A password, or a compression that Python lacks.
            raise BadRecord(f"it cannot be read in place ({error}); unpack the archive") from None
        with raw:
            yield from _read_stream(member, raw, fields, before)

    with archives.opened(piece.file) as open_member:
        for member, done in zip(piece.handle, accumulate(member.size for member in piece.handle), strict=True):
            yield from _guarded(read(member, done - member.size), member, done)


def _read_range(piece: Piece, fields: list[str]) -> Iterator[Record]:
    """The lines that begin within the piece."""
    with piece.file.open(buffer=2 * PIECE_BYTES, until=piece.stop) as stream:
        if piece.start:
            stream.seek(piece.start - 1)
            stream.readline(piece.size + 1)
        for number, line in formats.json_lines(stream, fields, piece.stop - stream.tell()):
            yield Record(line, min(stream.tell() - piece.start, piece.size), piece.file, "line", number, piece.start)
        if stream.tell() < piece.stop:
            raise PassingError(f"{piece.file.url} became shorter while it was being read.")


def _read_row_group(piece: Piece, fields: list[str]) -> Iterator[Record]:
    with piece.file.open(buffer=1) as stream:
        yield from _numbered(piece, formats.parquet_rows(stream, fields, _footer(piece.file), [piece.handle]))


def _read_tfds(piece: Piece, fields: list[str]) -> Iterator[Record]:
    yield from _numbered(piece, enumerate(tfds.examples(piece.file, piece.start, piece.stop), 1))


def _numbered(piece: Piece, rows: formats.Values) -> Iterator[Record]:
    for number, row in rows:
        yield Record(row, piece.size * number // (piece.stop - piece.start), piece.file, "row", piece.start + number)
