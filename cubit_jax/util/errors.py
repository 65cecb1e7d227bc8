"""The three kinds of error that commands show without a traceback, each with its exit code and its remedy."""

from typing import NamedTuple

BUG, MISTAKE, DAMAGE, PASSING = 1, 2, 3, 75  # Exit codes. The last is EX_TEMPFAIL, of sysexits.h.
FINAL = MISTAKE, DAMAGE
"""No restart would cure these, so launchers attempt none."""

_NETWORK_LIBRARIES = "aiohttp", "botocore", "gcsfs", "google.api_core", "google.auth", "httpx"  # They raise no OSError.


class UserError(ValueError):
    """Something the user can put right. The message names the cause and the remedy."""


class DamageError(Exception):
    """Stored data that evidence shows to be wrong: a checksum that differs, or a file that is cut short or missing.

    A read that merely fails is no evidence.
    """


class PassingError(OSError):
    """A fault of the network, the storage or the machine, after which the same command may succeed."""


class Failure(NamedTuple):
    code: int
    message: str


def explain(error: BaseException) -> Failure:
    """The exit code for `error`, and what to tell the user. A `BUG` deserves its traceback too."""
    if isinstance(error, UserError):
        return Failure(MISTAKE, str(error))
    if isinstance(error, DamageError):
        return Failure(DAMAGE, f"{error}\nRestore it from a copy, or make it again.")
    if isinstance(error, OSError | MemoryError) or type(error).__module__.startswith(_NETWORK_LIBRARIES):
        cause = str(error) or type(error).__name__
        return Failure(PASSING, f"{cause}\nWhen that has passed or been put right, run the same command again.")
    return Failure(BUG, f"{type(error).__name__}: {error}")
