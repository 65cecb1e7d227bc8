"""Groups runs that differ only in seed, and measures each group's gap to its baseline."""

import json
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from cubit_jax.compare.best import Choice, at_best
from cubit_jax.compare.budgets import add_equal_budgets
from cubit_jax.compare.records import Measure, Record, read_record
from cubit_jax.config.effects import Effect
from cubit_jax.config.presets import dotted, nearest, read_config
from cubit_jax.config.schema import effect_of
from cubit_jax.run.files import find_runs, resolve
from cubit_jax.util.errors import DamageError, UserError

DEFAULT_BASELINE = "model.mixer=attention"
_OF_THE_MIXER = ("model.lrr", "model.ridge", "model.reference", "model.options")


class Gap(NamedTuple):
    value: float
    margin: float | None  # Half the width of a 95% interval.
    pairs: int  # 0 if the seeds are not paired.


def gap(ours: dict[int, float], theirs: dict[int, float]) -> Gap:
    """From figures by seed: paired over the seeds that both have, if there are two; or else Welch's interval."""
    shared = sorted(ours.keys() & theirs.keys())
    pairs = len(shared) if len(shared) > 1 else 0
    a, b = (np.array([figures[seed] for seed in (shared if pairs else figures)]) for figures in (ours, theirs))
    value = float(a.mean() - b.mean())
    if min(len(a), len(b)) < 2:
        return Gap(value, None, 0)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of figures that do not vary.
        test = stats.ttest_rel(a, b) if pairs else stats.ttest_ind(a, b, equal_var=False)
        low, high = test.confidence_interval()
    no_spread = not np.ptp(a - b) if pairs else not (np.ptp(a) or np.ptp(b))
    return Gap(value, 0.0 if no_spread else float(high - low) / 2, pairs)


@dataclass(eq=False)
class Group:
    """Finished runs that differ only in seed, or one unfinished run."""

    records: list[Record]
    settings: dict[str, Any]
    label: str = ""
    particulars: str = ""  # Its values of the settings that vary in its section.
    baseline: "Group | None" = None
    role: str = ""  # Why it has no baseline.

    def figures(self, measure: Measure) -> dict[int, float]:
        return {r.run.config.train.seed: r.figures[measure] for r in self.records if measure in r.figures}

    def mean(self, measure: Measure) -> float:
        return float(np.mean(list(self.figures(measure).values())))

    def gap(self, measure: Measure) -> Gap | None:
        ours, theirs = self.figures(measure), self.baseline.figures(measure) if self.baseline else {}
        return gap(ours, theirs) if ours and theirs else None

    def cost(self) -> dict[str, float | None]:
        """Means over the runs."""
        ends = [list(series.values())[-1] for record in self.records if (series := record.series("loss"))]
        tokens, seconds = (
            float(np.mean([end[key] for end in ends])) if ends else None for key in ("tokens", "seconds")
        )
        rate = tokens / seconds if tokens and seconds else None
        size = self.records[0].run.facts.get("parameters")
        return {"parameters": size, "tokens": tokens, "seconds": seconds, "tokens_per_second": rate}


class Comparison(NamedTuple):
    sections: list[list[Group]]  # One for each corpus and tokenizer. Nothing is compared between them.
    notes: list[str]
    choices: list[Choice]  # Under --best-over.


def _settings(record: Record, types: set[str]) -> dict[str, Any]:
    """The type is the one that ran. A run that did not record it takes the others', if their `types` agree."""
    settings = record.run.config.flat() | {"train.dtype": record.run.settings()["train.dtype"]}
    if settings["train.dtype"] == "auto" and len(types) == 1:
        (settings["train.dtype"],) = types
    del settings["train.seed"]
    for key, fingerprint in record.run.facts["custom"].items():
        settings[key] = f"custom-{fingerprint}"
    return {key: x for key, x in settings.items() if effect_of(key) not in (Effect.WATCHING, Effect.NAME)}


def _readable(paths: Sequence[str]) -> tuple[list[Record], list[str]]:
    """The runs that can be read, and a note for each other one. If none can, the first's error is raised."""
    records, errors = [], {}
    for folder in find_runs(paths):
        try:
            records.append(read_record(folder))
        except (UserError, DamageError, OSError) as error:
            errors[folder] = error
    if not records:
        raise next(iter(errors.values()))
    return records, [f"{folder.name} cannot be read, and is left out: {error}" for folder, error in errors.items()]


def compare(paths: Sequence[str], baseline: str | None = None, best_over: str | None = None) -> Comparison:
    records, notes = _readable(paths)
    automatic = [record.run for record in records if record.run.config.train.dtype == "auto"]
    types = {run.settings()["train.dtype"] for run in automatic} - {"auto"}
    choices: list[Choice] = []
    if best_over:
        records, choices, doubts = at_best(records, best_over, lambda record: _settings(record, types))
        notes += doubts
    found: dict[Any, dict[Any, Group]] = defaultdict(dict)
    for record in records:
        run, settings = record.run, _settings(record, types)
        alone = not record.finished or run.facts["corpus"] is None
        section = found[run.facts["corpus"] or run.folder, run.facts.get("tokenizer")]
        section.setdefault(run.folder if alone else json.dumps(settings), Group([], settings)).records.append(record)
    sections = [list(groups.values()) for groups in found.values()]
    notes += [note for record in records for note in record.notes]
    if len(sections) > 1:
        notes.insert(0, "The runs differ in training data or tokenizer, so they are in sections, not ranked together.")
    for groups in sections:
        _label(groups)
        add_equal_budgets([record for group in groups for record in group.records])
    finished = [[group for group in groups if group.records[0].finished] for groups in sections]
    if not sum([_choose_baselines(groups, baseline or DEFAULT_BASELINE, best_over) for groups in finished]):
        if baseline:
            labels = {group.label for groups in finished for group in groups}
            raise UserError(f"--baseline {baseline} matches no finished run; {nearest(baseline, labels)}")
        notes.append("No finished run uses attention, so there are no gaps. Choose another --baseline.")
    for groups in sections:
        groups.sort(key=lambda g: (g.settings["data.seq_len"], not g.records[0].finished, g.role != "baseline"))
    return Comparison(sections, notes, choices)


def _varies(key: str, groups: list[Group]) -> bool:
    return any(group.settings[key] != groups[0].settings[key] for group in groups)


def _label(groups: list[Group]) -> None:
    """A group takes the name that its folders share, less the seed. Failing that, its settings name it."""
    varied = [key for key in groups[0].settings if _varies(key, groups)]
    for group in groups:
        seeds: dict[int, Record] = {}
        for record in group.records:
            if (twin := seeds.setdefault(record.run.config.train.seed, record)) is not record:
                both = f"{twin.run.folder} and {record.run.folder}"
                raise UserError(f"{both} have the same settings and seed, so they are one sample. Leave one out")
        group.particulars = " ".join(f"{key.split('.')[1]}={group.settings[key]}" for key in varied)
        names = [record.run.folder.name for record in group.records]
        stems = {re.sub(r"(^|[-_.])s(eed)?[-_=]?\d+$", "", name) for name in names}
        group.label = stems.pop() if len(stems) == 1 else ""
        if not group.records[0].finished:
            group.label = f"{names[0]} ({group.records[0].state})"
    counts = Counter(group.label for group in groups)
    for group in groups:
        if not group.label or counts[group.label] > 1:
            group.label = f"{group.label} {group.particulars}".strip() or str(group.settings["model.mixer"])


def _choose_baselines(groups: list[Group], wanted: str, tuned: str | None) -> bool:
    """Gives each group the nearest candidate that matches it. Returns whether there was any candidate."""
    keys = [key for key in (groups[0].settings if groups else ()) if effect_of(key).changes_learning and key != tuned]
    place = resolve(wanted)
    named = [g for g in groups if g.label == wanted or any(place == record.run.folder for record in g.records)]
    if named:
        candidates, held = named, []
    elif "=" in wanted:
        values = dotted(read_config("default", wanted.split(",")))
        candidates = [group for group in groups if values.items() <= group.settings.items()]
        free = (*values, *(_OF_THE_MIXER if "model.mixer" in values else ()))
        held = [key for key in keys if not key.startswith(free)]
    else:
        candidates = [group for group in groups if f"-{wanted}-" in f"-{group.label}-"]
        varied = {key for key in keys if _varies(key, candidates)}
        held = [key for key in keys if key in varied or key.startswith(("data.", "train."))]
    for group in groups:
        ours = group.settings
        matches = [other for other in candidates if all(other.settings[key] == ours[key] for key in held)]
        if group in candidates:
            group.role = "baseline"
        elif matches:
            group.baseline = min(matches, key=lambda other: sum(other.settings[key] != ours[key] for key in ours))
        elif candidates:
            group.role = "no baseline has its settings"
    return bool(candidates)
