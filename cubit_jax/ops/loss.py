"""Softmax cross-entropy, a chunk of tokens at a time, so that the whole logits never exist."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from cubit_jax.ops.common import dot, wide
from cubit_jax.ops.partition import on_cpu, per_shard

Hidden = Float[Array, "batch time width"]
Table = Float[Array, "vocab width"]
Targets = Int[Array, "batch time"]

CHUNK = {"cpu": 512, "accelerator": 4096}  # Tokens whose logits exist at once.
_ALIGN = 64  # Matrix units want the vocabulary in multiples of this.


@jax.jit
def token_losses(hidden: Hidden, table: Table, targets: Targets) -> Float[Array, "batch time"]:
    """-log softmax(hidden @ table^T)[target] for each token, and 0 where the target is negative."""
    return per_shard(_token_losses, (hidden, targets), inner=1, shared=(table,))


@jax.jit
def cross_entropy(hidden: Hidden, table: Table, targets: Targets) -> Float[Array, ""]:
    """The sum of `token_losses`. Its gradient comes from the same pass, without remaking the logits."""
    return per_shard(_total, (hidden, targets), inner=1, shared=(table,)).sum()


def _chunks(hidden: Array, targets: Array) -> tuple[Array, Array]:
    tokens = targets.size
    count = math.ceil(tokens / CHUNK["cpu" if on_cpu() else "accelerator"])
    padding = 0, -tokens % count
    hidden = jnp.pad(hidden.reshape(tokens, -1), (padding, (0, 0)))
    targets = jnp.pad(targets.ravel(), padding, constant_values=-1)
    return hidden.reshape(count, -1, hidden.shape[-1]), targets.reshape(count, -1)


def _scorer(table: Array, dtype: Any) -> tuple[Array, Callable[[Array, Array], tuple[Array, Array]]]:
    """The padded table, and a function from a chunk to its losses and their gradient in the logits."""
    vocab = len(table)
    padded = jnp.pad(table.astype(dtype), ((0, -vocab % _ALIGN), (0, 0)))
    ids = jnp.arange(len(padded))

    def score(hidden: Array, targets: Array) -> tuple[Array, Array]:
        logits = dot("tw,vw->tv", hidden, padded)
        picked = jnp.take_along_axis(logits, jnp.maximum(targets, 0)[:, None], axis=1)
        logits = jnp.where(ids < vocab, logits, -jnp.inf)
        lse = jax.nn.logsumexp(logits, axis=1, keepdims=True)
        scored = targets[:, None] >= 0
        gradient = jnp.exp(logits - lse) - (ids == targets[:, None])
        return jnp.where(scored, lse - picked, 0)[:, 0], jnp.where(scored, gradient, 0).astype(dtype)

    return padded, score


def _token_losses(hidden: Array, targets: Array, table: Array) -> Array:
    _, score = _scorer(table, hidden.dtype)
    losses = lax.map(jax.checkpoint(lambda chunk: score(*chunk)[0]), _chunks(hidden, targets))
    return losses.ravel()[: targets.size].reshape(targets.shape)


@jax.custom_vjp
def _total(hidden: Array, targets: Array, table: Array) -> Array:
    return _token_losses(hidden, targets, table).sum(keepdims=True)


def _total_forward(hidden: Array, targets: Array, table: Array) -> tuple[Array, tuple[Array, Array]]:
    padded, score = _scorer(table, hidden.dtype)

    def step(dtable: Array, chunk: tuple[Array, Array]) -> tuple[Array, Any]:
        losses, dlogits = score(*chunk)
        dhidden = dot("tv,vw->tw", dlogits, padded).astype(hidden.dtype)
        return dtable + dot("tw,tv->wv", chunk[0], dlogits), (losses, dhidden)

    dtable, each = lax.scan(step, jnp.zeros_like(wide(padded).T), _chunks(hidden, targets))
    losses, dhidden = each
    dhidden = dhidden.reshape(-1, hidden.shape[-1])[: targets.size].reshape(hidden.shape)
    return losses.sum(keepdims=True), (dhidden, dtable.T[: len(table)].astype(table.dtype))


def _total_backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, None, Array]:
    dhidden, dtable = ((x * cotangent[0, 0]).astype(x.dtype) for x in saved)
    return dhidden, None, dtable


_total.defvjp(_total_forward, _total_backward)
