"""Plug-in mixers for the tests: one that uses all of its context, and some with planted faults."""

import jax
import jax.numpy as jnp

from cubit_jax.model import Attention, register_mixer


@register_mixer("everything")
class Everything(Attention):
    def coefficients(self, context, x, q, k, v):
        def decay(total, token):
            total = 0.7 * total + token
            return total, jnp.tanh(total).astype(token.dtype)

        wide = context.attention(k, k, jnp.concatenate([v, v * v, k[..., :3]], -1))
        solved = context.krr_solve(k[..., :4], wide[..., : v.shape[-1]], 1.0, 0.5)
        remembered = context.recur(decay, jnp.ones_like(v[:, 0], jnp.float32), v)
        return solved + remembered + context.shift(v, 2) * context.shift(x)[..., None, :1]


@register_mixer("padded")
class Padded(Attention):
    """A convolution that crosses documents, and that a cache knows nothing of."""

    def coefficients(self, context, x, q, k, v):
        return v + jnp.pad(v, ((0, 0), (1, 0), (0, 0), (0, 0)))[:, :-1]


@register_mixer("peeking")
class Peeking(Attention):
    def coefficients(self, context, x, q, k, v):
        return v + self.config.options["gain"] * jnp.roll(v, -1, axis=1)


@register_mixer("rooted")
class Rooted(Attention):
    """Its gradient is infinite at each document's start."""

    def coefficients(self, context, x, q, k, v):
        return jnp.sqrt(jax.nn.relu(v) * context.shift(v * v))
