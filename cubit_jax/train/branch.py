"""Starts a new run from another's checkpoint: its weights, its optimizer and its place in the data."""

import json
from dataclasses import replace

from etils import epath

from cubit_jax.config.schema import Config
from cubit_jax.run import metrics
from cubit_jax.run.checkpoint import agreed_steps
from cubit_jax.run.files import write_whole
from cubit_jax.run.folder import Run
from cubit_jax.util.errors import UserError


def find_trunk(config: Config, folder: epath.Path) -> tuple[Run, int]:
    """The run and the step that `train.branch_from` names."""
    path, _, step = str(config.train.branch_from).rpartition("@")
    trunk, wanted = Run.open(path), int(step)
    if trunk.folder == folder:
        raise UserError("a branch needs a folder of its own. Choose a new --run-dir")
    if trunk.facts["corpus"] is None:
        raise UserError(f"{path} was imported, so it has no optimizer to branch with. Use train.init_from={path}")
    if config.train.init_from not in (None, trunk.config.train.init_from):
        raise UserError("train.branch_from and train.init_from name different starts. Set one of them to null")
    if wanted not in (steps := agreed_steps(trunk.folder)):
        raise UserError(f"{path} has no checkpoint at step {wanted}; it has {steps}. checkpoint.milestones keeps more")
    if config.train.steps <= wanted:
        raise UserError(f"a branch's steps count from its trunk's start, so train.steps must be over {wanted:,}")
    return trunk, wanted


def as_at(trunk: Run, folder: epath.Path, step: int, weights: str) -> Run:
    """The trunk's record as it stood at `step`, in the branch's folder."""
    changes = [change for change in trunk.facts["changes"] if change["step"] < step]
    origin = {"run": str(trunk.folder), "step": step, "weights": weights}
    news = {"changes": changes, "checkpoint": None, "milestones": [], "branched_from": origin}
    return replace(trunk, folder=folder, facts=trunk.facts | news)


def copy_log(trunk: Run, folder: epath.Path, step: int) -> None:
    lines = [f"{json.dumps(line)}\n" for line in metrics.read_metrics(trunk.folder) if line["step"] <= step]
    write_whole(folder / metrics.NAME, "".join(lines))
