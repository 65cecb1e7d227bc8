"""Users' text in a table or a plot."""

import re


def as_text(cell: str) -> str:
    """An apostrophe stops a spreadsheet from running a cell as a formula. No two cells come out alike."""
    return re.sub(r"^(?=\s*[-=+@'])", "'", cell)


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
