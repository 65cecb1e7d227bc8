"""Expands a sweep into runs, and says where each stands."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from etils import epath

from cubit_jax.config.presets import as_overrides, check_has_corpus, merge, nearest
from cubit_jax.config.schema import Config, effect_of, load_config
from cubit_jax.launchers.sweep_file import Evaluation, combine, layers_of, read_sweep
from cubit_jax.run import tuning
from cubit_jax.run.files import is_run, resolve, saved_steps
from cubit_jax.run.folder import Run, check_free_or_ours
from cubit_jax.util.errors import UserError


@dataclass(frozen=True)
class Planned:
    folder: epath.Path
    config: Config
    words: list[str]  # CONFIG and its overrides.
    evaluation: Evaluation | None
    trials: tuple[epath.Path, ...] = ()  # Under `best_over`, this arm's runs at the lowest seed, with this value first.
    is_trial: bool = False  # One of those runs, for which to diverge is a result.

    @property
    def mark(self) -> epath.Path:
        """Says how the sweep evaluated the run."""
        return self.folder / "results" / "sweep.json"

    def reached_last_step(self) -> bool:
        """The checkpoints of an evaluated run may have been deleted."""
        return self.mark.exists() or self.config.train.steps in saved_steps(self.folder)

    def trained(self) -> bool:
        """With data or a tokenizer under another name, only the trainer can tell whether they are the same."""
        if not self.reached_last_step():
            return False
        changed = set(Run.open(self.folder).differences(self.config))
        return not changed & {"data.path", "data.tokenizer"}

    def evaluated(self) -> bool:
        return self.evaluation is None or (self.mark.exists() and self.mark.read_text() == self.evaluation.note())

    def held_back(self) -> str | None:
        """Why a run under `best_over` is not to be trained now."""
        if self.is_trial and tuning.final_loss(self.folder) == math.inf:
            return "diverged"
        if not self.trials or (winner := tuning.best(self.trials)) == self.trials[0]:
            return None
        ended = winner or all(tuning.final_loss(trial) is not None for trial in self.trials)
        return "skipped" if ended else "waiting"

    def state(self) -> str:
        if why := self.held_back():
            return why
        if self.trained():
            return "done" if self.evaluated() else "trained"
        return "started" if is_run(self.folder) else "new"


def expand(name: str, overrides: Sequence[str], out: str, only: Sequence[str] = ()) -> list[Planned]:
    """Every run, checked against the config's schema and against what `out` already holds."""
    sweep, folder = read_sweep(name)
    combinations, runs, labels = list(combine(sweep, folder, only)), dict[str, Planned](), dict[str, str]()
    given = [override.partition("=")[0].strip() for override in overrides]
    if "train.seed" in (*given, *merge(layers_of(sweep.set, folder))):
        raise UserError("a sweep sets train.seed itself. List the values under seeds, or pick one with --only")
    for key in given:
        if len({json.dumps(merge(layers).get(key)) for _, layers in combinations}) > 1:
            raise UserError(f"the sweep varies {key}, so it cannot be set for every run. Pick a variant with --only")
    for label, layers in combinations:
        words = [*as_overrides(merge(layers)), *overrides]
        try:
            run = Planned(resolve(out) / label, load_config("default", words), ["default", *words], sweep.eval)
            check_has_corpus(layers, overrides)
            _check(run)
        except UserError as error:
            raise UserError(f"{label}: {error}") from None
        if runs.setdefault(label.casefold(), run) is not run:
            raise UserError(f"two runs would share the folder {label}. Rename a variant")
        if (twin := labels.setdefault(run.config.model_dump_json(), label)) != label:
            raise UserError(f"{twin} and {label} have the same settings. Does one variant undo another?")
    if sweep.best_over is None:
        return list(runs.values())
    arms = [name for name in only if not re.fullmatch(r"seed\d+", name)]
    first = f"seed{min(sweep.seeds)}"
    lowest = [run for run in runs.values() if run.config.train.seed == min(sweep.seeds)]
    return _with_trials(list(runs.values()), lowest or expand(name, overrides, out, [*arms, first]), sweep.best_over)


def _with_trials(runs: list[Planned], lowest: list[Planned], key: str) -> list[Planned]:
    """`lowest` are the runs of the lowest seed, which go first."""
    if key not in (known := lowest[0].config.flat()) or key == "train.seed":
        raise UserError(f"best_over is {key}, which cannot be tuned; {nearest(key, set(known) - {'train.seed'})}")
    arms: dict[str, list[Planned]] = {}

    def arm(run: Planned) -> str:
        return json.dumps(run.config.flat() | {key: None, "train.seed": None})

    for run in lowest:
        arms.setdefault(arm(run), []).append(run)
    planned = []
    for run in sorted(runs, key=lambda run: run.config.train.seed):
        value = run.config.flat()[key]
        trials = sorted(arms[arm(run)], key=lambda trial: trial.config.flat()[key] != value)
        folders = tuple(trial.folder for trial in trials)
        planned.append(replace(run, is_trial=True) if run is trials[0] else replace(run, trials=folders))
    return planned


def _check(run: Planned) -> None:
    if (wanted := run.evaluation) and (wanted.last or 0) > min(wanted.lengths or [run.config.data.seq_len]):
        raise UserError(f"eval.last, {wanted.last}, does not fit in the shortest length. Lower it")
    check_free_or_ours(run.folder)
    if saved_steps(run.folder) or run.mark.exists():
        held = Run.open(run.folder)
        differences = held.differences(run.config)
        if run.config.model.vocab_size is None:  # It is filled in when a run starts.
            differences.pop("model.vocab_size", None)
        if changes := [text for key, text in differences.items() if effect_of(key).changes_learning]:
            raise UserError(f"its folder holds another experiment ({'; '.join(changes)}). Choose a new --out")
