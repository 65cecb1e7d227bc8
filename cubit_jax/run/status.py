"""Where a run stands, from a few small reads of its folder. It loads no JAX."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from etils import epath

from cubit_jax.run.divergence import divergence
from cubit_jax.run.files import saved_steps
from cubit_jax.run.lease import is_held
from cubit_jax.run.metrics import log_ends
from cubit_jax.run.record import read_facts
from cubit_jax.run.stops import why_stopped
from cubit_jax.util.errors import BUG, explain

State = Literal["running", "stopped", "diverged", "finished", "imported", "unreadable"]


@dataclass(frozen=True)
class Status:
    run: str
    state: State
    step: int | None = None
    steps: int | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None  # Of training, at that speed.
    checkpoint_step: int | None = None
    checkpoint_age: float | None = None  # Seconds.
    why_stopped: str | None = None


def status(folder: epath.Path) -> Status:
    """A run that cannot be read has that as its state, so that it hides no other."""
    try:
        return _status(folder)
    except Exception as error:
        code, message = explain(error)
        why = f"its run.json or its log is damaged ({message})" if code == BUG else message.partition("\n")[0]
        return Status(str(folder), "unreadable", why_stopped=why)


def _status(folder: epath.Path) -> Status:
    facts = read_facts(folder)
    if facts["corpus"] is None:
        return Status(str(folder), "imported")
    ends, saved, running = log_ends(folder), max(saved_steps(folder), default=None), is_held(folder)
    train, data = facts["config"]["train"], facts["config"]["data"]
    why, step, rate = why_stopped(folder, running), max(ends.step, saved or 0), ends.last.get("tokens_per_second")
    once_saved = facts["checkpoint"]["step"] if facts["checkpoint"] else 0  # Checkpoints may have been tidied away.
    state: State = "stopped"
    if running:
        state = "running"
    elif how := divergence(ends, train):
        state, why = "diverged", how
    elif max(saved or 0, once_saved) >= train["steps"]:
        state, why = "finished", None
    left = age = None
    if rate and state in ("running", "stopped"):
        left = (train["steps"] - (step if running else saved or 0)) * data["batch_size"] * data["seq_len"] / rate
    if saved is not None:
        with suppress(FileNotFoundError):  # The job has just deleted it.
            age = max(time.time() - (folder / f"checkpoints/{saved}/_CHECKPOINT_METADATA").stat().mtime, 0)
    return Status(str(folder), state, step, train["steps"], ends.last.get("loss"), rate, left, saved, age, why)
