"""A run's settings. docs/config.md describes each key."""

import dataclasses
import json
import math
import re
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, get_type_hints

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from cubit_jax.config.data import DataConfig
from cubit_jax.config.effects import Effect
from cubit_jax.config.model import ModelConfig
from cubit_jax.config.plugins import check_may_exist
from cubit_jax.config.presets import dotted, nearest, read_config
from cubit_jax.config.rope import RopeScaling
from cubit_jax.config.section import Section, in_words
from cubit_jax.util.errors import UserError

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
_UNUSED = {"cosine": ("optimizer.warmup_steps", "optimizer.decay"), "wsd": ("optimizer.warmup",)}


class OptimizerConfig(Section):
    name: Annotated[Literal["adamw", "muon"], Effect.IDENTITY] = "adamw"
    learning_rate: PositiveFloat = 6e-4
    schedule: Literal["cosine", "wsd"] = "cosine"
    warmup: Fraction = 0.01
    warmup_steps: PositiveInt = 500  # Not a share of the run, so that a run is the start of any longer one.
    decay: Fraction = 0.2
    final_rate: Fraction = 0.1
    beta1: Decay = 0.9
    beta2: Decay = 0.95
    weight_decay: NonNegativeFloat = 0.1
    clip: PositiveFloat = 1.0

    def last_undecayed(self, steps: int) -> int:
        """Up to this step, a run of `steps` has the rates of any longer run."""
        return steps - round(self.decay * steps) if self.schedule == "wsd" else 0


class TrainConfig(Section):
    steps: Annotated[int, Field(gt=0, lt=2**31)] = 50_000
    tokens: Annotated[PositiveInt | None, Effect.NAME] = None  # It sets `steps`.
    seed: Annotated[int, Field(ge=0, lt=2**32), Effect.IDENTITY] = 0
    log_every: Annotated[PositiveInt, Effect.WATCHING] = 10
    validate_every: Annotated[PositiveInt, Effect.WATCHING] = 1000
    validation_batches: Annotated[PositiveInt, Effect.WATCHING] = 8
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    accumulation: Annotated[PositiveInt | None, Effect.SPEED] = None
    init_from: str | None = None
    branch_from: Annotated[str | None, Effect.NAME] = None
    wandb: Annotated[str | None, Effect.WATCHING] = None
    stall_timeout: Annotated[PositiveFloat, Effect.WATCHING] = 1800
    profile: Annotated[tuple[PositiveInt, PositiveInt] | None, Effect.WATCHING] = None


class MeshConfig(Section):
    effect: ClassVar = Effect.SPEED

    data: PositiveInt | None = None
    fsdp: PositiveInt | None = None
    tensor: PositiveInt = 1
    context: PositiveInt = 1


class CheckpointConfig(Section):
    effect: ClassVar = Effect.WATCHING

    every: PositiveInt = 1000
    minutes: PositiveFloat | None = 30
    keep: PositiveInt = 3
    milestones: PositiveInt | None = None


class Config(Section):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    mesh: MeshConfig = MeshConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    def flat(self) -> dict[str, Any]:
        """By dotted key. Those that belong to the other schedule are None."""
        return dotted(self.model_dump(mode="json")) | dict.fromkeys(_UNUSED[self.optimizer.schedule])

    def for_vocabulary(self, size: int) -> "Config":
        """This config with an embedding for a tokenizer of `size` tokens."""
        if (self.model.vocab_size or size) < size:
            raise UserError(
                f"the tokenizer has {size} tokens, but model.vocab_size is {self.model.vocab_size}: unset it"
            )
        model = dataclasses.replace(self.model, vocab_size=self.model.vocab_size or size)
        return self.model_copy(update={"model": model})


@cache
def effect_of(key: str) -> Effect:
    """Of a dotted key, as its annotation or its section says."""
    section, name = key.split(".")
    kind: Any = Config.model_fields[section].annotation
    marks = getattr(get_type_hints(kind, include_extras=True)[name], "__metadata__", ())
    return next((mark for mark in marks if isinstance(mark, Effect)), kind.effect)


def portable_model(model: ModelConfig) -> dict[str, Any]:
    """The section as plain data, with nothing of the hardware that it trained on."""
    keys = Config(model=model).model_dump(mode="json")["model"]
    if not model.options:
        del keys["options"]
    return {key: x for key, x in keys.items() if effect_of(f"model.{key}") is not Effect.SPEED}


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    config = validate(read_config(name, overrides))
    for mixer in config.model.mixers:
        check_may_exist(mixer)
    return config


def validate(mapping: Any) -> Config:
    try:
        config = Config.model_validate_json(json.dumps(mapping))
    except ValidationError as error:
        raise in_words(error, _suggestion) from None
    if config.train.profile and config.train.profile[0] > config.train.profile[1]:
        raise UserError("train.profile is [first step, last step], in that order")
    if config.train.branch_from and not re.fullmatch(r".+@[0-9]{1,10}", config.train.branch_from):
        raise UserError(f"train.branch_from is RUN@STEP, as in runs/trunk@8000, not {config.train.branch_from!r}")
    if config.train.tokens is None:
        return config
    steps = math.ceil(config.train.tokens / (config.data.batch_size * config.data.seq_len))
    if steps >= 2**31:
        raise UserError(f"train.tokens comes to {steps:,} steps, and the limit is {2**31 - 1:,}")
    return config.model_copy(update={"train": config.train.model_copy(update={"steps": steps})})


def _suggestion(key: str) -> str:
    """The same name in another section comes first, then a like name in this one, then a like name in any."""
    known = [*Config().flat(), *(f"model.rope_scaling.{field.name}" for field in dataclasses.fields(RopeScaling))]
    section, _, name = key.rpartition(".")
    if same := [other for other in known if other.endswith(f".{name}")]:
        return f"did you mean {' or '.join(same)}?"
    beside = [other for other in known if other.startswith(f"{section}.")] if section else list(Config.model_fields)
    for keys in beside, known:
        names = {other.rpartition(".")[2]: other for other in keys}
        if close := get_close_matches(name, names, n=1, cutoff=0.75):
            return f"did you mean {names[close[0]]}?"
    return nearest(key, beside)
