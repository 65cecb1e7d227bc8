"""One process's part in a job: agreeing with the others, being asked to stop, and never hanging."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

from cubit_jax import progress
from cubit_jax.errors import BUG, PASSING, explain
from cubit_jax.train.joining import join


@contextmanager
def job() -> Iterator[None]:
    """Take part in the job that the environment describes. An error here ends every process of it."""
    if not jax.distributed.is_initialized():
        join()
    try:
        yield
    except BaseException as error:
        if jax.process_count() == 1:
            raise
        # An orderly exit would wait for the other processes, which are waiting for this one.
        code, message = explain(error)
        if code == BUG:
            traceback.print_exc()
        abort(message, code)


def abort(message: str, code: int = PASSING) -> NoReturn:
    try:
        print(f"cubit: process {jax.process_index()}: {message}", file=sys.stderr, flush=True)
    finally:
        os._exit(code)


def is_leader() -> bool:
    return jax.process_index() == 0


def distributed_id() -> int:
    """The id that this process joined with. On a TPU slice `jax.process_index()` differs: it follows the chips."""
    return distributed.global_state.process_id


def say(message: str) -> None:
    if is_leader():
        progress.say(message)


def gather(x: Any) -> np.ndarray:
    """Every process's `x`, stacked. It is also a barrier."""
    x = np.ascontiguousarray(x)
    if jax.process_count() == 1:
        return x[None]
    return np.ascontiguousarray(multihost_utils.process_allgather(x.view(np.uint8))).view(x.dtype)


def from_leader(value: Any) -> Any:
    """The leader's plain data."""
    text = json.dumps(value).encode()
    longest = gather(np.int32(len(text))).max()
    return json.loads(gather(np.frombuffer(text.ljust(longest), np.uint8))[0].tobytes())


class _Interrupted(BaseException):
    pass


class Signals:
    """From `catch` to `close`, turns SIGTERM and SIGINT into a request to stop. A second SIGINT kills."""

    def __init__(self) -> None:
        self.received, self._waiting = 0, False
        self._before: dict[signal.Signals, Any] = {}

    def catch(self) -> None:
        handled = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        self._before = {number: signal.signal(number, self._note) for number in handled}

    def _note(self, number: int, _: Any) -> None:
        self.received = number
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
        if self._waiting:
            self._waiting = False
            raise _Interrupted

    def unless_stopped(self, wait: Callable[[], Any]) -> Any:
        """What `wait` returns, or None if a signal comes first or cuts it short."""
        try:
            try:
                self._waiting = True
                return None if self.received else wait()
            finally:
                self._waiting = False
        except _Interrupted:
            return None

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(
                number, signal.SIG_IGN if self.received and jax.process_count() > 1 else handler or signal.SIG_DFL
            )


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
