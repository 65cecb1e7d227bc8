"""Tells a table's data from its row labels, running ids and summary rows."""

import re

import numpy as np

_INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|row\.?names?|\.\.\.\d+", re.IGNORECASE)  # As pandas and R save an index.
_ID = re.compile(r"(?i:id|idx|index|row|no\.?|#|.*[_ .]id)|.*[a-z]I[Dd]")
_SUMMARY = re.compile(
    r"((grand |sub-?)?totals?|sums?|means?|averages?|avg|medians?|std|st\.? ?dev|sd):?", re.IGNORECASE
)
_QUANTITY = re.compile(r"\W{0,2}\d[\d.,\s']*\D{0,5}")
_EXTREME = re.compile(r"(min(imum)?|max(imum)?|count|n):?", re.IGNORECASE)


def is_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(name))


def is_label(cell: str) -> bool:
    """Words or a date, and not a number that has a unit or is oddly written."""
    return bool(cell) and not _QUANTITY.fullmatch(cell)


def is_summary(label: str, after_summary: bool) -> bool:
    """Max is also a name, so it counts only after a row that is plainly a summary."""
    return bool(_SUMMARY.fullmatch(label) or (after_summary and _EXTREME.fullmatch(label)))


def is_whole(column: np.ndarray) -> bool:
    return bool((column == column.round()).all())


def counts_up(column: np.ndarray) -> bool:
    return is_whole(column) and bool((np.diff(column) == 1).all())


def unlabelled_total(data: np.ndarray) -> int | None:
    """The first or last row, if it is the sum of the others, and far from them."""
    for index, rest in (-1, data[:-1]), (0, data[1:]):
        spread = rest.std(0)
        is_sum = np.allclose(data[index], rest.sum(0), rtol=5e-3, atol=0.05 * len(rest) ** 0.5 * spread)
        if is_sum and (np.abs(data[index] - rest.mean(0)) > 5 * spread).any():
            return index
    return None
