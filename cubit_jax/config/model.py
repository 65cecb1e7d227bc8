"""A model's hyperparameters. A plain dataclass, so that the model needs nothing but JAX and Flax."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NoReturn

from cubit_jax.config.effects import Effect
from cubit_jax.util.errors import UserError

Implementation = Literal["auto", "dense", "xla", "flash", "mosaic_gpu"]


class _Options(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        given = f" The options given are {', '.join(self)}." if self else ""
        raise UserError(f"this mixer needs model.options.{key}.{given}")


@dataclass(frozen=True)
class ModelConfig:
    """See docs/config.md. None stands for a value that follows from the others."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "strict": True, "allow_inf_nan": False}
    effect: ClassVar = Effect.IDENTITY

    mixer: str = "cubit"
    layers: int = 12
    width: int = 768
    heads: int = 12
    kv_heads: int | None = None
    mlp: Literal["gelu", "swiglu"] = "gelu"
    mlp_width: int | None = None
    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: float = 1e-5
    rope_base: float = 10_000.0
    vocab_size: int | None = None
    tie_embeddings: bool = False
    mask_documents: bool = True
    lrr: bool = True
    lrr_lower: float = 0.5
    lrr_range: float = 1.5
    ridge: float = 1e-10
    reference: Literal["separate", "key"] = "separate"
    remat: Annotated[Literal["auto", "none", "keep_products", "keep_sweeps", "full"], Effect.SPEED] = "auto"
    unroll: Annotated[bool | None, Effect.SPEED] = None
    implementation: Annotated[Implementation, Effect.SPEED] = "auto"
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # A plug-in mixer's own.

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", _Options(self.options))
        for name, value in vars(self).items():
            if type(value) in (int, float) and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value}")
        if self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be heads ({self.heads}) times an even head size")
        if self.heads % self.key_heads:
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.mixer == "deltaformer" and self.key_heads != self.heads:
            raise ValueError("deltaformer solves with its queries, so kv_heads must equal heads")

    @property
    def output_scale(self) -> float:
        """How much smaller the layers that add to the residual stream start. A lone module has no depth."""
        return 1

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def hidden(self) -> int:
        """The MLP's width. By default both kinds have about the same number of weights."""
        return self.mlp_width or (4 * self.width if self.mlp == "gelu" else 64 * math.ceil(self.width / 24))


class InStack(ModelConfig):
    """The config as a language model gives it to its blocks."""

    @property
    def output_scale(self) -> float:
        return (2 * self.layers) ** 0.5
