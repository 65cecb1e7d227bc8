"""A model's weights under the names and in the layout of transformers: one tensor a layer, with outputs first."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cubit_jax.config.model import ModelConfig
from cubit_jax.model.language_model import LanguageModel, Params

_OUTSIDE = {"embedding": "model.embed_tokens.weight", "head": "lm_head.weight", "norm": "model.norm"}
_RENAMED = {
    "mixer_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "mixer": "self_attn",
    "out": "o_proj",
    "kernel": "weight",
    "scale": "weight",
    **{name: f"{name}_proj" for name in ("q", "k", "v", "r", "f", "g", "beta", "rescale", "gate", "up", "down")},
}


class Place(NamedTuple):
    names: list[str]  # One for each layer of a stack.
    stacked: bool
    transposed: bool


def _place(path: tuple[Any, ...], config: ModelConfig) -> Place:
    first, *rest = (part.key for part in path)
    if first != "blocks":
        return Place([".".join([_OUTSIDE[first], *(_RENAMED.get(part, part) for part in rest)])], False, False)
    mixer = rest.pop(0) if len(config.mixers) > 1 else config.mixers[0]
    name = ".".join(_RENAMED.get(part, part) for part in rest)
    return Place([f"model.layers.{layer}.{name}" for layer in config.places(mixer)], True, rest[-1] == "kernel")


def theirs(model: LanguageModel) -> Iterator[tuple[str, np.ndarray]]:
    """One at a time. On a CPU they are views of the weights."""
    for path, weight in jax.tree.leaves_with_path(model.params()):
        place, whole = _place(path, model.config), np.asarray(weight)
        for name, x in zip(place.names, whole if place.stacked else [whole], strict=True):
            yield name, x.T if place.transposed else x


def ours(config: ModelConfig, names: Collection[str], read: Callable[[str], np.ndarray]) -> Params:
    """From the tensors `names`, which `read` returns one at a time. Every one of them must find its place."""
    unused = {name for name in names if not name.endswith("rotary_emb.inv_freq")}  # Old files store RoPE's table.

    def take(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name == _OUTSIDE["embedding"] and name not in names and config.tie_embeddings:
            name = _OUTSIDE["head"]
        if name not in unused:
            raise ValueError(f"the tensor {name} is missing")
        unused.remove(name)
        x = read(name)
        if x.shape != shape or x.dtype not in (jnp.bfloat16, np.float16, np.float32):
            raise ValueError(f"{name} is {x.dtype} {x.shape}, where 16- or 32-bit floats of {shape} are expected")
        return x.astype(np.float32)

    def convert(path: tuple[Any, ...], wanted: Any) -> np.ndarray:
        place = _place(path, config)
        if not place.stacked:
            return take(place.names[0], wanted.shape)
        shape = wanted.shape[1:]
        return np.stack([take(name, shape[::-1]).T if place.transposed else take(name, shape) for name in place.names])

    if config.layers > len(names):
        raise ValueError(f"config.json has {config.layers} layers, but there are only {len(names)} tensors")
    params = jax.tree.map_with_path(convert, LanguageModel.abstract(config).params())
    table = params["embedding"]
    if "lm_head.weight" in unused and not np.array_equal(take("lm_head.weight", table.shape), table):
        raise ValueError("tie_word_embeddings is set, but lm_head.weight differs from the embedding")
    if unused:
        raise ValueError(f"{len(unused)} tensors have no place in this model, such as {', '.join(sorted(unused)[:3])}")
    return params
