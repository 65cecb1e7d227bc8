"""RoPE's frequencies, and the ways of stretching them over a longer context. The keys are those of transformers."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np


@dataclass(frozen=True)
class RopeScaling:
    __pydantic_config__: ClassVar = {"extra": "forbid", "strict": True, "allow_inf_nan": False}

    type: Literal["linear", "yarn", "llama3"]
    factor: float
    original_max_position_embeddings: int | None = None  # The length before stretching. `linear` has no use for it.
    beta_fast: float = 32.0  # YaRN keeps the frequencies that turn more often than this within that length,
    beta_slow: float = 1.0  # and slows by the whole factor those that turn less often than this.
    attention_factor: float | None = None
    high_freq_factor: float = 4.0  # Llama 3's two bounds, of the same meaning.
    low_freq_factor: float = 1.0

    def __post_init__(self) -> None:
        if self.factor < 1:
            raise ValueError(f"factor must be 1 or more, not {self.factor}")
        if self.type != "linear" and (self.original_max_position_embeddings or 0) < 1:
            raise ValueError(f"{self.type} needs original_max_position_embeddings, the length that it stretches")
        if not (0 < self.beta_slow < self.beta_fast and 0 < self.low_freq_factor < self.high_freq_factor):
            raise ValueError("it needs 0 < beta_slow < beta_fast and 0 < low_freq_factor < high_freq_factor")

    @property
    def gain(self) -> float:
        """What multiplies each rotated vector."""
        return (self.attention_factor or 1 + 0.1 * math.log(self.factor)) if self.type == "yarn" else 1


def frequencies(dim: int, base: float, scaling: RopeScaling | None) -> np.ndarray:
    """In radians a token, for each pair of a head's `dim` channels."""
    plain = base ** -np.linspace(0, 1, dim // 2, endpoint=False)
    if scaling is None:
        return plain
    whole_turns = (scaling.original_max_position_embeddings or 1) / (2 * math.pi)  # At one radian a token.
    if scaling.type == "linear":
        slowed = np.ones_like(plain)
    elif scaling.type == "llama3":
        slowed = np.interp(plain * whole_turns, [scaling.low_freq_factor, scaling.high_freq_factor], [1, 0])
    else:
        fast, slow = (dim / 2 * math.log(whole_turns / turns, base) for turns in (scaling.beta_fast, scaling.beta_slow))
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), dim - 1)
        slowed = np.clip((np.arange(dim // 2) - first) / (last - first or 1), 0, 1)
    return plain * (1 - slowed + slowed / scaling.factor)
