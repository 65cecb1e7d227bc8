"""How a sweep and a comparison choose among the values of a tuned key, so that both choose alike."""

import math
from collections.abc import Sequence

from etils import epath

from cubit_jax.run.divergence import divergence
from cubit_jax.run.files import is_run
from cubit_jax.run.metrics import log_ends
from cubit_jax.run.record import read_facts


def final_loss(folder: epath.Path) -> float | None:
    """The last validation loss. It is infinite if the run diverged, and None if it has not ended with one."""
    if not is_run(folder):
        return None
    ends, train = log_ends(folder), read_facts(folder)["config"]["train"]
    if divergence(ends, train):
        return math.inf
    if ends.step < train["steps"] or "validation_loss" not in ends.last:
        return None
    return math.inf if ends.last["validation_loss"] is None else ends.last["validation_loss"]


def best(folders: Sequence[epath.Path]) -> epath.Path | None:
    """The run with the lowest final loss, once all have ended. It is None if all diverged."""
    losses = {folder: loss for folder in folders if (loss := final_loss(folder)) is not None}
    if len(losses) < len(folders) or min(losses.values(), default=math.inf) == math.inf:
        return None
    return min(losses, key=lambda folder: (losses[folder], folder.name))
