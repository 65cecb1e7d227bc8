"""A Llama-format config and weights, as this package's. Whatever would compute differently is refused."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cubit_jax.config.model import ModelConfig
from cubit_jax.model.language_model import LanguageModel, Params

_SIZES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
}
_SUPPORTED: dict[str, tuple[Any, ...]] = {  # Each may also be absent or null.
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "sliding_window": (),
    "quantization_config": (),
    "auto_map": (),
}
_TENSORS = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "norm.scale": "model.norm",
    "blocks.mixer_norm.scale": "model.layers.{}.input_layernorm",
    "blocks.mlp_norm.scale": "model.layers.{}.post_attention_layernorm",
    **{f"blocks.mixer.{x}.kernel": f"model.layers.{{}}.self_attn.{x[0]}_proj" for x in ("q", "k", "v", "out")},
    **{f"blocks.mlp.{x}.kernel": f"model.layers.{{}}.mlp.{x}_proj" for x in ("gate", "up", "down")},
}


def llama_config(theirs: dict[str, Any]) -> ModelConfig:
    """From the contents of config.json. A ValueError names what is not supported."""
    if theirs.get("model_type") != "llama":
        raise ValueError(f"model_type is {theirs.get('model_type')!r}, and only 'llama' is supported")
    if bad := [key for key in _SIZES.values() if type(theirs.get(key)) is not int or not 0 < theirs[key] < 2**24]:
        raise ValueError(f"config.json needs a positive whole number for {', '.join(bad)}")
    supported = _SUPPORTED | {"head_dim": (theirs["hidden_size"] / theirs["num_attention_heads"],)}
    found = [key for key, values in supported.items() if theirs.get(key) not in (None, *values)]
    base = theirs.get("rope_theta", 10_000)
    for key in ("rope_parameters", "rope_scaling"):  # Their names from transformers 5, and before it.
        rope = dict(theirs.get(key) or {})
        base = rope.pop("rope_theta", base)
        if any(pair not in (("rope_type", "default"), ("partial_rotary_factor", 1)) for pair in rope.items()):
            found.append(key)
    if found:
        raise ValueError("unsupported in config.json: " + "; ".join(f"{key} = {theirs[key]!r:.200}" for key in found))
    return ModelConfig(
        **{ours: theirs[key] for ours, key in _SIZES.items()},
        mixer="attention",
        kv_heads=theirs.get("num_key_value_heads"),
        mlp="swiglu",
        norm="rms",
        norm_epsilon=float(theirs.get("rms_norm_eps", 1e-6)),
        rope_base=float(base),
        tie_embeddings=theirs.get("tie_word_embeddings", False),
        mask_documents=False,  # transformers attends across the end-of-text token.
    )


def llama_params(config: ModelConfig, names: Collection[str], read: Callable[[str], np.ndarray]) -> Params:
    """From the tensors `names`, which `read` returns one at a time. Every one of them must find its place."""
    unused = {name for name in names if not name.endswith("rotary_emb.inv_freq")}  # Old files store RoPE's table.

    def take(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in unused:
            raise ValueError(f"the tensor {name} is missing")
        unused.remove(name)
        x = read(name)
        if x.shape != shape or x.dtype not in (jnp.bfloat16, np.float16, np.float32):
            raise ValueError(f"{name} is {x.dtype} {x.shape}, where 16- or 32-bit floats of {shape} are expected")
        return x.astype(np.float32)

    def convert(path: tuple[Any, ...], wanted: Any) -> np.ndarray:
        name = _TENSORS[jax.tree_util.keystr(path, simple=True, separator=".")] + ".weight"
        if "{}" not in name:
            return take(name, wanted.shape)
        return np.stack([take(name.format(i), wanted.shape[:0:-1]).T for i in range(config.layers)])

    if config.layers > len(names):
        raise ValueError(f"config.json has {config.layers} layers, but there are only {len(names)} tensors")
    params = jax.tree.map_with_path(convert, LanguageModel.abstract(config).params())
    table = params["embedding"]
    if "lm_head.weight" in unused and not np.array_equal(take("lm_head.weight", table.shape), table):
        raise ValueError("tie_word_embeddings is set, but lm_head.weight differs from the embedding")
    if unused:
        raise ValueError(f"{len(unused)} tensors have no place in this model, such as {', '.join(sorted(unused)[:3])}")
    return params
