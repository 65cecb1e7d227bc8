"""Catches the signals that ask a process to stop."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

STOPS = signal.SIGTERM, signal.SIGINT


@contextmanager
def caught_signals(numbers: Sequence[int], then: Callable[[], None] = lambda: None) -> Iterator[list[int]]:
    """A list that grows as these signals arrive. Each one also calls `then`. Only the main thread can catch any."""
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        caught.append(number)
        then()

    catchable = numbers if threading.current_thread() is threading.main_thread() else ()
    previous = {each: signal.signal(each, note) for each in catchable}
    try:
        yield caught
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler or signal.SIG_DFL)
