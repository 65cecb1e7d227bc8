"""A sweep file, and the combinations of its axes. docs/comparing.md describes it."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt, ValidationError, field_validator

from cubit_jax.config.presets import (
    Layer,
    dotted,
    nearest,
    presets,
    read_layers,
    read_yaml,
)
from cubit_jax.config.section import Section, in_words
from cubit_jax.util.errors import UserError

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
    best_over: str | None = None  # Only the lowest seed tries every value of this key. The others take its best.
    eval: Evaluation | None = None

    @field_validator("axes", mode="before")
    @classmethod
    def _name_listed_values(cls, axes: Any) -> Any:
        if not isinstance(axes, dict):
            return axes
        return {
            key: _variants(key, axis) if isinstance(axis, list) and "." in key else axis for key, axis in axes.items()
        }


def _variants(key: str, values: list[Any]) -> dict[str, Any]:
    """Text is its own name, and any other value follows the end of the key, as in learning_rate_0.001."""
    variants = {}
    for value in values:
        text = (
            value.rstrip("/").rpartition("/")[2]
            if isinstance(value, str)
            else f"{key.rpartition('.')[2]} {json.dumps(value)}"
        )
        variants[re.sub(r"[^\w.+-]+", "_", text).strip("_.+-")[:40]] = {key: value}
    if len(variants) < len(values):
        raise UserError(f"two values of the axis {key} would have the same name. Name its variants yourself")
    return variants


def shipped_sweeps() -> dict[str, Path]:
    return presets(["sweeps"])


def read_sweep(name: str) -> tuple[Sweep, Path]:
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
        return (
            f"{place}: an axis is a key with a list of values, or has named variants like no-lrr: {{model.lrr: false}}"
        )
    known = [*Sweep.model_fields, *(f"eval.{key}" for key in Evaluation.model_fields)]
    return str(in_words(error, lambda key: nearest(key, known)))


def layers_of(variant: str | dict[str, Any] | None, folder: Path) -> list[Layer]:
    """From a config's name, or from a mapping of dotted keys, sections and perhaps a `base`."""
    own: dict[str, Any] = {"base": variant} if isinstance(variant, str) else dict(variant or {})
    names, keys = str(own.pop("base", "default")).split("+"), dict[str, Any]()
    bases = [layer for name in names for layer in read_layers(name, folder if (folder / name).is_file() else Path())]
    for key, value in own.items():
        section = "." not in key and isinstance(value, dict)
        keys |= dotted({key: value}) if section else {key: value}
    return [*bases, Layer(keys)]


def combine(sweep: Sweep, folder: Path, only: Sequence[str]) -> Iterator[tuple[str, list[Layer]]]:
    """Each run's name and layers. The seed changes slowest, and the first axis fastest."""
    axes: list[Any] = [*sweep.axes.values(), {f"seed{seed}": {"train.seed": seed} for seed in sweep.seeds}]
    names = [name for axis in axes for name in axis]
    if unknown := [name for name in only if name not in names]:
        raise UserError(f"--only {unknown[0]} names no variant; {nearest(unknown[0], names)}")
    kept = [[name for name in axis if name in only] or list(axis) for axis in axes]
    if (count := math.prod(map(len, kept))) > MOST_RUNS:
        raise UserError(f"the sweep has {count:,} runs, and the limit is {MOST_RUNS:,}. Take a part with --only")
    choices = [[(name, layers_of(axis[name], folder)) for name in some] for axis, some in zip(axes, kept, strict=True)]
    common = layers_of(sweep.base, folder) + layers_of(sweep.set, folder)
    for backwards in itertools.product(*reversed(choices)):
        chosen = backwards[::-1]
        yield "-".join(name for name, _ in chosen), common + [layer for _, layers in chosen for layer in layers]
