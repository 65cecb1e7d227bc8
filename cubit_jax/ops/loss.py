"""Softmax cross-entropy, a chunk of tokens at a time, so that the whole logits never exist."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from cubit_jax.ops.common import dot, rounded, wide
from cubit_jax.ops.partition import on_cpu, per_shard

Hidden = Float[Array, "batch time width"]
Table = Float[Array, "vocab width"]
Targets = Int[Array, "batch time"]

CHUNK = {"cpu": 512, "accelerator": 4096}  # Tokens whose logits exist at once.
_ALIGN = 64  # Matrix units want the vocabulary in multiples of this.
_LARGEST_QUICK_LOSS = 50  # Nats. Far beyond any working model's, and far from where e^loss overflows.


@jax.jit
def token_losses(hidden: Hidden, table: Table, targets: Targets) -> Float[Array, "batch time"]:
    """-log softmax(hidden @ table^T)[target] for each token, and 0 where the target is negative."""
    return per_shard(_token_losses, (hidden, targets), inner=1, shared=(table,))


@jax.jit
def cross_entropy(hidden: Hidden, table: Table, targets: Targets) -> Float[Array, ""]:
    """The sum of `token_losses`. Its gradient comes from the same pass, without remaking the logits."""
    return per_shard(_total, (hidden, targets), inner=1, shared=(table.astype(hidden.dtype),)).sum()


def _chunks(hidden: Array, targets: Array) -> tuple[Array, Array]:
    tokens = targets.size
    count = math.ceil(tokens / CHUNK["cpu" if on_cpu() else "accelerator"])
    padding = 0, -tokens % count
    hidden = jnp.pad(hidden.reshape(tokens, -1), (padding, (0, 0)))
    targets = jnp.pad(targets.ravel(), padding, constant_values=-1)
    return hidden.reshape(count, -1, hidden.shape[-1]), targets.reshape(count, -1)


def _padded(table: Array, dtype: Any) -> Array:
    return jnp.pad(table.astype(dtype), ((0, -len(table) % _ALIGN), (0, 0)))


def _logits(hidden: Array, padded: Array, vocab: int) -> Array:
    return jnp.where(jnp.arange(len(padded)) < vocab, dot("tw,vw->tv", hidden, padded), -jnp.inf)


def _token_losses(hidden: Array, targets: Array, table: Array) -> Array:
    padded = _padded(table, hidden.dtype)

    @jax.checkpoint
    def score(chunk: tuple[Array, Array]) -> Array:
        hidden, targets = chunk
        logits = _logits(hidden, padded, len(table))
        picked = jnp.take_along_axis(logits, jnp.maximum(targets, 0)[:, None], axis=1)[:, 0]
        return jnp.where(targets >= 0, jax.nn.logsumexp(logits, axis=1) - picked, 0)

    return lax.map(score, _chunks(hidden, targets)).ravel()[: targets.size].reshape(targets.shape)


@jax.custom_vjp
def _total(hidden: Array, targets: Array, table: Array) -> Array:
    return _token_losses(hidden, targets, table).sum(keepdims=True)


def _sweep(hidden: Array, targets: Array, table: Array, from_largest: bool) -> tuple[Array, Array, Array]:
    """Each token's loss, and the gradients of their sum.

    The logits are read once. Their exponentials are measured from the target's logit, which is known beforehand, and
    go into the matmuls unnormalised. `from_largest` takes one more pass, and cannot overflow.
    """
    padded, dtype = _padded(table, hidden.dtype), hidden.dtype

    def step(dtable: Array, chunk: tuple[Array, Array]) -> tuple[Array, Any]:
        hidden, scored = chunk[0], chunk[1][:, None] >= 0
        target_rows = wide(padded[jnp.maximum(chunk[1], 0)])
        picked = (hidden * target_rows).sum(-1, keepdims=True)
        logits = _logits(hidden, padded, len(table))
        origin = logits.max(-1, keepdims=True) if from_largest else picked
        e = jnp.exp(logits - origin)
        total, e = e.sum(-1, keepdims=True), e.astype(dtype)
        losses = jnp.where(scored, jnp.log(total) + (origin - picked), 0)
        dhidden = jnp.where(scored, dot("tv,vw->tw", e, padded) / total - target_rows, 0).astype(dtype)
        shares = rounded(jnp.where(scored, hidden / total, 0), dtype)
        return dtable + dot("tw,tv->wv", shares.astype(dtype), e), (losses, dhidden, shares * total)

    chunks = _chunks(hidden, targets)
    dtable, (losses, dhidden, dtargets) = lax.scan(step, jnp.zeros_like(wide(padded).T), chunks)
    dtable = dtable.T[: len(table)].at[jnp.maximum(chunks[1], 0)].add(-dtargets)
    dhidden = dhidden.reshape(-1, hidden.shape[-1])[: targets.size].reshape(hidden.shape)
    return losses, dhidden, dtable.astype(table.dtype)


def _total_forward(hidden: Array, targets: Array, table: Array) -> tuple[Array, tuple[Array, Array]]:
    quick = _sweep(hidden, targets, table, from_largest=False)
    again = partial(_sweep, hidden, targets, table, from_largest=True)
    losses, dhidden, dtable = lax.cond(jnp.all(quick[0] < _LARGEST_QUICK_LOSS), lambda: quick, again)
    return losses.sum().reshape(1, 1), (dhidden, dtable)


def _total_backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, None, Array]:
    dhidden, dtable = ((x * cotangent[0, 0]).astype(x.dtype) for x in saved)
    return dhidden, None, dtable


_total.defvjp(_total_forward, _total_backward)
