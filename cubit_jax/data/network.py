"""Which faults of a server pass, and waiting for them to."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from cubit_jax.data.workers import pause
from cubit_jax.util.errors import PassingError
from cubit_jax.util.progress import say

PATIENCE = 600  # Seconds of asking again.
FIRST_CONTACT = 7  # The same for a server that has never answered, since its name may be misspelt.
FIRST_WAIT, LONGEST_WAIT = 0.25, 30
LASTING = FileNotFoundError, NotADirectoryError, PermissionError, ValueError, TypeError, NotImplementedError


def patiently[T](ask: Callable[[], T], url: str, answered_before: bool) -> T:
    """Asks again while the fault is one that passes. Any other is raised as it is."""
    began, backoff = time.monotonic(), FIRST_WAIT
    while True:
        try:
            return ask()
        except Exception as error:  # Each file system has exceptions of its own.
            if not passes(error):
                raise
            answered_before = answered_before or _status(error) is not None
            wait, problem = max(backoff, _retry_after(error)), describe(error)
        if time.monotonic() + wait - began > (PATIENCE if answered_before else FIRST_CONTACT):
            raise PassingError(f"Cannot read {url} ({problem}).")
        pause(0)
        say(f"Reading {url} failed ({problem}). Trying again in {wait:g} s.")
        pause(wait)
        backoff = min(2 * backoff, LONGEST_WAIT)


def passes(error: BaseException) -> bool:
    """The first cause decides, because fsspec and the hub's client report any failed look-up as a missing file."""
    if (status := _status(error)) is not None:
        return status in (408, 425, 429) or status >= 500
    *_, first = _causes(error)
    return not isinstance(first, LASTING) and "Credentials" not in type(first).__name__


def describe(error: BaseException) -> str:
    if status := _status(error):
        return f"HTTP status {status}"
    *_, first = _causes(error)
    return f"{type(first).__name__}: {first}".strip().splitlines()[0]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _replies(error: BaseException) -> Iterator[tuple[int, Any]]:
    """The status and headers of each refusal behind an error."""
    for cause in _causes(error):
        reply = getattr(cause, "response", cause)
        if isinstance(reply, dict):  # From botocore.
            reply = reply.get("ResponseMetadata", {})
            status, headers = reply.get("HTTPStatusCode"), reply.get("HTTPHeaders")
        elif type(reply).__name__ == "HttpError":  # From gcsfs.
            status, headers = getattr(reply, "code", None), {}
        else:  # From aiohttp or httpx.
            status = getattr(reply, "status", None) or getattr(reply, "status_code", None)
            headers = getattr(reply, "headers", None)
        if isinstance(status, int) and status >= 400:
            yield status, headers or {}


def _status(error: BaseException) -> int | None:
    return next((status for status, _ in _replies(error)), None)


def _retry_after(error: BaseException) -> float:
    """The seconds that the server asks for, as a number or as a date."""
    for _, headers in _replies(error):
        if (value := headers.get("retry-after", "").strip()).isdecimal():
            return int(value)
        with suppress(ValueError):
            return round(parsedate_to_datetime(value).timestamp() - time.time()) + 1
    return 0
