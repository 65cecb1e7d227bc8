"""When a run counts as diverged. The run itself, `cubit status` and `cubit compare` all ask here."""

from collections.abc import Mapping
from typing import Any

from cubit_jax.run.metrics import Ends
from cubit_jax.util.errors import UserError

MOST_SKIPPED = 10  # Steps in a row that are not finite.
_NOISE = {"random": 0.01, "trained": 0.5}  # How far a batch's loss can be above another's, by the starting weights.


def not_finite(step: int, steps: int, skipped: int) -> str | None:
    if skipped < (2 if step >= steps else MOST_SKIPPED):
        return None
    return f"its loss or gradient was not finite for the last {skipped} steps, up to step {step:,}"


def divergence(ends: Ends, train: Mapping[str, Any]) -> str | None:
    """How the run diverged, if it did. `train` is that section of its config. A loss can recover, until the end."""
    if why := not_finite(ends.step, train["steps"], ends.last.get("skipped") or 0):
        return why
    began = ends.first.get("loss")
    final = [loss for key in ("loss", "validation_loss") if (loss := ends.last.get(key)) is not None]
    if ends.step < train["steps"] or began is None or not final:
        return None
    if min(final) <= began * (1 + _NOISE["trained" if train.get("init_from") else "random"]):
        return None
    return f"its loss ended at {final[0]:.4g}, above the {began:.4g} at which it began"


def diverged(how: str) -> UserError:
    return UserError(f"the run diverged: {how}.\nLower optimizer.learning_rate, or raise model.ridge in a new run")
