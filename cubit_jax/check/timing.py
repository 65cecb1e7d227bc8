"""Times work on a device."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax


def seconds(launch: Callable[[], Any], depth: int = 5) -> float:
    """The median over three rounds, after one to warm up. Calls are queued `depth` deep, as they are in a step."""
    rounds = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(depth):
            last = launch()
        jax.block_until_ready(last)
        rounds.append((time.perf_counter() - start) / depth)
    return statistics.median(rounds[1:])
