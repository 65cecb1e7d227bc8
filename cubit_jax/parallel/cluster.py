"""One process's part in a job: agreeing with the others, and ending them all."""

import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

from cubit_jax.parallel.joining import join
from cubit_jax.util import progress
from cubit_jax.util.errors import BUG, PASSING, explain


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
