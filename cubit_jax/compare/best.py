"""Keeps each arm at its own best value of a key. One seed makes the choice, and only the others are reported."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from cubit_jax.compare.records import Record
from cubit_jax.config.presets import nearest
from cubit_jax.run import tuning
from cubit_jax.util.errors import UserError


class Choice(NamedTuple):
    """Of one arm's value."""

    winner: str  # The name of the run that had it.
    value: Any
    losses: list[tuple[Any, float | None]]  # Each value that was tried, and its last validation loss.

    @property
    def at_edge(self) -> bool:
        grid = [value for value, _ in self.losses]
        return all(type(x) in (int, float) for x in grid) and self.value in (min(grid), max(grid))


class Tuned(NamedTuple):
    records: list[Record]  # Those to report.
    choices: list[Choice]
    notes: list[str]


def at_best(records: list[Record], key: str, settings: Callable[[Record], dict[str, Any]]) -> Tuned:
    """An arm's runs differ only in their seed and in `key`."""
    if key not in (known := settings(records[0])):
        raise UserError(f"--best-over {key} is not a setting of the experiment; {nearest(key, known)}")
    arms = defaultdict(list)
    for record in records:
        others = settings(record) | {key: None}
        arms[record.run.facts["corpus"], record.run.facts["tokenizer"], json.dumps(others)].append(record)
    kept, choices, notes = [], [], []
    for arm in arms.values():
        seed = min(record.run.config.train.seed for record in arm)
        trials = {x.run.folder: settings(x)[key] for x in arm if x.run.config.train.seed == seed}
        if not (winner := tuning.best(list(trials))):
            need = f"seed {seed} must finish every {key}, with a validation loss"
            notes.append(f"{next(iter(trials)).name} and its like are left out: {need}.")
            continue
        losses = [(value, tuning.final_loss(folder)) for folder, value in trials.items()]
        choices.append(Choice(winner.name, trials[winner], losses))
        reported = [x for x in arm if x.run.folder not in trials and settings(x)[key] == trials[winner]]
        if not reported:
            notes.append(f"The arm of {winner.name} is left out: no other seed has {key}={trials[winner]}.")
        kept += reported
    if not kept:
        raise UserError("\n".join(notes))
    if edges := [choice.winner for choice in choices if choice.at_edge]:
        notes.append(f"A better {key} may lie beyond the edge of the grid, where these were best: {', '.join(edges)}.")
    return Tuned(kept, choices, notes)
