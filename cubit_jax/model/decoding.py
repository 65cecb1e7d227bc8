"""Prefill, then a token at a time from a cache. Two contexts do it, so the mixers are written once."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cubit_jax.model.config import ModelConfig
from cubit_jax.model.context import Context
from cubit_jax.model.language_model import Block, LanguageModel
from cubit_jax.ops.common import dot, wide

# One layer's "keys", "coefficients" and, if its mixer solves, "solve_keys": each [batch, heads, time, dim].
Cache = dict[str, Array]


def bucket(size: int, least: int = 32) -> int:
    """`size` rounded up to one of few values, so that few programs are compiled."""
    step = max(least, 2 ** (size - 1).bit_length() // 4)
    return size + -size % step


def _references(r: Array, scale: Array) -> Array:
    """The keys of `ops.krr_solve`'s kernel."""
    squares = jnp.square(wide(r)).sum(-1, keepdims=True)
    return (r * scale[:, None] * lax.rsqrt(jnp.maximum(squares, 1e-12))).astype(r.dtype)


class _Prefill(Context):
    """Mixes whole sequences, and records what later tokens will need."""

    def __init__(self, config: ModelConfig, positions: Array, segment_ids: Array) -> None:
        super().__init__(config, positions, segment_ids)
        self.cache: Cache = {}

    def attention(self, q: Array, k: Array, u: Array) -> Array:
        self.cache |= {"keys": k, "coefficients": u}
        return super().attention(q, k, u)

    def krr_solve(self, r: Array, rhs: Array, scale: Array, ridge: Array) -> Array:
        self.cache["solve_keys"] = _references(r, scale)
        return super().krr_solve(r, rhs, scale, ridge)

    def delta_solve(self, q: Array, k: Array, v: Array, beta: Array) -> Array:
        self.cache["solve_keys"] = k
        return super().delta_solve(q, k, v, beta)


class _Step(Context):
    """Mixes one token, at `index` in the cache, with those since `start` in its row."""

    def __init__(self, config: ModelConfig, positions: Array, cache: Cache, index: Array, start: Array) -> None:
        super().__init__(config, positions[:, None])
        self.cache, self.index, self.scale = dict(cache), index, config.head_dim**-0.5
        slots = jnp.arange(cache["keys"].shape[2])
        self.own = slots == index
        self.earlier = (slots < index) & (slots >= start[:, None, None, None])

    def _write(self, name: str, x: Array) -> Array:
        self.cache[name] = lax.dynamic_update_slice_in_dim(self.cache[name], x.swapaxes(1, 2), self.index, axis=2)
        return self.cache[name]

    def _weights(self, q: Array, keys: Array, visible: Array) -> Array:
        """One row of softmax weights for each head of `q`, as [batch, key heads, group, time]."""
        q = q.reshape(*keys.shape[:2], -1, q.shape[-1]).astype(keys.dtype)
        return jax.nn.softmax(dot("bhgd,bhtd->bhgt", q, keys), where=visible)

    def _average(self, weights: Array) -> Array:
        u = self.cache["coefficients"]
        return dot("bhgt,bhtd->bhgd", weights.astype(u.dtype), u).reshape(len(u), 1, -1, u.shape[-1])

    def attention(self, q: Array, k: Array, u: Array) -> Array:
        self._write("coefficients", u)
        weights = self._weights(wide(q) * self.scale, self._write("keys", k), self.earlier | self.own)
        return self._average(weights).astype(u.dtype)

    def krr_solve(self, r: Array, rhs: Array, scale: Array, ridge: Array) -> Array:
        p = self._weights(r, self._write("solve_keys", _references(r, scale)), self.earlier | self.own)
        diagonal = p[..., self.index] + ridge[:, None]
        return ((rhs - self._average(p)) / diagonal[:, None]).astype(rhs.dtype)  # Its own slot still holds 0.

    def delta_solve(self, q: Array, k: Array, v: Array, beta: Array) -> Array:
        p = self._weights(wide(q) * self.scale, self._write("solve_keys", k), self.earlier)
        return (v - beta[..., None] * self._average(p)).astype(v.dtype)


def _widen(cache: Cache, size: int) -> Cache:
    return {name: jnp.pad(x, ((0, 0), (0, 0), (0, size - x.shape[2]), (0, 0))) for name, x in cache.items()}


@partial(jax.jit, static_argnames="size")
def _prefill(
    model: LanguageModel, tokens: Array, positions: Array, segment_ids: Array, size: int
) -> tuple[Array, list[Cache]]:
    def layer(x: Array, block: Block) -> tuple[Array, Cache]:
        context = _Prefill(model.config, positions, segment_ids)
        return block(x, context=context), {name: x.swapaxes(1, 2) for name, x in context.cache.items()}

    x, caches = lax.scan(layer, model.embed(tokens), model.blocks)
    return model.logits(model.norm(x[:, -1])), [_widen(cache, size) for cache in _unstack(caches)]


@jax.jit
def _unstack(layers: Any) -> list[Any]:
    return [jax.tree.map(lambda x, i=i: x[i], layers) for i in range(len(jax.tree.leaves(layers)[0]))]


@partial(jax.jit, static_argnames="structure", donate_argnames="caches")
def _step(
    structure: Any, weights: list[Array], caches: list[Cache], tokens: Array, index: Array, first: Array, start: Array
) -> tuple[Array, list[Cache]]:
    model, blocks = jax.tree.unflatten(structure, weights)

    @jax.jit  # Traced once for all layers.
    def layer(x: Array, block: Block, cache: Cache) -> tuple[Array, Cache]:
        context = _Step(model.config, index - first, cache, index, start)
        return block(x, context=context), context.cache

    x = model.embed(tokens[:, None])
    for i, block in enumerate(blocks):
        x, caches[i] = layer(x, block, caches[i])
    return model.logits(model.norm(x[:, 0])), caches


class Decoder:
    """Reads `prompts`, then one token a row at each `step`. `logits` is [batch, vocab], for the next token.

    `eot` starts a document, as in `LanguageModel.segments`. After `room` steps the cache grows, and compiles again.
    """

    def __init__(
        self, model: LanguageModel, prompts: Sequence[Sequence[int]], eot: int | None = None, room: int = 256
    ) -> None:
        if not len(prompts) or not all(map(len, prompts)):
            raise ValueError("give at least one prompt, with at least one token in each")
        self._eot = eot if model.config.mask_documents else None
        self._index = bucket(max(map(len, prompts)))
        self._first = np.array([self._index - len(prompt) for prompt in prompts])
        tokens = np.array([np.pad(prompt, (self._index - len(prompt), 0)) for prompt in prompts], np.int32)
        positions = np.arange(self._index) - self._first[:, None]
        begins = (positions <= 0) | (tokens == self._eot)  # Each token of padding is a document of its own.
        self._start = (begins * np.arange(self._index)).max(axis=1)
        size = self._index + bucket(room, 128)
        self.logits, self._caches = _prefill(model, tokens, positions, begins.cumsum(axis=1), size)
        # A scan would copy each layer's weights and cache out of their stacks, for every token.
        leaves, self._structure = jax.tree.flatten((model, _unstack(model.blocks)))
        self._weights = [x.astype(model.dtype) if x.ndim == 2 else x for x in leaves]

    def step(self, tokens: Sequence[int] | np.ndarray) -> Array:
        tokens = np.asarray(tokens, np.int32)
        if self._index == self._caches[0]["keys"].shape[2]:
            self._caches = [_widen(cache, 2 * self._index) for cache in self._caches]
        self._start = np.where(tokens == self._eot, self._index, self._start)
        self.logits, self._caches = _step(
            self._structure, self._weights, self._caches, tokens, self._index, self._first, self._start
        )
        self._index += 1
        return self.logits
