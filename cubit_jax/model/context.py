"""What a mixer knows of the tokens around it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from cubit_jax import ops
from cubit_jax.config.model import ModelConfig
from cubit_jax.config.rope import frequencies
from cubit_jax.ops.api import document_starts
from cubit_jax.ops.common import IN_PLACE_OF_PRODUCT, Kind

Recurrence = Callable[[Any, Any], tuple[Any, Any]]


def where_rows(condition: Array, chosen: Any, otherwise: Any) -> Any:
    """`jnp.where` over trees of arrays, with a `condition` for their leading axes."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, a.ndim)), a, b)

    return jax.tree.map(choose, chosen, otherwise)


class Context:
    """One layer's view of whole sequences. Mixers reach other tokens only through these methods."""

    def __init__(self, config: ModelConfig, positions: Array, segment_ids: Array | None = None) -> None:
        """`positions` is [time] or [batch, time]. `config` is that of one layer."""
        if isinstance(config.window, tuple):
            raise ValueError("one layer has one window, and not a list: see ModelConfig.each_layer")
        self.segment_ids, self.implementation, self.window = segment_ids, config.implementation, config.window
        self._rotates, scaling = config.positions == "rope", config.rope_scaling
        speeds = frequencies(config.head_dim, config.rope_base, scaling).astype(np.float32)
        angles, gain = positions[..., None, None, None] * speeds, scaling.gain if scaling else 1
        self.cos, self.sin = jnp.cos(angles) * gain, jnp.sin(angles) * np.array([[-gain], [gain]], np.float32)
        self.largest = jnp.zeros(())
        """The largest magnitude among the coefficients that were averaged."""

    def rotate(self, x: Array) -> Array:
        """RoPE, pairing each channel of a head's first half with its like in the second."""
        if not self._rotates:
            return x
        halves = x.reshape(*x.shape[:-1], 2, -1)
        rotated = halves * self.cos + jnp.flip(halves, -2) * self.sin
        return checkpoint_name(rotated.reshape(x.shape).astype(x.dtype), IN_PLACE_OF_PRODUCT)

    def attention(self, q: Array, k: Array, u: Array) -> Array:
        self.largest = jnp.maximum(self.largest, jnp.abs(u).max().astype(jnp.float32))
        return ops.attention(q, k, u, self.segment_ids, self.implementation, self.window)

    def krr_solve(self, r: Array, rhs: Array, scale: Array, ridge: Array) -> Array:
        return ops.krr_solve(r, rhs, scale, ridge, self.segment_ids, self.implementation, self.window)

    def delta_solve(self, q: Array, k: Array, v: Array, beta: Array) -> Array:
        return ops.delta_solve(q, k, v, beta, self.segment_ids, self.implementation, self.window)

    def shift(self, x: Array, steps: int = 1) -> Array:
        """`x`, of [batch, time, ...], as it was `steps` tokens earlier. It is zero before a document's start."""
        if steps < 0:
            raise ValueError(f"steps must be 0 or more, not {steps}: no token may see the future")
        return where_rows(self._offsets(x) >= steps, jnp.roll(x, steps, axis=1), jnp.zeros_like(x))

    def recur(self, function: Recurrence, initial: Any, inputs: Any) -> Any:
        """Each token's output, where `state, output = function(state, input)`, one token after another.

        `inputs` are [batch, time, ...]. The state is [batch, ...], and is `initial` at each document's start.
        """
        return self._scan(function, initial, inputs, self._begins(inputs))[1]

    def _scan(self, function: Recurrence, initial: Any, inputs: Any, begins: Array) -> tuple[Any, Any]:
        def step(state: Any, token: tuple[Array, Any]) -> tuple[Any, Any]:
            return function(where_rows(token[0], initial, state), token[1])

        state, outputs = jax.lax.scan(step, initial, jax.tree.map(lambda x: x.swapaxes(0, 1), (begins, inputs)))
        return state, jax.tree.map(lambda x: x.swapaxes(0, 1), outputs)

    def _begins(self, inputs: Any) -> Array:
        return self._offsets(jax.tree.leaves(inputs)[0]) == 0

    def _offsets(self, x: Array) -> Array:
        """Each token's place in its document."""
        time = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])
        return time if self.segment_ids is None else time - document_starts(self.segment_ids)


class Call(NamedTuple):
    kind: Kind
    dtype: str
    heads: int
    key_dim: int
    value_dim: int
    window: int | None


class Listing(Context):
    """Lists a mixer's calls of attention and the solves, and computes none. It is for use under `jax.eval_shape`."""

    def __init__(self, config: ModelConfig, positions: Array) -> None:
        super().__init__(config, positions)
        self.calls: list[Call] = []

    def _note(self, kind: Kind, q: Array, v: Array) -> Array:
        self.calls.append(Call(kind, v.dtype.name, q.shape[2], q.shape[3], v.shape[3], self.window))
        return jnp.zeros((*q.shape[:3], v.shape[3]), v.dtype)

    def attention(self, q: Array, k: Array, u: Array) -> Array:
        return self._note("attention", q, u)

    def krr_solve(self, r: Array, rhs: Array, scale: Array, ridge: Array) -> Array:
        return self._note("krr", r, rhs)

    def delta_solve(self, q: Array, k: Array, v: Array, beta: Array) -> Array:
        return self._note("delta", q, v)
