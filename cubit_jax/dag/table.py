"""Tables of measurements in, and lists of edges in and out."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from cubit_jax.dag import labels
from cubit_jax.dag.graphs import strongest_first
from cubit_jax.util.cells import as_text
from cubit_jax.util.errors import UserError
from cubit_jax.util.progress import say

MIN_ROWS = 10
_MOST_LABELS = 4  # Columns beyond the limit that are read, since they may prove to be labels.

Row = tuple[int, list[str]]  # A line number, and cells.


def _rows(path: Path) -> tuple[Iterator[Row], bool]:
    """The rows that are not blank, with their line numbers; and whether a comma is the decimal mark."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    first, _, rest = text.strip().partition("\n")
    delimiter = next((mark for mark in ";\t" if mark in first and (mark in rest or not rest)), ",")

    def rows() -> Iterator[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}. Look for an unclosed quote.") from None

    return rows(), delimiter == ";" and "." not in rest


def _number(cell: str) -> float:
    try:
        return float(cell.replace("−", "-").replace("_", "?"))
    except ValueError:
        return math.nan


def _header(path: Path, line: int, header: list[str]) -> list[str]:
    while header and not header[-1]:
        header.pop()
    names = header[1:] if header[:1] == [""] else header
    if len(names) < 2:
        raise UserError(f"{path}, line {line}: expected a header of at least two names, with nothing above it.")
    if "" in names:
        raise UserError(f"{path}: column {header.index('', 1) + 1} has no name. Name it or remove it.")
    counted = any(names == [str(i + base) for i in range(len(names))] for base in (0, 1))
    if not counted and all(math.isfinite(_number(name.replace(",", "."))) for name in names):
        raise UserError(f"{path}, line {line} holds numbers. Put a header of column names above it.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{path}: more than one column is named {repeated[0]!r}. Give each its own name.")
    return header


def _samples(path: Path, rows: Iterator[Row], width: int) -> Iterator[Row]:
    """The rows, each `width` cells long, without those that are labelled as summaries."""
    summary = False
    for line, row in rows:
        if any(row[width:]):
            raise UserError(f"{path}, line {line} has {len(row)} cells, but the header has {width}.")
        label = next(filter(None, row))
        if summary := labels.is_summary(label, summary):
            say(f"Line {line}, {label!r}, is a summary, and is left out.")
        else:
            yield line, (row + [""] * width)[:width]


def _not_a_number(path: Path, line: int, name: str, cell: str) -> UserError:
    fault = f"holds {cell[:40]!r}, which is not a plain number below 1e100" if cell else "is empty"
    marks = "Use one decimal mark throughout the file, and no thousands separators"
    remedy = marks if re.fullmatch(r"\W?\d+([.,\s]\d+)+", cell) else "Fix it, or drop its row or column"
    return UserError(f"{path}, line {line}: column {name!r} {fault}. {remedy}.")


def _is_running_id(path: Path, name: str, column: np.ndarray) -> bool:
    if labels.is_id(name) and labels.is_whole(column):
        if len(np.unique(column)) == len(column):
            return True
        raise UserError(
            f"{path}: column {name!r} is named like an id, but repeats. Remove it, or rename it to keep it."
        )
    if labels.counts_up(column) and column[0] not in (0, 1):
        raise UserError(
            f"{path}: column {name!r} counts up by one, like an id. Remove it, or shuffle the rows to keep it."
        )
    return labels.counts_up(column)


def read_table(path: Path, max_columns: int) -> tuple[list[str], np.ndarray]:
    """The variables' names, and their samples. It says what it leaves out: labels, ids and summaries."""
    rows, decimal_comma = _rows(path)
    header = _header(path, *next(rows, (1, [])))
    if len(header) > max_columns + _MOST_LABELS:
        raise _too_wide(path, len(header), max_columns)

    def number(cell: str) -> float:
        return _number(cell.replace(",", ".") if decimal_comma else cell)

    samples = _samples(path, rows, len(header))
    top = list(islice(samples, MIN_ROWS))
    skipped = {i for i, name in enumerate(header) if labels.is_index(name)}
    for i, name in enumerate(header):  # Words that differ from row to row label the rows.
        words = {row[i] for _, row in top if math.isnan(number(row[i])) and labels.is_label(row[i])}
        if (i == 0 or labels.is_id(name)) and len(words) == len(top) > 0:
            skipped.add(i)
    columns, lines = [i for i in range(len(header)) if i not in skipped], []

    def values() -> Iterator[float]:
        for line, row in chain(top, samples):
            lines.append(line)
            for i in columns:
                if not abs(value := number(row[i])) < 1e100:
                    raise _not_a_number(path, line, header[i], row[i])
                yield value

    data = np.fromiter(values(), float).reshape(len(lines), len(columns))
    if len(data) < MIN_ROWS:
        raise UserError(f"{path} has too few rows: {len(data)}, where at least {MIN_ROWS} are needed.")
    skipped |= {i for i, column in zip(columns, data.T, strict=True) if _is_running_id(path, header[i], column)}
    for i in sorted(skipped):
        say(f"Column {repr(header[i]) if header[i] else i + 1} labels the rows, and is left out.")
    names, data = [header[i] for i in columns if i not in skipped], data[:, [i not in skipped for i in columns]]
    _check_variables(path, names, data, max_columns)
    if (total := labels.unlabelled_total(data)) is not None:
        raise UserError(f"{path}, line {lines[total]} is the sum of the other rows. Remove it.")
    return names, data


def _too_wide(path: Path, columns: int, max_columns: int) -> UserError:
    return UserError(f"{path} has {columns:,} columns, and the limit is {max_columns}. Keep fewer.")


def _check_variables(path: Path, names: list[str], data: np.ndarray, max_columns: int) -> None:
    if len(names) > max_columns:
        raise _too_wide(path, len(names), max_columns)
    if len(names) < 2:
        raise UserError(f"{path} needs at least two columns of measurements.")
    if len(data) <= len(names):
        raise UserError(f"{path} has too few rows: {len(data)}, where {len(names)} columns need {len(names) + 1}.")
    if constant := [name for name, column in zip(names, data.T, strict=True) if np.ptp(column) < 1e-100]:
        raise UserError(f"{path}: column {constant[0]!r} is constant, so it shows no effect. Remove it.")


def read_edges(path: Path) -> list[tuple[str, str]]:
    """The columns `from` and `to` of a CSV file."""
    rows, _ = _rows(path)
    header = [name.lower() for name in next(rows, (1, []))[1]]
    if not {"from", "to"} <= set(header):
        raise UserError(f"{path} must start with a header that has the columns from and to.")
    padded = (row + [""] * len(header) for _, row in rows)
    return [(row[header.index("from")], row[header.index("to")]) for row in padded]


def edge_matrix(edges: Iterable[tuple[str, str]], names: list[str]) -> np.ndarray:
    """True at each edge. A name may be spelled as in the table or as `write_edges` wrote it."""
    index = {spell(name): i for spell in (as_text, str) for i, name in enumerate(names)}
    matrix = np.zeros((len(names), len(names)), bool)
    for source, target in edges:
        if unknown := [name for name in (source, target) if name not in index]:
            raise UserError(f"The edge {source!r} -> {target!r} names {unknown[0]!r}, which is not a column.")
        matrix[index[source], index[target]] = True
    return matrix


def write_edges(path: Path, names: list[str], weights: np.ndarray) -> None:
    rows = [(as_text(names[i]), as_text(names[j]), f"{weights[i, j]:.4g}") for i, j in strongest_first(weights)]
    # A spreadsheet may split at semicolons or tabs too.
    quote = {";", "\t"} & set("".join(names))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL if quote else csv.QUOTE_MINIMAL)
        writer.writerows([("from", "to", "weight"), *rows])
