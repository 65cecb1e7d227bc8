"""The `data` section of a config."""

import os
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, ValidationError, ValidationInfo, field_validator

from cubit_jax.config.effects import Effect
from cubit_jax.config.presets import presets, read_yaml
from cubit_jax.config.section import Section
from cubit_jax.util.errors import UserError

Path = Annotated[str, Field(min_length=1)]
Paths = Path | Annotated[list[Path], Field(min_length=1)]


class Reading(Section):
    """How records become documents."""

    text_field: str = "text"
    filter: Annotated[str, Field(pattern=r"^[^=<>!]+=[^=]")] | None = None  # FIELD=VALUE[,VALUE...]
    skip_bad: bool = False
    validation_fraction: float = Field(default=0.01, ge=0, le=0.25)
    validation_path: Annotated[Paths | None, Effect.NAME] = None  # The validation set, named outright.


class Source(Reading):
    """One corpus. In a mixture, the keys that it leaves out come from the `data` section."""

    path: Paths
    weight: float = Field(default=1.0, gt=0)

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path

    @property
    def validation_paths(self) -> list[str]:
        return [self.validation_path] if isinstance(self.validation_path, str) else self.validation_path or []

    @property
    def fields(self) -> list[str]:
        """Those of a record that are read, with the text's first."""
        return [self.text_field, self.filter.partition("=")[0].strip()] if self.filter else [self.text_field]

    @property
    def label(self) -> str:
        return " ".join(self.paths[:3]) + " ..." * (len(self.paths) > 3)


class DataConfig(Reading):
    path: Annotated[Paths | Annotated[dict[str, Source], Field(min_length=1)], Effect.NAME] = "stdlib"
    tokenizer: Annotated[str, Effect.NAME] = "bytes"
    seq_len: Annotated[int, Effect.IDENTITY] = Field(default=1024, ge=1)
    batch_size: Annotated[int, Effect.IDENTITY] = Field(default=32, ge=1)
    stream: Annotated[bool, Effect.IDENTITY] = False
    streams: int = Field(default=32, ge=1)  # The most logical streams that a streamed corpus is dealt into.
    validation_tokens: Annotated[int, Effect.WATCHING] = Field(default=2**21, ge=0)

    @field_validator("path")
    @classmethod
    def _inherit(cls, path: Any, info: ValidationInfo) -> Any:
        if not isinstance(path, dict):
            return path
        if info.data.get("validation_path"):
            raise ValueError("in a mixture, each corpus has its own validation_path")
        # Sorted, so that batches do not depend on the order in which a file lists the corpora.
        return {name: Source(**info.data | path[name].model_dump(exclude_unset=True)) for name in sorted(path)}

    @property
    def probe(self) -> str | None:
        """The path, if it names a synthetic task."""
        return self.path if isinstance(self.path, str) and self.path.startswith("probe://") else None

    def sources(self) -> dict[str, Source]:
        """The corpora by name. A lone one takes the name of its validation set."""
        if isinstance(self.path, dict):
            return self.path
        return {"validation": Source(path=self.path, **self.model_dump(include=set(Reading.model_fields)))}


def named_source(words: Sequence[str], out: str, **options: Any) -> Source:
    """The source that a command line names: paths, or a corpus preset and any paths that replace its own."""
    keys: dict[str, Any] = {}
    first, corpora = words[0], presets(["corpora"])
    if first in corpora and (not os.path.exists(first) or os.path.abspath(first) == os.path.abspath(out)):
        keys, words = read_yaml(corpora[first])["data"], words[1:]
        keys.pop("stream", None)
    given = {"path": list(words) or None, **options}
    try:
        return Source(**keys | {key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        remedy = "write it as FIELD=VALUE" if problem["loc"][0] == "filter" else problem["msg"].lower()
        raise UserError(f"{problem['loc'][0]} cannot be {problem['input']!r}: {remedy}.") from None
