"""The block, and a stack of them between an embedding and a loss."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from cubit_jax import ops
from cubit_jax.model.config import ModelConfig
from cubit_jax.model.context import Context
from cubit_jax.model.layers import INITIAL_SCALE, Mlp, norm
from cubit_jax.model.mixers import MIXERS, Tokens
from cubit_jax.ops.common import IN_PLACE_OF_PRODUCT, dot
from cubit_jax.ops.partition import per_shard, shard_tokens

Ids = Int[Array, "batch time"]
Params = dict[str, Any]

_policies = jax.checkpoint_policies
_POLICIES = {
    "keep_products": _policies.save_from_both_policies(
        _policies.dots_with_no_batch_dims_saveable, _policies.save_only_these_names(ops.SAVED, IN_PLACE_OF_PRODUCT)
    ),
    "keep_sweeps": _policies.save_only_these_names(ops.SAVED),
    "full": None,
}


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.mixer_norm, self.mlp_norm = norm(config, dtype, rngs), norm(config, dtype, rngs)
        self.mlp = Mlp(config, dtype=dtype, rngs=rngs)  # First, so that a seed gives every mixer the same one.
        self.mixer = MIXERS[config.mixer](config, dtype=dtype, rngs=rngs)

    def __call__(self, x: Tokens, segment_ids: Ids | None = None, *, context: Context | None = None) -> Tokens:
        x = shard_tokens(x + self.mixer(self.mixer_norm(x), segment_ids, context=context))
        x = checkpoint_name(x, IN_PLACE_OF_PRODUCT)
        return shard_tokens(x + self.mlp(self.mlp_norm(x)))


class LanguageModel(nnx.Module):
    """Weights are float32, and `dtype` is what they compute in. `blocks` has a leading axis of layers."""

    def __init__(self, config: ModelConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        if config.vocab_size is None:
            raise ValueError("a language model needs vocab_size in its config")
        self.config, self.dtype = config, jnp.dtype(dtype)
        shape = config.vocab_size, config.width
        self.embedding = nnx.Param(INITIAL_SCALE * jax.random.normal(rngs.params(), shape))
        keys = jax.random.split(rngs.params(), config.layers)
        self.blocks = jax.vmap(lambda key: Block(config, dtype=dtype, rngs=nnx.Rngs(key)))(keys)
        self.norm = norm(config, dtype, rngs)
        if not config.tie_embeddings:
            self.head = nnx.Param(INITIAL_SCALE * jax.random.normal(rngs.params(), shape))

    def __call__(self, tokens: Ids, segment_ids: Ids | None = None) -> Float[Array, "batch time vocab"]:
        """The whole logits. Training and scoring pass `hidden` and `table` to the chunked loss instead."""
        return self.logits(self.hidden(tokens, segment_ids)[0])

    @property
    def table(self) -> Float[Array, "vocab width"]:
        return (self.embedding if self.config.tie_embeddings else self.head)[...]

    def embed(self, tokens: Ids) -> Tokens:
        tokens, table = jnp.asarray(tokens), self.embedding[...]
        # Left to itself, XLA sends every token's vector to every device. Send the table, if that is the smaller.
        many = tokens.size > len(table)
        vectors = per_shard(lambda ids, rows: rows[ids], (tokens,), inner=1, shared=(table,)) if many else table[tokens]
        return shard_tokens(vectors.astype(self.dtype))

    def logits(self, hidden: Array) -> Array:
        return dot("...w,vw->...v", hidden, self.table.astype(hidden.dtype))

    def segments(self, tokens: Ids, eot: int) -> Ids | None:
        """Segment ids for a stream in which the token `eot` starts each document."""
        return jnp.cumsum(tokens == eot, axis=1) if self.config.mask_documents else None

    def hidden(self, tokens: Ids, segment_ids: Ids | None = None) -> tuple[Tokens, Array]:
        """The last layer's normalised output, and the largest |U| of any layer."""

        def layer(x: Array, block: Block) -> tuple[Array, Array]:
            context = Context(self.config, jnp.arange(x.shape[1]), segment_ids)
            return block(x, context=context), jax.lax.stop_gradient(context.largest)

        remat, unroll = self.config.remat, bool(self.config.unroll)
        if remat != "none":  # A trainer replaces "auto" with what suits the device's memory.
            policy = _POLICIES["keep_products" if remat == "auto" else remat]
            layer = jax.checkpoint(layer, policy=policy, prevent_cse=unroll)
        x, largest = jax.lax.scan(layer, self.embed(tokens), self.blocks, unroll=unroll)
        return self.norm(x), largest.max()

    def params(self) -> Params:
        """The weights as nested dictionaries of arrays, which is how they are trained and stored."""
        return nnx.to_pure_dict(nnx.state(self))

    def with_params(self, params: Params) -> "LanguageModel":
        return nnx.merge(nnx.graphdef(self), params)

    @classmethod
    def abstract(cls, config: ModelConfig, dtype: DTypeLike = jnp.float32) -> "LanguageModel":
        """A model with shapes for weights."""
        return jax.eval_shape(lambda: cls(config, dtype=dtype, rngs=nnx.Rngs(0)))

    def parameter_count(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self))

    def flops_per_token(self, length: int) -> int:
        """Forward and backward, for one causal document, with nothing recomputed."""
        config = self.config
        weights = sum(x.size for x in jax.tree.leaves(self.blocks) if x.ndim == 3) + config.width * (
            config.vocab_size or 0
        )
        heads = sum(config.heads if kind == "attention" else config.key_heads for kind in self.blocks.mixer.kinds)
        return 6 * weights + 6 * config.layers * heads * config.head_dim * length
