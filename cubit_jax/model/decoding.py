"""Prefill, then a token at a time from a cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cubit_jax.config.model import ModelConfig
from cubit_jax.config.plugins import BUILT_IN
from cubit_jax.model import stacks
from cubit_jax.model.caching import Cache, Prefill, Step
from cubit_jax.model.language_model import Block, LanguageModel
from cubit_jax.model.roles import Role
from cubit_jax.util.errors import UserError

_TRIAL_PROMPT, _TRIAL_STEPS, _TRIAL_TOLERANCE = 24, 8, 1e-3
_TRIED: WeakSet[LanguageModel] = WeakSet()


def bucket(size: int, least: int = 32) -> int:
    """`size` rounded up to one of few values, so that few programs are compiled."""
    step = max(least, 2 ** (size - 1).bit_length() // 4)
    return size + -size % step


def _resized(caches: list[Cache], config: ModelConfig, size: int) -> list[Cache]:
    """Rings with room for `size` tokens, or for their layer's window. A ring that has wrapped never grows."""

    def ring(x: Array, window: int | None) -> Array:
        held, wanted = x.shape[2], min(size, bucket(window or size))
        if held <= wanted:
            return jnp.pad(x, ((0, 0), (0, 0), (0, wanted - held), (0, 0)))
        return jnp.roll(x[:, :, held - wanted :], held % wanted, axis=2)

    pairs = zip(caches, config.each_layer, strict=True)
    return [cache._replace(slots=[ring(x, layer.windows[0]) for x in cache.slots]) for cache, layer in pairs]


@partial(jax.jit, static_argnames="size")
def _prefill(
    model: LanguageModel, tokens: Array, positions: Array, segment_ids: Array, size: int
) -> tuple[Array, list[Cache]]:
    def layer(config: ModelConfig, x: Array, block: Block) -> tuple[Array, Cache]:
        context = Prefill(config, positions, segment_ids)
        return block(x, context=context), context.recorded()

    x, caches = stacks.scan(layer, model.embed(tokens), model.stacks, model.config)
    return model.logits(model.norm(x[:, -1])), _resized(stacks.in_order(caches, model.config), model.config, size)


@jax.jit
def _rounded(model: LanguageModel) -> tuple[LanguageModel, list[Block]]:
    """With its matrices in the compute type, and its blocks apart.

    A scan would copy each layer's weights and cache out of their stacks, for every token.
    """

    def rounded(x: Array, role: Role) -> Array:
        return x if role is Role.OTHER else x.astype(model.dtype)

    model = model.with_params(jax.tree.map(rounded, model.params(), model.roles()))
    blocks = stacks.unstacked(model.stacks, model.config)
    del model.blocks
    return model, blocks


@partial(jax.jit, static_argnames="structure")
def _step(
    structure: Any, weights: list[Array], caches: list[Cache], tokens: Array, index: Array, first: Array, start: Array
) -> tuple[Array, list[Cache]]:
    """The logits, and each layer's new entries."""
    model, blocks = jax.tree.unflatten(structure, weights)

    @partial(jax.jit, static_argnums=0)  # Traced once for all like layers.
    def layer(config: ModelConfig, x: Array, block: Block, cache: Cache) -> tuple[Array, Cache]:
        context = Step(config, index - first, cache, start, index)
        return block(x, context=context), context.recorded()

    x, entries = model.embed(tokens[:, None]), []
    for config, block, cache in zip(model.config.each_layer, blocks, caches, strict=True):
        x, new = layer(config, x, block, cache)
        entries.append(new)
    return model.logits(model.norm(x[:, 0])), entries


@partial(jax.jit, donate_argnames="caches")
def _write(caches: list[Cache], entries: list[Cache], index: Array) -> list[Cache]:
    """In place. XLA copies a cache that one program both reads and writes."""

    def update(ring: Array, entry: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(ring, entry, index % ring.shape[2], axis=2)

    pairs = zip(caches, entries, strict=True)
    return [Cache(jax.tree.map(update, cache.slots, new.slots), new.states) for cache, new in pairs]


class Decoder:
    """Reads `prompts`, then one token a row at each `step`. `logits` is [batch, vocab], for the next token.

    `eot` starts a document, as in `LanguageModel.segments`. After `room` steps the cache grows, and compiles again.
    """

    def __init__(
        self, model: LanguageModel, prompts: Sequence[Sequence[int]], eot: int | None = None, room: int = 256
    ) -> None:
        if not len(prompts) or not all(map(len, prompts)):
            raise ValueError("give at least one prompt, with at least one token in each")
        check_uses_its_context(model)
        self._read(model, prompts, eot, room)

    def _read(self, model: LanguageModel, prompts: Sequence[Sequence[int]], eot: int | None, room: int) -> None:
        self._eot = eot if model.config.mask_documents else None
        self._index = bucket(max(map(len, prompts)))
        self._first = np.array([self._index - len(prompt) for prompt in prompts])
        tokens = np.array([np.pad(prompt, (self._index - len(prompt), 0)) for prompt in prompts], np.int32)
        positions = np.arange(self._index) - self._first[:, None]
        begins = (positions <= 0) | (tokens == self._eot)  # Each token of padding is a document of its own.
        self._start = (begins * np.arange(self._index)).max(axis=1)
        self._size = self._index + bucket(room, 128)
        self.logits, self._caches = _prefill(model, tokens, positions, begins.cumsum(axis=1), self._size)
        self._config = model.config
        self._weights, self._structure = jax.tree.flatten(_rounded(model))

    def step(self, tokens: Sequence[int] | np.ndarray) -> Array:
        tokens = np.asarray(tokens, np.int32)
        if self._index == self._size:
            self._size *= 2
            self._caches = _resized(self._caches, self._config, self._size)
        self._start = np.where(tokens == self._eot, self._index, self._start)
        self.logits, entries = _step(
            self._structure, self._weights, self._caches, tokens, self._index, self._first, self._start
        )
        self._caches = _write(self._caches, entries, self._index)
        self._index += 1
        return self.logits


class _Unchecked(Decoder):
    def __init__(self, model: LanguageModel, prompts: Any, eot: int) -> None:
        self._read(model, prompts, eot, _TRIAL_STEPS)


@jax.jit
def _whole_pass(model: LanguageModel, tokens: Array) -> Array:
    return model(tokens, model.segments(tokens, 0))


def decoding_error(model: LanguageModel) -> float:
    """How far cached logits are from a whole pass's, in float32, on a short text in which a document starts."""
    model = LanguageModel.abstract(model.config).with_params(model.params())
    tokens = np.random.default_rng(0).integers(1, model.config.vocab_size, (2, _TRIAL_PROMPT + _TRIAL_STEPS))
    tokens[1, _TRIAL_PROMPT + 2] = 0
    with jax.default_matmul_precision("highest"):
        decoder = _Unchecked(model, tokens[:, :_TRIAL_PROMPT], eot=0)
        got = np.stack([decoder.logits, *map(decoder.step, tokens.T[_TRIAL_PROMPT:])], axis=1)
        wanted = np.asarray(_whole_pass(model, tokens))[:, _TRIAL_PROMPT - 1 :]
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))


def check_uses_its_context(model: LanguageModel) -> None:
    """A cache, or a tree of prefixes, is right only if the mixer reaches other tokens through its `Context` alone."""
    if set(model.config.mixers) <= set(BUILT_IN) or model in _TRIED:
        return
    try:
        error = decoding_error(model)
        fault = None if error <= _TRIAL_TOLERANCE else f"its cached logits are {error:.1%} from a whole pass's"
    except (TypeError, ValueError) as exception:  # Its shapes assume several tokens.
        fault = f"it fails on a single token ({exception})"
    if fault:
        raise UserError(
            f"the mixer {model.config.mixer!r} cannot be decoded: {fault}. It must reach other tokens only through "
            "its Context. Write a convolution with context.shift, and a recurrence with context.recur"
        )
    _TRIED.add(model)
