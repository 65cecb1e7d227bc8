"""Records as documents, and what becomes of bad ones."""

import hashlib
import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from cubit_jax.config.data import Source
from cubit_jax.data import formats
from cubit_jax.data.formats import BadRecord
from cubit_jax.data.pieces import Damage, Piece, Record
from cubit_jax.util.errors import DamageError, UserError
from cubit_jax.util.progress import say


class Document(NamedTuple):
    record: int  # Its number in the piece.
    done: int  # Bytes of the piece read so far.
    text: str = ""
    key: int = 0  # A hash of the text.
    size: int = 0
    problem: str = ""  # Set, instead of the text, for a bad record that is skipped.


class BadInput(UserError):
    """A record that cannot be a document."""


def documents(piece: Piece, source: Source, first: int = 0) -> Iterator[Document]:
    """The documents of a piece from record `first` on, without empty ones and those that the filter drops."""
    kept = False
    for number, record in islice(enumerate(piece.records(source.fields)), first, None):
        if number == first + 100_000 and source.filter and not kept:
            say(f"None of 100,000 records in {piece.file.url} has {source.filter}. Is it spelled right?")
        try:
            text = _text(record.value, source).removeprefix("\ufeff")
            text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
            if len(data := text.encode()) > formats.MAX_DOCUMENT:
                raise BadRecord(formats.TOO_LONG)
        except (BadRecord, UnicodeError) as error:
            yield Document(number, record.done, problem=_complain(record, source, error))
            continue
        if text and not text.isspace():
            kept, key = True, int.from_bytes(hashlib.sha256(data).digest()[:8]) >> 1
            yield Document(number, record.done, text, key, len(data))


def _text(value: Any, source: Source) -> str:
    if isinstance(value, BadRecord):
        raise value
    if isinstance(value, str):
        if source.filter and value:
            raise BadRecord("a text file has no fields to filter on; drop the filter")
        return value
    if isinstance(value, bytes):
        line = value.decode().removeprefix("\ufeff")
        if not line or line.isspace():
            return ""
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise BadRecord(f"it is not JSON ({cause}); write one whole object on each line") from None
    if not isinstance(value, dict):
        raise BadRecord(f"it holds a {type(value).__name__}; write one JSON object on each line")
    if source.filter:
        name, _, wanted = source.filter.partition("=")
        found = _field(value, name.strip(), "the filter")
        if (found if isinstance(found, str) else str(found).lower()) not in map(str.strip, wanted.split(",")):
            return ""
    if not isinstance(text := _field(value, source.text_field, "data.text_field (--text-field)"), str):
        raise BadRecord(f"its field {source.text_field!r} holds {text!r:.40}, not text; correct it")
    return text


def _field(record: Any, name: str, setting: str) -> Any:
    for key in [name] if name in record else name.split("."):
        if not isinstance(record, dict) or key not in record:
            present = f", only {', '.join(map(repr, list(record)[:20]))}" if isinstance(record, dict) and record else ""
            raise BadRecord(f"it has no field {name!r}{present}; correct it or {setting}")
        record = record[key]
    return record.decode() if isinstance(record, bytes) else record


def _complain(record: Record, source: Source, error: Exception) -> str:
    """Raises, or returns the message if bad records are skipped."""
    cause, number = str(error), record.number
    if isinstance(error, UnicodeError):
        cause = "it is not UTF-8; save it as UTF-8 text"
    if isinstance(error, UnicodeEncodeError) and isinstance(record.value, str):
        number += error.object.count("\n", 0, error.start)
    if record.after and source.skip_bad:  # Counting lines each time is quadratic.
        place = f", line {number} after byte {record.after}"
    else:
        place = f", {record.unit} {_lines_before(record) + number}" if number else ""
    message = f"{record.file.url}{place}: {cause}."
    if not source.skip_bad:
        kind = DamageError if isinstance(error, Damage) else BadInput
        raise kind(f"{message} To skip bad records, set data.skip_bad=true (--skip-bad).") from None
    return message


def _lines_before(record: Record) -> int:
    """How many lines begin before the byte `record.after`."""
    if not record.after:
        return 0
    edges = [(at, min(at + 2**22, record.after - 1)) for at in range(0, record.after - 1, 2**22)]
    return 1 + sum(record.file.read(*edge).count(b"\n") for edge in edges)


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


def nothing_in(source: Source) -> UserError:
    return UserError(f"{source.label} holds no text" + (f" with {source.filter}." if source.filter else "."))
