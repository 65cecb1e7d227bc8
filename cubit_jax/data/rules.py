"""What decides how a source is read. A run or a store records it, and keeps it when the defaults move."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from cubit_jax.util.errors import UserError


@dataclass(frozen=True)
class Rules:
    version: int = 1
    by_name: bool = True  # Whether names mark splits, and the paperwork among text files.
    by_hash: bool = False  # Whether every document is held out whose hash is in the lowest `validation_fraction`.
    by_index: bool = True  # Whether a Megatron index gives the boundaries of documents.
    multiple: int = 1  # The validation set is this many times `validation_fraction` of the text,
    most: int = 2**62  # and at most this many bytes.
    passages: int = 32  # Documents are cut so that this many make up the validation set. With 0, none is cut.
    sample_bytes: int = 32 * 10**6  # Of text that a stream reads on opening, to find its validation set.
    shuffle_bytes: int = 2**18  # Of consecutive documents that a stream shuffles.
    checked_bytes: int = 2**35  # Of a stream's local files, read to notice an edit.

    @property
    def salt(self) -> list[dict[str, Any]]:
        """What a digest needs to tell these rules from others."""
        return [] if self == UNRECORDED else [asdict(self)]


CURRENT = Rules()
UNRECORDED = Rules(
    by_name=False,
    by_hash=True,
    by_index=False,
    multiple=5,
    most=500_000,
    passages=0,
    sample_bytes=10**8,
    shuffle_bytes=0,
    checked_bytes=0,
)
"""Those of version 0.1.0, which recorded none."""


def recorded_rules(record: dict[str, Any]) -> Rules:
    """From the content of a run.json or a store.json."""
    if (found := record.get("rules")) is None:
        return UNRECORDED
    if found.keys() != {field.name for field in fields(Rules)} or found["version"] != CURRENT.version:
        raise UserError("A newer cubit-jax recorded how this corpus is read. Upgrade it.")
    return Rules(**found)
