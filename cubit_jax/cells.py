"""Users' text in a CSV file."""

import re


def as_text(cell: str) -> str:
    """An apostrophe stops a spreadsheet from running a cell as a formula. No two cells come out alike."""
    return re.sub(r"^(?=\s*[-=+@'])", "'", cell)
