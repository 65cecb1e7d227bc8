"""The base of every section of a config."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Frozen, typed and strict: unknown keys, wrong types and non-finite numbers are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
