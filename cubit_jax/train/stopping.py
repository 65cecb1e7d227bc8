"""A training process's answer to SIGTERM and Ctrl-C."""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import jax

from cubit_jax.util.signals import STOPS, caught_signals


class _Interrupted(BaseException):
    pass


class Signals:
    """From `catch` to `close`, turns SIGTERM and SIGINT into a request to stop. A second SIGINT kills."""

    def __init__(self) -> None:
        self._stack, self._waiting = ExitStack(), False
        self._caught: list[int] = []

    @property
    def received(self) -> int:
        """The latest signal's number, or 0."""
        return self._caught[-1] if self._caught else 0

    def catch(self) -> None:
        self._caught = self._stack.enter_context(caught_signals(STOPS, self._arrived))

    def _arrived(self) -> None:
        if self.received == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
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
        self._stack.close()
        if self.received and jax.process_count() > 1:  # A late signal would kill it while its peers finish.
            for number in STOPS:
                signal.signal(number, signal.SIG_IGN)
