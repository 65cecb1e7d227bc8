"""Refuses a reading option that cannot have any effect, since whoever set it expects another corpus."""

from cubit_jax.config.data import Reading, Source
from cubit_jax.data import formats
from cubit_jax.data.contents import Contents
from cubit_jax.data.pieces import split_lazily
from cubit_jax.data.store import Store
from cubit_jax.util.errors import UserError

FIELDS = "text_field", "filter"


def check_options(source: Source, found: Contents | Store, shared: Reading | None = None) -> None:
    """`shared` holds what a corpus inherits from its mixture, which may be meant for the others."""
    inherited = shared.model_dump() if shared else {}
    given = source.model_dump(exclude={"path", "weight", "skip_bad"}, exclude_defaults=True)
    for key, value in given.items():
        if inherited.get(key) != value and (reason := _objection(key, source, found)):
            raise UserError(f"{key}={value} does not apply to {source.label}, which {reason}. Drop the setting.")


def _objection(key: str, source: Source, found: Contents | Store) -> str | None:
    if isinstance(found, Store):
        made_with, given = found.manifest["source"].get(key), getattr(source, key)
        return None if made_with in (given, [given]) else f"is a token store that was made with {key}={made_with}"
    if key == "validation_fraction" and found.validation and source.validation_fraction:
        return "has a validation set of its own"
    if key in FIELDS and found.tokenized:
        return "is tokenized already"
    if key in FIELDS and _is_prose(source, found):
        return "is plain text and has no fields"
    return None


def _is_prose(source: Source, contents: Contents) -> bool:
    if any(formats.named_format(file) is not formats.TEXT for file in contents.files):
        return False
    records = (record for piece in split_lazily(contents.files) for record in piece.records(source.fields))
    return (first := next(records, None)) is not None and isinstance(first.value, str)
