"""Tables of measurements in, and lists of edges in and out."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from cubit_jax.cells import as_text
from cubit_jax.dag.graphs import strongest_first
from cubit_jax.errors import UserError

MIN_ROWS = 10


def _rows(path: Path) -> tuple[Iterator[tuple[int, list[str]]], bool]:
    """The rows that are not blank, with their line numbers; and whether a comma is the decimal mark."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    first, _, rest = text.strip().partition("\n")
    delimiter = next((mark for mark in ";\t" if mark in first and (mark in rest or not rest)), ",")

    def rows() -> Iterator[tuple[int, list[str]]]:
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


def read_table(path: Path, max_columns: int) -> tuple[list[str], np.ndarray]:
    """The header's names, and the numbers under them. An unnamed first column holds row labels, and is left out."""
    rows, decimal_comma = _rows(path)
    line, header = next(rows, (1, []))
    while header and not header[-1]:
        header.pop()
    start = int(header[:1] == [""])
    names = header[start:]
    if len(names) < 2:
        raise UserError(f"{path}, line {line}: expected a header of at least two names, with nothing above it.")
    if len(names) > max_columns:
        raise UserError(f"{path} has {len(names):,} columns, and the limit is {max_columns}. Keep fewer.")
    if "" in names:
        raise UserError(f"{path}: column {header.index('', start) + 1} has no name. Name it or remove it.")
    counted = any(names == [str(i + base) for i in range(len(names))] for base in (0, 1))
    if not counted and all(math.isfinite(_number(name.replace(",", "."))) for name in names):
        raise UserError(f"{path}, line {line} holds numbers. Put a header of column names above it.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{path}: more than one column is named {repeated[0]!r}. Give each its own name.")

    def values() -> Iterator[float]:
        for line, row in rows:
            if any(row[len(header) :]):
                raise UserError(f"{path}, line {line} has {len(row)} cells, but the header has {len(header)}.")
            for name, cell in zip(names, row[start:] + [""] * len(names), strict=False):
                value = _number(cell.replace(",", ".") if decimal_comma else cell)
                if not abs(value) < 1e100:
                    fault = f"holds {cell[:40]!r}, which is not a plain number below 1e100" if cell else "is empty"
                    marks = "Use one decimal mark throughout the file, and no thousands separators"
                    remedy = marks if re.fullmatch(r"\W?\d+([.,\s]\d+)+", cell) else "Fix it, or drop its row or column"
                    raise UserError(f"{path}, line {line}: column {name!r} {fault}. {remedy}.")
                yield value

    data = np.fromiter(values(), float).reshape(-1, len(names))
    if len(data) < (least := max(MIN_ROWS, len(names) + 1)):
        raise UserError(f"{path} has too few rows: {len(data)}, where {len(names)} columns need at least {least}.")
    if constant := [name for name, column in zip(names, data.T, strict=True) if np.ptp(column) < 1e-100]:
        raise UserError(f"{path}: column {constant[0]!r} is constant, so it shows no effect. Remove it.")
    return names, data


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
