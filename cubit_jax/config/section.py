"""The base of every section of a config."""

from collections.abc import Callable
from typing import ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError

from cubit_jax.config.effects import Effect
from cubit_jax.util.errors import UserError


class Section(BaseModel):
    """Frozen, typed and strict: unknown keys, wrong types and non-finite numbers are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
    effect: ClassVar = Effect.EXPERIMENT


def in_words(error: ValidationError, suggest: Callable[[str], str], depth: int = 2) -> UserError:
    """A line for each problem. A key has at most `depth` parts, and `suggest` gives a hint for one that is unknown."""
    lines = []
    for problem in error.errors():
        inner = problem["loc"][1:2] == ("rope_scaling",)  # The one key with keys of its own, outside a union.
        key = ".".join(map(str, problem["loc"][: depth + inner]))
        unknown = "extra_forbidden", "unexpected_keyword_argument"
        if problem["type"] in unknown and len(problem["loc"]) <= depth + inner:
            lines.append(f"unknown key {key}; {suggest(key)}")
        elif problem["type"] == "missing" and inner:
            lines.append(f"{key} is required")
        elif problem["type"] == "value_error":
            lines.append(f"{key}: {problem['ctx']['error']}")
        else:
            lines.append(f"{key}: {problem['msg'].replace('Input should', 'must')}, not {problem['input']!r:.80}")
    return UserError("\n".join(dict.fromkeys(lines)))
