"""Messages and progress, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn


def say(message: str) -> None:
    print(message + "\n", end="", file=sys.stderr, flush=True)  # One write, so that threads' lines stay whole.


@contextmanager
def progress(label: str, total: int, start: int = 0, quiet: float = 10) -> Iterator[Callable[..., None]]:
    """Yields `update(done, note="", rate=None)`, where `rate` is units a second and defaults to the mean.

    A terminal gets a bar. A log gets plain lines, at least `quiet` seconds apart.
    """
    console = Console(stderr=True)
    columns = BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False)
    task = bar.add_task(label, total=total, completed=start)
    began = shown = time.monotonic()

    def update(done: int, note: str = "", rate: float | None = None) -> None:
        nonlocal shown
        now = time.monotonic()
        rate = rate or (done - start) / max(now - began, 1e-9)
        left = f"{timedelta(seconds=round(max(total - done, 0) / rate))} left" if rate > 0 else ""
        line = "  ".join(filter(None, (f"{label} {done:,}/{total:,}", note, left)))
        bar.update(task, completed=done, description=line)
        if not console.is_terminal and now - shown >= quiet:
            shown = now
            say(line)

    if console.is_terminal:
        bar.start()
    try:
        yield update
    finally:
        if console.is_terminal:
            bar.stop()
