"""The two contexts that decode, so that a mixer is written once: one reads a prompt, and one adds a token."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cubit_jax.config.model import ModelConfig
from cubit_jax.model.context import Context, Recurrence, where_rows
from cubit_jax.ops.common import dot, wide
from cubit_jax.ops.keys import kernel_keys


class Cache(NamedTuple):
    """One layer's, in the order in which its mixer calls the context."""

    slots: list[Array]  # Each is a ring of [batch, heads, size, dim], which holds token t at t mod size.
    states: list[Any]  # Of recurrences.


class _Recording(Context):
    """Notes what later tokens will need. An array that several calls use, as Cubit's U, is kept once."""

    def __init__(self, config: ModelConfig, positions: Array, segment_ids: Array | None = None) -> None:
        super().__init__(config, positions, segment_ids)
        self._arrays: list[Array] = []
        self._states: list[Any] = []

    def _slot(self, x: Array) -> int:
        if not any(x is kept for kept in self._arrays):
            self._arrays.append(x)
        return next(index for index, kept in enumerate(self._arrays) if x is kept)

    def recorded(self) -> Cache:
        by_heads = [x if x.ndim == 4 else x.reshape(*x.shape[:2], 1, -1) for x in self._arrays]
        return Cache([x.swapaxes(1, 2) for x in by_heads], self._states)


class Prefill(_Recording):
    """Mixes whole sequences."""

    def attention(self, q: Array, k: Array, u: Array) -> Array:
        self._slot(k)
        self._slot(u)
        return super().attention(q, k, u)

    def krr_solve(self, r: Array, rhs: Array, scale: Array, ridge: Array) -> Array:
        self._slot(kernel_keys(r, scale).astype(rhs.dtype))
        self._slot(u := super().krr_solve(r, rhs, scale, ridge))
        return u

    def delta_solve(self, q: Array, k: Array, v: Array, beta: Array) -> Array:
        self._slot(k)
        self._slot(u := super().delta_solve(q, k, v, beta))
        return u

    def shift(self, x: Array, steps: int = 1) -> Array:
        self._slot(x)
        return super().shift(x, steps)

    def recur(self, function: Recurrence, initial: Any, inputs: Any) -> Any:
        state, outputs = self._scan(function, initial, inputs, self._begins(inputs))
        self._states.append(state)
        return outputs


class Step(_Recording):
    """Mixes the token at `index` with those of `cache` from `start`, where each row's document begins."""

    def __init__(self, config: ModelConfig, positions: Array, cache: Cache, start: Array, index: Array) -> None:
        super().__init__(config, positions[:, None])
        self._cache, self._start, self._index = cache, start, index

    def _average(self, q: Array, k: Array, keys: int, values: int, itself: bool = True) -> tuple[Array, Array]:
        """With p one row of a softmax: the sum of p_j u_j over earlier tokens, and the token's own p."""
        earlier_k, earlier_u, k = self._cache.slots[keys], self._cache.slots[values], k.swapaxes(1, 2)
        size, first = earlier_k.shape[2], self._start
        if self.window:
            first = jnp.maximum(first, self._index + 1 - self.window)
        time = self._index - 1 - (self._index - 1 - jnp.arange(size)) % size  # Of the token that each place holds.
        visible = jnp.pad(first[:, None] <= time, ((0, 0), (0, 1)), constant_values=itself)  # The last is itself.
        grouped = q.reshape(*k.shape[:2], -1, q.shape[-1]).astype(k.dtype)
        scores = jnp.concatenate([dot("bhgd,bhtd->bhgt", grouped, each) for each in (earlier_k, k)], axis=-1)
        p = jax.nn.softmax(scores, where=visible[:, None, None])
        total = dot("bhgt,bhtd->bhgd", p[..., :-1].astype(earlier_u.dtype), earlier_u)
        return total.reshape(*q.shape[:3], -1), p[..., -1].reshape(*q.shape[:3], 1)

    def attention(self, q: Array, k: Array, u: Array) -> Array:
        earlier, own = self._average(wide(q) * q.shape[-1] ** -0.5, k, self._slot(k), self._slot(u))
        return (earlier + own * u.repeat(q.shape[2] // u.shape[2], axis=2)).astype(u.dtype)

    # A solve averages its own results, whose slot is the next that will be taken.

    def krr_solve(self, r: Array, rhs: Array, scale: Array, ridge: Array) -> Array:
        keys = self._slot(k := kernel_keys(r, scale).astype(rhs.dtype))
        earlier, own = self._average(r, k, keys, len(self._arrays))
        self._slot(u := ((rhs - earlier) / (own + jnp.reshape(ridge, (-1, 1)))).astype(rhs.dtype))
        return u

    def delta_solve(self, q: Array, k: Array, v: Array, beta: Array) -> Array:
        keys = self._slot(k)
        earlier, _ = self._average(wide(q) * q.shape[-1] ** -0.5, k, keys, len(self._arrays), itself=False)
        self._slot(u := (v - beta[..., None] * earlier).astype(v.dtype))
        return u

    def shift(self, x: Array, steps: int = 1) -> Array:
        kept, wanted = self._cache.slots[self._slot(x)], self._index - steps
        if steps == 0:
            return x
        if self.window and steps > self.window:
            raise ValueError(f"it shifts by {steps} tokens, but its cache holds a window of {self.window}")
        earlier = jax.lax.dynamic_index_in_dim(kept, wanted % kept.shape[2], axis=2, keepdims=False).reshape(x.shape)
        return where_rows(wanted >= self._start, earlier, jnp.zeros_like(x))

    def recur(self, function: Recurrence, initial: Any, inputs: Any) -> Any:
        before = where_rows(self._start == self._index, initial, self._cache.states[len(self._states)])
        state, output = function(before, jax.tree.map(lambda x: x[:, 0], inputs))
        self._states.append(state)
        return jax.tree.map(lambda x: x[:, None], output)
