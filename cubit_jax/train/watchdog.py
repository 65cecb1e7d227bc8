"""Notices a job that has stalled."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cubit_jax.parallel.cluster import say


class Watchdog:
    """Says what is taking long, and calls `on_stall` if `beat` is not called for `timeout` seconds."""

    FIRST_WORD, LONGEST_SILENCE = 15, 120  # Seconds.

    def __init__(self, timeout: float, on_stall: Callable[[str], None]) -> None:
        self._timeout, self._on_stall, self._done = timeout, on_stall, threading.Event()
        self.beat(None)

    def beat(self, activity: str | None) -> None:
        """None is for work that reports for itself, and may take any time."""
        self._activity, self._idle, self._next_word = activity, 0.0, self.FIRST_WORD

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._done.wait(min(self._timeout / 4, 1)):
            self._idle += min(time.monotonic() - last, 2)  # Time spent suspended is no stall.
            last = time.monotonic()
            if self._activity and self._idle > self._timeout:
                self._on_stall(f"stalled while {self._activity}, for over train.stall_timeout ({self._timeout:g} s)")
            if self._activity and self._idle > self._next_word:
                self._next_word += min(self._next_word, self.LONGEST_SILENCE)
                with suppress(OSError):  # A full disk under the job's output must not end the watch.
                    say(f"Still {self._activity}, after {self._idle:.0f} s")

    def __enter__(self) -> "Watchdog":
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._done.set()
