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
from cubit_jax.ops.keys import kernel_keys

# One layer's "keys", "coefficients" and, if its mixer solves, "solve_keys": each [batch, heads, time, dim].
Cache = dict[str, Array]


def bucket(size: int, least: int = 32) -> int:
    """`size` rounded up to one of few values, so that few programs are compiled."""
    step = max(least, 2 ** (size - 1).bit_length() // 4)
    return size + -size % step


class _Prefill(Context):
    """Mixes whole sequences, and records what later tokens will need."""

    def __init__(self, config: ModelConfig, positions: Array, segment_ids: Array) -> None:
        super().__init__(config, positions, segment_ids)
        self.cache: Cache = {}

    def attention(self, q: Array, k: Array, u: Array) -> Array:
        self.cache |= {"keys": k, "coefficients": u}
        return super().attention(q, k, u)

    def krr_solve(self, r: Array, rhs: Array, scale: Array, ridge: Array) -> Array:
        self.cache["solve_keys"] = kernel_keys(r, scale)
        return super().krr_solve(r, rhs, scale, ridge)

    def delta_solve(self, q: Array, k: Array, v: Array, beta: Array) -> Array:
        self.cache["solve_keys"] = k
        return super().delta_solve(q, k, v, beta)


class _Step(Context):
    """Mixes one token with the `visible` slots of `cache`, and records its own entries in `new`."""

    def __init__(self, config: ModelConfig, positions: Array, cache: Cache, visible: Array) -> None:
        super().__init__(config, positions[:, None])
        self.cache, self.visible, self.scale = cache, visible[:, None, None], config.head_dim**-0.5
        self.new: Cache = {}

    def _average(self, name: str, q: Array, k: Array, itself: bool = True) -> tuple[Array, Array]:
        """With p one row of a softmax: the sum of p_j u_j over earlier tokens, and the token's own p."""
        self.new[name] = k = k.swapaxes(1, 2)
        grouped = q.reshape(*k.shape[:2], -1, q.shape[-1]).astype(k.dtype)
        earlier, own = (dot("bhgd,bhtd->bhgt", grouped, keys) for keys in (self.cache[name], k))
        p = jax.nn.softmax(
            jnp.concatenate([earlier, own], axis=-1),
            where=jnp.pad(self.visible, [(0, 0)] * 3 + [(0, 1)], constant_values=itself),
        )
        total = dot("bhgt,bhtd->bhgd", p[..., :-1].astype(k.dtype), self.cache["coefficients"])
        return total.reshape(q.shape), p[..., -1].reshape(*q.shape[:3], 1)

    def attention(self, q: Array, k: Array, u: Array) -> Array:
        self.new["coefficients"] = u.swapaxes(1, 2)
        earlier, own = self._average("keys", wide(q) * self.scale, k)
        return (earlier + own * u.repeat(q.shape[2] // u.shape[2], axis=2)).astype(u.dtype)

    def krr_solve(self, r: Array, rhs: Array, scale: Array, ridge: Array) -> Array:
        earlier, own = self._average("solve_keys", r, kernel_keys(r, scale))
        return ((rhs - earlier) / (own + ridge[:, None])).astype(rhs.dtype)

    def delta_solve(self, q: Array, k: Array, v: Array, beta: Array) -> Array:
        earlier, _ = self._average("solve_keys", wide(q) * self.scale, k, itself=False)
        return (v - beta[..., None] * earlier).astype(v.dtype)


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


@partial(jax.jit, static_argnames="structure")
def _step(
    structure: Any, weights: list[Array], caches: list[Cache], tokens: Array, index: Array, first: Array, start: Array
) -> tuple[Array, list[Cache]]:
    """The logits, and each layer's new entries."""
    model, blocks = jax.tree.unflatten(structure, weights)
    slots = jnp.arange(caches[0]["keys"].shape[2])

    @jax.jit  # Traced once for all layers.
    def layer(x: Array, block: Block, cache: Cache) -> tuple[Array, Cache]:
        context = _Step(model.config, index - first, cache, (start[:, None] <= slots) & (slots < index))
        return block(x, context=context), context.new

    x, entries = model.embed(tokens[:, None]), []
    for block, cache in zip(blocks, caches, strict=True):
        x, new = layer(x, block, cache)
        entries.append(new)
    return model.logits(model.norm(x[:, 0])), entries


@partial(jax.jit, donate_argnames="caches")
def _write(caches: list[Cache], entries: list[Cache], index: Array) -> list[Cache]:
    """In place. XLA copies a cache that one program both reads and writes."""
    return jax.tree.map(lambda x, new: lax.dynamic_update_slice_in_dim(x, new, index, axis=2), caches, entries)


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
        self.logits, entries = _step(
            self._structure, self._weights, self._caches, tokens, self._index, self._first, self._start
        )
        self._caches = _write(self._caches, entries, self._index)
        self._index += 1
        return self.logits
