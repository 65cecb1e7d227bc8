"""Threads that read ahead. Their errors reach whoever waits for the result, and they never hold up the exit."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from contextvars import ContextVar
from queue import SimpleQueue

from cubit_jax.util.errors import PassingError

GRACE = 3.0  # Seconds that work under way gets to finish, once it is no longer wanted.

_closings = ContextVar[tuple[threading.Event, ...]](
    "closings", default=()
)  # Of this thread's `ahead`, and those above.


def pause(seconds: float) -> None:
    """Sleeps, or raises as soon as this thread's result is no longer wanted."""
    end = time.monotonic() + seconds
    while not any(closed.is_set() for closed in _closings.get()):
        if (left := end - time.monotonic()) <= 0:
            return
        time.sleep(min(left, 0.05))
    raise PassingError("The data is no longer wanted.")


def ahead[T, U](function: Callable[[T], U], items: Iterable[T], threads: int, depth: int) -> Generator[U, None, None]:
    """`map` on threads, in order, at most `depth` items ahead.

    The standard library's pool joins its threads at exit, so a server that never answers would keep the process alive.
    """
    closings = (*_closings.get(), threading.Event())
    tasks: SimpleQueue[tuple[Future[U], T] | None] = SimpleQueue()
    workers: list[threading.Thread] = []
    pending: deque[Future[U]] = deque()

    def work() -> None:
        _closings.set(closings)
        while task := tasks.get():
            try:
                pause(0)
                task[0].set_result(function(task[1]))
            except BaseException as error:
                task[0].set_exception(error)

    try:
        for item in items:
            pending.append(Future())
            tasks.put((pending[-1], item))
            if len(workers) < threads:
                workers.append(threading.Thread(target=work, name="data", daemon=True))
                workers[-1].start()
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        closings[-1].set()
        for _ in workers:
            tasks.put(None)
        end = time.monotonic() + GRACE
        for worker in workers:
            worker.join(max(end - time.monotonic(), 0))


def at_once[T, U](function: Callable[[T], U], items: Iterable[T], threads: int = 16) -> list[U]:
    """For work that mostly waits for a disk or a network."""
    return list(ahead(function, items, threads, 4 * threads))
