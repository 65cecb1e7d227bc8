"""Keeps each arm at its own best value of a key. One seed makes the choice, and only the others are reported."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from cubit_jax.compare.records import Record
from cubit_jax.config.presets import nearest
from cubit_jax.run import tuning
from cubit_jax.util.errors import UserError


def at_best(
    records: list[Record], key: str, settings: Callable[[Record], dict[str, Any]]
) -> tuple[list[Record], list[str]]:
    """The records to report, and a note on each choice. An arm's runs differ only in their seed and in `key`."""
    if key not in (known := settings(records[0])):
        raise UserError(f"--best-over {key} is not a setting of the experiment; {nearest(key, known)}")
    arms = defaultdict(list)
    for record in records:
        others = settings(record) | {key: None}
        arms[record.run.facts["corpus"], record.run.facts["tokenizer"], json.dumps(others)].append(record)
    kept, notes = [], []
    for arm in arms.values():
        chosen, note = _choose(arm, key, lambda record: settings(record)[key])
        kept += chosen
        notes.append(note)
    if not kept:
        raise UserError("\n".join(notes))
    return kept, notes


def _choose(arm: list[Record], key: str, value_of: Callable[[Record], Any]) -> tuple[list[Record], str]:
    seed = min(record.run.config.train.seed for record in arm)
    trials = {record.run.folder: record for record in arm if record.run.config.train.seed == seed}
    if not (winner := tuning.best(list(trials))):
        name = next(iter(trials)).name
        return [], f"{name} and its like are left out: seed {seed} must finish every {key}, with a validation loss."
    value, grid = value_of(trials[winner]), [value_of(record) for record in trials.values()]
    kept = [record for record in arm if record.run.folder not in trials and value_of(record) == value]
    note = (
        f"{winner.name} has the lowest validation loss of {len(grid)} at seed {seed}, which is therefore not reported."
    )
    if not kept:
        note += f" No other seed has {key}={value}, so the arm is left out."
    if all(type(x) in (int, float) for x in grid) and value in (min(grid), max(grid)):
        note += f" Its {key}={value} is at the edge of the grid, so a better value may lie beyond."
    return kept, note
