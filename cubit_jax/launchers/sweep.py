"""Expands a sweep file into runs, and trains, resumes and evaluates them. docs/comparing.md describes the file."""

import itertools
import json
import math
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from etils import epath
from pydantic import Field, PositiveInt, ValidationError

from cubit_jax.config.presets import (
    Layer,
    as_overrides,
    check_has_corpus,
    dotted,
    merge,
    nearest,
    presets,
    read_layers,
    read_yaml,
)
from cubit_jax.config.schema import Config, effect_of, load_config
from cubit_jax.config.section import Section, in_words
from cubit_jax.run.files import is_run, resolve, saved_steps, write_whole
from cubit_jax.run.folder import Run, check_free_or_ours
from cubit_jax.util.errors import UserError
from cubit_jax.util.signals import STOPS, caught_signals

MOST_RUNS = 1000
Name = Annotated[str, Field(pattern=r"^\w[\w.+-]{0,39}$")]


class Evaluation(Section):
    """The options of `cubit eval`."""

    lengths: list[PositiveInt] = Field(default=[], max_length=100)
    max_tokens: PositiveInt | None = None
    last: PositiveInt | None = None
    data: str | None = None
    window: PositiveInt | None = None
    rope_scaling: str | None = None

    def options(self) -> list[str]:
        values = self.model_dump() | {"lengths": ",".join(map(str, self.lengths))}
        return [f"--{key.replace('_', '-')}={value}" for key, value in values.items() if value]

    def note(self) -> str:
        return json.dumps({"version": 1, "eval": self.options()})


class Sweep(Section):
    base: str = "default"
    set: dict[str, Any] = Field(default={})
    axes: dict[str, Annotated[dict[Name, str | dict[str, Any] | None], Field(min_length=1)]] = Field(default={})
    seeds: list[int] = Field(default=[0], min_length=1)
    eval: Evaluation | None = None


@dataclass(frozen=True)
class Planned:
    folder: epath.Path
    config: Config
    words: list[str]  # CONFIG and its overrides.
    evaluation: Evaluation | None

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

    def state(self) -> str:
        if self.trained():
            return "done" if self.evaluated() else "trained"
        return "started" if is_run(self.folder) else "new"


def shipped_sweeps() -> dict[str, Path]:
    return presets(["sweeps"])


def _read(name: str) -> tuple[Sweep, Path]:
    path = Path(name) if Path(name).is_file() else shipped_sweeps().get(name.lower())
    if path is None:
        raise UserError(f"{name} is neither a file nor a shipped sweep; {nearest(name, shipped_sweeps())}")
    if not isinstance(mapping := read_yaml(path), dict):
        raise UserError(f"{path} must be a mapping, with the keys {', '.join(Sweep.model_fields)}")
    try:
        return Sweep.model_validate(mapping), path.parent
    except ValidationError as error:
        problem = _in_words(error)
    raise UserError(f"in {path}, {problem}")


def _in_words(error: ValidationError) -> str:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"][:3]))
    if first["type"] == "string_pattern_mismatch":
        return f"{place}: a variant's name goes into a folder's, so use up to 40 letters, digits and . _ + -"
    if first["loc"][0] == "axes":
        return f"{place}: an axis names its variants, and each is a preset or keys, as in no-lrr: {{model.lrr: false}}"
    known = [*Sweep.model_fields, *(f"eval.{key}" for key in Evaluation.model_fields)]
    return str(in_words(error, lambda key: nearest(key, known)))


def _layers(variant: str | dict[str, Any] | None, folder: Path) -> list[Layer]:
    """From a config's name, or from a mapping of dotted keys, sections and perhaps a `base`."""
    own: dict[str, Any] = {"base": variant} if isinstance(variant, str) else dict(variant or {})
    names, keys = str(own.pop("base", "default")).split("+"), dict[str, Any]()
    bases = [layer for name in names for layer in read_layers(name, folder if (folder / name).is_file() else Path())]
    for key, value in own.items():
        section = "." not in key and isinstance(value, dict)
        keys |= dotted({key: value}) if section else {key: value}
    return [*bases, Layer(keys)]


def _combinations(sweep: Sweep, folder: Path, only: Sequence[str]) -> Iterator[tuple[str, list[Layer]]]:
    """Each run's name and layers. The seed changes slowest, and the first axis fastest."""
    axes: list[Any] = [*sweep.axes.values(), {f"seed{seed}": {"train.seed": seed} for seed in sweep.seeds}]
    names = [name for axis in axes for name in axis]
    if unknown := [name for name in only if name not in names]:
        raise UserError(f"--only {unknown[0]} names no variant; {nearest(unknown[0], names)}")
    kept = [[name for name in axis if name in only] or list(axis) for axis in axes]
    if (count := math.prod(map(len, kept))) > MOST_RUNS:
        raise UserError(f"the sweep has {count:,} runs, and the limit is {MOST_RUNS:,}. Take a part with --only")
    choices = [[(name, _layers(axis[name], folder)) for name in some] for axis, some in zip(axes, kept, strict=True)]
    common = _layers(sweep.base, folder) + _layers(sweep.set, folder)
    for backwards in itertools.product(*reversed(choices)):
        chosen = backwards[::-1]
        yield "-".join(name for name, _ in chosen), common + [layer for _, layers in chosen for layer in layers]


def expand(name: str, overrides: Sequence[str], out: str, only: Sequence[str] = ()) -> list[Planned]:
    """Every run, checked against the config's schema and against what `out` already holds."""
    sweep, folder = _read(name)
    combinations, runs, labels = list(_combinations(sweep, folder, only)), dict[str, Planned](), dict[str, str]()
    given = [override.partition("=")[0].strip() for override in overrides]
    if "train.seed" in (*given, *merge(_layers(sweep.set, folder))):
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
    return list(runs.values())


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


class Stopped(Exception):
    """A signal, whose number is the argument, ended a run's process or reached the sweep."""


def _cubit(*words: str) -> int:
    """Runs a command. Asked to stop, it asks the child, and waits while the child saves."""
    command = [sys.executable, "-m", "cubit_jax", *words]
    with subprocess.Popen(command, stdout=2) as child, caught_signals(STOPS, child.terminate) as received:
        code = child.wait()
    if stops := received or [number for number in STOPS if code in (128 + number, -number)]:
        raise Stopped(stops[0])
    return code


def advance(run: Planned, launch: Sequence[str] = (), train: bool = True, evaluate: bool = True) -> str:
    """Takes a run as far as it can go now, and returns its state. `launch` is a launcher and its options."""
    if train and not run.trained():
        command = ["launch", launch[0], *run.words] if launch else ["train", *run.words]
        if launch[:1] == ["slurm"]:  # A job's name is its run's, so a second submission waits for the first.
            command.append("--sbatch=--dependency=singleton")
        if code := _cubit(*command, *launch[1:], f"--run-dir={run.folder}"):
            return f"failed in training (exit code {code})"
        if launch and not run.reached_last_step():
            return f"passed to {launch[0]}"
    elif not run.trained():
        return run.state()
    if evaluate and run.evaluation and not run.evaluated():
        if code := _cubit("eval", str(run.folder), *run.evaluation.options()):
            return f"failed in evaluation (exit code {code})"
        run.mark.parent.mkdir(exist_ok=True)
        write_whole(run.mark, run.evaluation.note())
    return "done" if run.evaluated() else "trained"
