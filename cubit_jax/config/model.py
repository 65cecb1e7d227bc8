"""A model's hyperparameters. A plain dataclass, so that the model needs nothing but JAX and Flax."""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, NoReturn

import numpy as np

from cubit_jax.config.effects import Effect
from cubit_jax.config.rope import RopeScaling
from cubit_jax.util.errors import UserError

Implementation = Literal["auto", "dense", "xla", "flash", "mosaic_gpu"]


class _Options(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        given = f" The options given are {', '.join(self)}." if self else ""
        raise UserError(f"this mixer needs model.options.{key}.{given}")


def _pattern(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _at(value: Any, layer: int) -> Any:
    return _pattern(value)[layer % len(_pattern(value))]


def _shortest(name: str, value: Any, layers: int) -> Any:
    """One spelling for each pattern, so that equal models have equal configs."""
    if not 0 < len(pattern := _pattern(value)) <= max(layers, 1):
        raise ValueError(f"{name} lists {len(pattern)} values, but must list from 1 to layers ({layers})")
    size = next(n for n in range(1, len(pattern) + 1) if pattern[:n] * (len(pattern) // n) == pattern)
    return pattern[0] if size == 1 else pattern[:size]


@dataclass(frozen=True)
class ModelConfig:
    """See docs/config.md. None stands for a value that follows from the others."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "strict": True, "allow_inf_nan": False}
    effect: ClassVar = Effect.IDENTITY

    mixer: str | tuple[str, ...] = "cubit"  # A list repeats over the layers,
    window: int | tuple[int | None, ...] | None = None  # and so does this one.
    layers: int = 12
    width: int = 768
    heads: int = 12
    kv_heads: int | None = None
    head_size: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    mlp: Literal["gelu", "swiglu"] = "gelu"
    mlp_width: int | None = None
    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: float = 1e-5
    positions: Literal["rope", "none"] = "rope"
    rope_base: float = 10_000.0
    rope_scaling: RopeScaling | None = None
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
        if isinstance(self.rope_scaling, dict):
            object.__setattr__(self, "rope_scaling", RopeScaling(**self.rope_scaling))
        for name in "mixer", "window":
            object.__setattr__(self, name, _shortest(name, getattr(self, name), self.layers))
        for name, values in vars(self).items():
            if bad := [x for x in _pattern(values) if type(x) in (int, float) and not x > 0]:
                raise ValueError(f"{name} must be above 0, not {bad[0]}")
        if self.head_size is None and self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be heads ({self.heads}) times an even head size")
        if self.head_dim % 2:
            raise ValueError(f"head_size must be even, not {self.head_size}")
        if self.rope_scaling and (self.positions == "none" or self.rope_base <= 1):
            raise ValueError("rope_scaling needs positions=rope, and a rope_base above 1")
        if self.heads % self.key_heads:
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if "deltaformer" in self.mixers and self.key_heads != self.heads:
            raise ValueError("deltaformer solves with its queries, so kv_heads must equal heads")

    @property
    def output_scale(self) -> float:
        """How much smaller the layers that add to the residual stream start. A lone module has no depth."""
        return 1

    @property
    def head_dim(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def mixers(self) -> tuple[str, ...]:
        """Each name once."""
        return tuple(dict.fromkeys(_pattern(self.mixer)))

    @property
    def windows(self) -> tuple[int | None, ...]:
        return _pattern(self.window)

    @property
    def each_layer(self) -> list["ModelConfig"]:
        """This config as each layer has it, with one mixer and one window."""
        pairs = [(_at(self.mixer, layer), _at(self.window, layer)) for layer in range(self.layers)]
        configs = {pair: replace(self, mixer=pair[0], window=pair[1]) for pair in set(pairs)}
        return [configs[pair] for pair in pairs]

    def places(self, mixer: str) -> np.ndarray:
        """The layers that have this mixer."""
        return np.flatnonzero([_at(self.mixer, layer) == mixer for layer in range(self.layers)])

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
