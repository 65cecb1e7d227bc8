"""One process's part in a job: agreeing with the others, being asked to stop, and never hanging."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from cubit_jax import progress
from cubit_jax.errors import BUG, PASSING, explain
from cubit_jax.train.joining import join


@contextmanager
def job() -> Iterator[None]:
    """Take part in the job that the environment describes. An error here ends every process of it."""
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
    print(f"cubit: process {jax.process_index()}: {message}", file=sys.stderr, flush=True)
    os._exit(code)


def is_leader() -> bool:
    return jax.process_index() == 0


def say(message: str) -> None:
    if is_leader():
        progress.say(message)


def gather(x: Any) -> np.ndarray:
    """Every process's `x`, stacked. It is also a barrier."""
    x = np.ascontiguousarray(x)
    if jax.process_count() == 1:
        return x[None]
    return np.ascontiguousarray(multihost_utils.process_allgather(x.view(np.uint8))).view(x.dtype)


class Signals:
    """From `catch` to `close`, turns SIGTERM and SIGINT into a request to stop. A second SIGINT kills."""

    def __init__(self) -> None:
        self.received = 0
        self._before: dict[signal.Signals, Any] = {}

    def catch(self) -> None:
        handled = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        self._before = {number: signal.signal(number, self._note) for number in handled}

    def _note(self, number: int, _: Any) -> None:
        self.received = number
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_IGN if self.received and jax.process_count() > 1 else handler)


class Watchdog:
    """Ends the process if `beat` is not called for `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._done = timeout, threading.Event()
        self.beat("starting")

    def beat(self, activity: str) -> None:
        self._activity, self._idle = activity, 0.0

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._done.wait(min(self._timeout / 4, 1)):
            self._idle += min(time.monotonic() - last, 2)  # Time spent suspended is no stall.
            last = time.monotonic()
            if self._idle > self._timeout:
                abort(f"stalled while {self._activity}, for over train.stall_timeout ({self._timeout:g} s)")

    def __enter__(self) -> "Watchdog":
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._done.set()
