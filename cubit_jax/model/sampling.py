"""Draws the next token."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy. `top_k` cuts first, and `top_p` then keeps that share of what is left."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"the temperature must be 0 or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top-k must be 1 or more, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top-p must be above 0 and at most 1, not {self.top_p}")


@partial(jax.jit, static_argnames=("sampling", "vocab"))
def sample(
    logits: Float[Array, "batch vocab"], key: Array, step: int, sampling: Sampling, vocab: int | None = None
) -> Int[Array, " batch"]:
    """A token below `vocab` for each row. A row's draw does not depend on the other rows."""
    logits = logits[:, :vocab]
    if sampling.temperature < 1e-30:
        return logits.argmax(axis=1)
    logits = (logits - logits.max(axis=1, keepdims=True)) / sampling.temperature
    ids = jnp.broadcast_to(jnp.arange(logits.shape[1]), logits.shape)
    if sampling.top_k or sampling.top_p < 1:
        logits, ids = jax.lax.top_k(logits, min(sampling.top_k or logits.shape[1], logits.shape[1]))
    if sampling.top_p < 1:
        p = jax.nn.softmax(logits)
        logits = jnp.where(p.cumsum(axis=1) - p < sampling.top_p, logits, -jnp.inf)
    rows = jnp.arange(len(logits))
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, step), rows)
    return ids[rows, jax.vmap(jax.random.categorical)(keys, logits)]
