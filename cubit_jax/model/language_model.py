"""The block, and a stack of them between an embedding and a loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.traversals import unflatten_mapping
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from cubit_jax import ops
from cubit_jax.config.model import InStack, ModelConfig
from cubit_jax.model import stacks
from cubit_jax.model.context import Call, Context, Listing
from cubit_jax.model.layers import INITIAL_SCALE, Mlp, norm
from cubit_jax.model.mixers import Tokens, find_mixer
from cubit_jax.model.roles import Role, role_of
from cubit_jax.ops.api import cutting
from cubit_jax.ops.common import IN_PLACE_OF_PRODUCT, dot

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


def unmarked(tokens: Ids) -> Ids:
    """A batch holds a token that is not scored as its complement, which is negative."""
    return jnp.where(tokens < 0, ~tokens, tokens)


@dataclass(frozen=True)
class Hooks:
    """Where a caller may say how arrays are laid out on devices. Neither changes any value."""

    residual: Callable[[Array], Array] = lambda x: x
    lookup: Callable[[Array, Array], Array] = lambda table, ids: table[ids]


PLAIN = Hooks()


class Block(nnx.Module):
    def __init__(
        self, config: ModelConfig, *, dtype: DTypeLike = jnp.float32, hooks: Hooks = PLAIN, rngs: nnx.Rngs
    ) -> None:
        if len(config.mixers) > 1:
            raise ValueError("one block has one mixer, and not a list: see ModelConfig.each_layer")
        self.hooks = hooks
        self.mixer_norm, self.mlp_norm = norm(config, dtype, rngs), norm(config, dtype, rngs)
        self.mlp = Mlp(config, dtype=dtype, rngs=rngs)  # First, so that a seed gives every mixer the same one.
        self.mixer = find_mixer(config.mixers[0])(config, dtype=dtype, rngs=rngs)

    def __call__(self, x: Tokens, segment_ids: Ids | None = None, *, context: Context | None = None) -> Tokens:
        x = self.hooks.residual(x + self.mixer(self.mixer_norm(x), segment_ids, context=context))
        x = checkpoint_name(x, IN_PLACE_OF_PRODUCT)
        return self.hooks.residual(x + self.mlp(self.mlp_norm(x)))


class LanguageModel(nnx.Module):
    """Weights are float32, and `dtype` is what they compute in.

    `blocks` has a leading axis of layers. In a hybrid, it holds such a stack under each mixer's name.
    """

    def __init__(
        self, config: ModelConfig, *, dtype: DTypeLike = jnp.float32, hooks: Hooks = PLAIN, rngs: nnx.Rngs
    ) -> None:
        if config.vocab_size is None:
            raise ValueError("a language model needs vocab_size in its config")
        self.config, self.dtype, self.hooks = config, jnp.dtype(dtype), hooks
        shape = config.vocab_size, config.width
        self.embedding = nnx.Param(INITIAL_SCALE * jax.random.normal(rngs.params(), shape), role=Role.TABLE)
        keys, layers = jax.random.split(rngs.params(), config.layers), InStack(**vars(config)).each_layer

        def stack(places: np.ndarray) -> Block:
            return jax.vmap(lambda key: Block(layers[places[0]], dtype=dtype, hooks=hooks, rngs=nnx.Rngs(key)))(
                keys[places]
            )

        made = {name: stack(config.places(name)) for name in config.mixers}
        self.blocks: Any = nnx.Dict(made) if len(made) > 1 else made[config.mixers[0]]
        self.norm = norm(config, dtype, rngs)
        if not config.tie_embeddings:
            self.head = nnx.Param(INITIAL_SCALE * jax.random.normal(rngs.params(), shape), role=Role.TABLE)

    def __call__(self, tokens: Ids, segment_ids: Ids | None = None) -> Float[Array, "batch time vocab"]:
        """The whole logits. Training and scoring pass `hidden` and `table` to the chunked loss instead."""
        return self.logits(self.hidden(tokens, segment_ids)[0])

    @property
    def stacks(self) -> stacks.Stacks:
        names = self.config.mixers
        return {name: self.blocks[name] for name in names} if len(names) > 1 else {names[0]: self.blocks}

    @property
    def table(self) -> Float[Array, "vocab width"]:
        return (self.embedding if self.config.tie_embeddings else self.head)[...]

    def embed(self, tokens: Ids) -> Tokens:
        return self.hooks.residual(self.hooks.lookup(self.embedding[...], jnp.asarray(tokens)).astype(self.dtype))

    def logits(self, hidden: Array) -> Array:
        return dot("...w,vw->...v", hidden, self.table.astype(hidden.dtype))

    def segments(self, tokens: Ids, eot: int) -> Ids | None:
        """Segment ids for a stream in which the token `eot` starts each document."""
        return jnp.cumsum(tokens == eot, axis=1) if self.config.mask_documents else None

    def hidden(self, tokens: Ids, segment_ids: Ids | None = None) -> tuple[Tokens, Array]:
        """The last layer's normalised output, and the largest |U| of any layer."""

        def layer(config: ModelConfig, x: Array, block: Block) -> tuple[Array, Array]:
            context = Context(config, jnp.arange(x.shape[1]), segment_ids)
            return block(x, context=context), jax.lax.stop_gradient(context.largest)

        remat, unroll = self.config.remat, bool(self.config.unroll)
        if remat != "none":  # A trainer replaces "auto" with what suits the device's memory.
            policy = _POLICIES["keep_products" if remat == "auto" else remat]
            # XLA removes a loop of one turn, and would then merge what is recomputed with the original.
            loose = self.config.layers > 1 and any(x.repeats == 1 for x in stacks.stretches(self.config.each_layer))
            layer = jax.checkpoint(layer, policy=policy, prevent_cse=unroll or loose, static_argnums=(0,))
        x, largest = stacks.scan(layer, self.embed(tokens), self.stacks, self.config, unroll)
        return self.norm(x), jnp.concatenate(jax.tree.leaves(largest)).max()

    def health(self) -> dict[str, Array]:
        """What the mixers give to be watched, over all their layers."""
        found: dict[str, list[Array]] = {}
        for stack in self.stacks.values():
            for name, values in jax.vmap(lambda mixer: mixer.health())(stack.mixer).items():
                found.setdefault(name, []).append(values.ravel())
        return {name: jnp.concatenate(parts) for name, parts in found.items()}

    def params(self) -> Params:
        """The weights as nested dictionaries of arrays, which is how they are trained and stored."""
        return nnx.to_pure_dict(nnx.state(self))

    def roles(self) -> Params:
        """The `Role` of each weight, nested as in `params`."""
        variables = nnx.to_flat_state(nnx.state(self))
        return unflatten_mapping({path: role_of(x, stacked=path[0] == "blocks") for path, x in variables})

    def calls(self) -> tuple[Call, ...]:
        """What the mixers of all the layers ask of attention and the solves."""
        return tuple(call for x in self.config.each_layer for call in _calls(find_mixer(x.mixers[0]), x, self.dtype))

    def changed(self, **keys: Any) -> "LanguageModel":
        """These weights under other settings, such as a window, that leave their shapes as they are."""
        return self.abstract(replace(self.config, **keys), self.dtype, self.hooks).with_params(self.params())

    def with_params(self, params: Params) -> "LanguageModel":
        return nnx.merge(nnx.graphdef(self), params)

    @classmethod
    def abstract(cls, config: ModelConfig, dtype: DTypeLike = jnp.float32, hooks: Hooks = PLAIN) -> "LanguageModel":
        """A model with shapes for weights."""
        return jax.eval_shape(lambda: cls(config, dtype=dtype, hooks=hooks, rngs=nnx.Rngs(0)))

    def parameter_count(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self))

    def flops_per_token(self, length: int) -> int:
        """Forward and backward, for one causal document, with nothing recomputed."""
        pairs = zip(jax.tree.leaves(self.params()), jax.tree.leaves(self.roles()), strict=True)
        weights = sum(x.size for x, role in pairs if role.is_matmul) + self.config.width * (self.config.vocab_size or 0)
        mixed = sum(call.heads * (call.key_dim + call.value_dim) * _twice_seen(call, length) for call in self.calls())
        return 6 * weights + 3 * mixed


def _twice_seen(call: Call, length: int) -> int:
    """Twice the mean number of tokens that a token sees."""
    window = cutting(call.window, length) or length
    return 2 * window - window**2 // length


@cache
def _calls(mixer: Any, config: ModelConfig, dtype: Any) -> tuple[Call, ...]:
    calls: list[Call] = []

    def trace() -> None:
        context = Listing(config, jnp.arange(8))
        mixer(config, dtype=dtype, rngs=nnx.Rngs(0))(jnp.zeros((1, 8, config.width), dtype), context=context)
        calls.extend(context.calls)

    jax.eval_shape(trace)
    return tuple(calls)
