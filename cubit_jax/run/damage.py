"""Tells a checkpoint that is damaged from one that merely could not be read."""

import json
import re

from etils import epath

from cubit_jax.util.errors import DamageError

# TensorStore and XLA put a status first in a message. TensorStore's errors are all ValueError.
_BAD_BYTES = re.compile(r"^(DATA_LOSS|NOT_FOUND|OUT_OF_RANGE): |Error decoding |Invalid JSON|contains unknown key")
_BAD_MOMENT = re.compile(r"^(RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED): ")


def shows_damage(error: BaseException, checkpoint: epath.Path) -> bool:
    """Whether `error` speaks of the checkpoint's content, and the storage is answering for all its files."""
    chain = causes(error)
    return any(map(_is_about_content, chain)) and not any(map(_is_passing, chain)) and _is_readable(checkpoint)


def causes(error: BaseException | None) -> list[BaseException]:
    """The error, and those that led to it."""
    return [error, *causes(error.__cause__ or error.__context__)] if error else []


def _is_about_content(error: BaseException) -> bool:
    if isinstance(error, DamageError | FileNotFoundError | KeyError | json.JSONDecodeError | UnicodeDecodeError):
        return type(error).__module__ in ("builtins", "json.decoder", DamageError.__module__)  # Not Orbax's wrappers.
    return isinstance(error, ValueError) and bool(_BAD_BYTES.search(str(error)))


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, OSError | MemoryError):
        return not isinstance(error, FileNotFoundError)
    return bool(_BAD_MOMENT.search(str(error)))


def _is_readable(path: epath.Path) -> bool:
    """Libraries take a file that they may not open, or cannot reach, for one that is absent."""
    try:
        if path.is_dir():
            return all(map(_is_readable, path.iterdir()))
        with path.open("rb") as file:
            file.read(1)
    except Exception:
        return False
    return True
