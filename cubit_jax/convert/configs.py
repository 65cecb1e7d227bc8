"""A config.json of transformers as a model's config, and back. Whatever would compute differently is refused."""

from dataclasses import asdict, fields
from typing import Any, NamedTuple

from cubit_jax.config.model import ModelConfig
from cubit_jax.config.plugins import BUILT_IN
from cubit_jax.config.rope import RopeScaling, frequencies
from cubit_jax.config.schema import portable_model, validate

VERSION = 1  # Of the model type `cubit`.


class Family(NamedTuple):
    ours: dict[str, Any]  # How it differs from Llama.
    defaults: dict[str, Any]  # Of the keys that config.json leaves out, where they are not Llama's.


_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 28}
_LONG = {"max_position_embeddings": 32768}
FAMILIES = {
    "llama": Family({}, {}),
    "mistral": Family({}, {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072}),
    "qwen2": Family({"qkv_bias": True}, _QWEN | _LONG),
    "qwen3": Family({"qk_norm": True}, _QWEN | _LONG | {"head_dim": 128}),
}
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000, "tie_word_embeddings": False, "max_position_embeddings": 2048}
_SIZES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
}
_LLAMA = {"mixer": "attention", "mlp": "swiglu", "norm": "rms"}
_NOT_IN_LLAMA = {"window": None, "positions": "rope", "qk_norm": False, "qkv_bias": False}
_SUPPORTED: dict[str, tuple[Any, ...]] = {  # Each may also be absent or null.
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "use_mrope": (False,),
    "dual_chunk_attention_config": (),
    "quantization_config": (),
    "auto_map": (),
}
_HARMLESS_ROPE = ("partial_rotary_factor", 1), ("truncate", True), ("finetuned", True), ("finetuned", False)
_MOST_LAYERS = 10_000


def ours(given: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The `model` section and the length, from the content of config.json. A ValueError names what is not supported."""
    if given.get("model_type") == "cubit":
        return _exported(given), given.get("max_position_embeddings")
    if not (family := FAMILIES.get(str(given.get("model_type")))):
        raise ValueError(f"model_type is {given.get('model_type')!r}, and not one of {', '.join(FAMILIES)} and cubit")
    theirs = _DEFAULTS | family.defaults | given
    if bad := [key for key in _SIZES.values() if type(theirs.get(key)) is not int or not 0 < theirs[key] < 2**24]:
        raise ValueError(f"config.json needs a positive whole number for {', '.join(bad)}")
    supported = _SUPPORTED | ({} if "sliding_window" in family.defaults else {"sliding_window": ()})
    if found := [key for key, values in supported.items() if theirs.get(key) not in (None, *values)]:
        raise _unsupported({key: theirs[key] for key in found})
    head_size = theirs.get("head_dim")
    model: dict[str, Any] = {key: theirs[name] for key, name in _SIZES.items()} | _LLAMA | family.ours | _rope(theirs)
    model |= {
        "kv_heads": theirs.get("num_key_value_heads"),
        "head_size": None if head_size == model["width"] / model["heads"] else head_size,
        "window": _windows(theirs) if "sliding_window" in family.defaults else None,
        "norm_epsilon": theirs["rms_norm_eps"],
        "tie_embeddings": theirs["tie_word_embeddings"],
        "mask_documents": theirs.get("mask_documents", False),  # transformers attends across the end-of-text token.
    }
    return model, theirs["max_position_embeddings"]


def _unsupported(keys: dict[str, Any]) -> ValueError:
    return ValueError("unsupported in config.json: " + "; ".join(f"{key} = {x!r:.200}" for key, x in keys.items()))


def _exported(given: dict[str, Any]) -> dict[str, Any]:
    if given.get("format_version") != VERSION:
        raise ValueError("its config.json is from a newer cubit-jax, or from another program: upgrade")
    if others := set(validate({"model": given.get("cubit")}).model.mixers) - set(BUILT_IN):
        raise ValueError(f"the mixer {min(others)} is not built in")
    return given["cubit"]


def _rope(theirs: dict[str, Any]) -> dict[str, Any]:
    name = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"  # The second is from transformers 5.
    given = dict(theirs.get(name) or {})
    rope = {key: x for key, x in given.items() if x is not None and (key, x) not in _HARMLESS_ROPE}
    base, kind = rope.pop("rope_theta", theirs["rope_theta"]), rope.pop("rope_type", rope.pop("type", "default"))
    if kind == "default" and not rope:
        return {"rope_base": base}
    if (
        kind not in ("linear", "yarn", "llama3")
        or "factor" not in rope
        or rope.keys() - {x.name for x in fields(RopeScaling)}
    ):
        raise _unsupported({name: given})
    if kind != "linear":
        rope.setdefault("original_max_position_embeddings", theirs["max_position_embeddings"])
    return {"rope_base": base, "rope_scaling": {"type": kind, **rope}}


def _windows(theirs: dict[str, Any]) -> list[int | None]:
    if (layers := theirs["num_hidden_layers"]) > _MOST_LAYERS:
        raise _unsupported({"num_hidden_layers": layers})
    window = theirs["sliding_window"] if theirs.get("use_sliding_window", True) else None
    first = theirs.get("max_window_layers", 0)
    kinds = theirs.get("layer_types") or ["full_attention" if i < first else "sliding_attention" for i in range(layers)]
    if len(kinds) != layers or set(kinds) - {"full_attention", "sliding_attention"}:
        raise _unsupported({"layer_types": kinds})
    return [window if kind == "sliding_attention" else None for kind in kinds]


def is_llama(config: ModelConfig) -> bool:
    wanted = _LLAMA | _NOT_IN_LLAMA
    return all(getattr(config, key) == x for key, x in wanted.items()) and config.width % config.heads == 0


def theirs(config: ModelConfig, length: int) -> dict[str, Any]:
    """The content of config.json, but for the tokenizer's ids and the type of the weights."""
    common = {name: getattr(config, key) for key, name in _SIZES.items()} | {
        "intermediate_size": config.hidden,
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": length,
        "tie_word_embeddings": config.tie_embeddings,
    }
    return common | (_as_llama(config) if is_llama(config) else _as_cubit(config))


def _as_llama(config: ModelConfig) -> dict[str, Any]:
    scaling = None
    if config.rope_scaling:
        given, kind = asdict(config.rope_scaling), config.rope_scaling.type
        own = {
            "yarn": ("beta_fast", "beta_slow", "attention_factor"),
            "llama3": ("low_freq_factor", "high_freq_factor"),
        }
        keys = ("factor", "original_max_position_embeddings", *own[kind]) if kind in own else ("factor",)
        scaling = {"rope_type": kind} | {key: given[key] for key in keys if given[key] is not None}
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_epsilon,
        "rope_theta": config.rope_base,  # transformers 4 and 5 both read these two.
        "rope_scaling": scaling,
        "mask_documents": config.mask_documents,  # Only `cubit import` reads this.
    }


def _as_cubit(config: ModelConfig) -> dict[str, Any]:
    speeds = frequencies(config.head_dim, config.rope_base, config.rope_scaling)
    return {
        "model_type": "cubit",
        "format_version": VERSION,
        "architectures": ["CubitForCausalLM"],
        "auto_map": {
            "AutoConfig": "modeling_cubit.CubitConfig",
            "AutoModelForCausalLM": "modeling_cubit.CubitForCausalLM",
        },
        "cubit": portable_model(config),
        "mixers": [layer.mixer for layer in config.each_layer],
        "windows": [layer.window for layer in config.each_layer],
        "rope_frequencies": (speeds * (config.positions == "rope")).tolist(),
        "rope_gain": config.rope_scaling.gain if config.rope_scaling else 1,
    }
