"""What the timing scripts share. It imports neither JAX nor PyTorch, so that both sides can use it."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def seconds(run: Callable[[], Any], budget: float = 2.0) -> float:
    """The median of at least three runs, and as many as fit in `budget` seconds, after one to warm up."""
    run()
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def queued_seconds(launch: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """For a GPU. Quick calls are queued several deep, as in training, so that the host's time does not count."""
    if (alone := seconds(lambda: wait(launch()), 0)) > 0.02:
        return alone
    return seconds(lambda: wait([launch() for _ in range(10)]), 0.1) / 10


class PyTorch:
    """Calls functions of torch_baselines.py in another interpreter, so that the two sides take turns."""

    def __init__(self, python: str | None) -> None:
        command = [python or sys.executable, str(Path(__file__).with_name("torch_baselines.py"))]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, name: str, *args: Any) -> Any:
        print(json.dumps([name, *args]), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise SystemExit("The PyTorch baseline failed. Give --python an interpreter that has torch.")
        return json.loads(answer)


def row(*cells: Any) -> None:
    print("| " + " | ".join("" if cell is None else str(cell) for cell in cells) + " |", flush=True)


def header(title: str, columns: Iterable[str]) -> None:
    print(f"\n{title}\n")
    row(*(columns := list(columns)))
    print("|---" * len(columns) + "|")
