"""Writes a folder that transformers loads, with neither JAX nor this package installed."""

import json
from collections.abc import Iterable, Iterator
from importlib.resources import files
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath
from safetensors import numpy as safetensors

from cubit_jax.config.plugins import BUILT_IN
from cubit_jax.convert import configs, tensors, vocabulary
from cubit_jax.convert.card import card
from cubit_jax.run import weights
from cubit_jax.run.files import resolve, write_whole
from cubit_jax.util.errors import UserError

SHARD_BYTES = 10**9  # A shard is copied as it is written, so this bounds the memory beyond the weights'.
CODE = "modeling_cubit.py"


def export(path: str, out: str, step: int | None = None, dtype: str = "float32") -> weights.Trained:
    """`out` is new or empty. An earlier export may have been edited or trained further, so it is never replaced."""
    folder = resolve(out)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Choose another --out, or delete it")
    if plugins := [name for name in weights.read_config(path).model.mixers if name not in BUILT_IN]:
        raise UserError(f"the mixer {plugins[0]!r} is a plug-in, which has no PyTorch form. Leave out --format")
    trained = weights.load(path, step, weights.one_device())
    tokenizer, model = trained.tokenizer, trained.config.model
    if tokenizer.definition.get("version", "1.0") != "1.0":
        raise UserError(
            "this model's tokenizer.json is in the format of tokenizers 1.0, which transformers cannot read"
        )
    ids = {"bos_token_id": tokenizer.eot, "eos_token_id": tokenizer.end_id, "pad_token_id": tokenizer.end_id}
    folder.mkdir(parents=True, exist_ok=True)
    _write_weights(folder, trained, jnp.dtype(dtype))
    if not configs.is_llama(model):
        write_whole(folder / CODE, files("cubit_jax.convert").joinpath(CODE).read_bytes())
    write_whole(folder / "README.md", card(resolve(path), trained, dtype))
    spare = list(range(tokenizer.vocab_size, model.vocab_size or 0))  # Rows of the embedding that are no token.
    contents = vocabulary.theirs(tokenizer) | {
        "generation_config.json": ids | ({"suppress_tokens": spare} if spare else {})
    }
    del ids["pad_token_id"]  # In config.json it would freeze that token's embedding.
    # Last, so that an interrupted export does not load.
    contents["config.json"] = configs.theirs(model, trained.config.data.seq_len) | ids | {"dtype": dtype}
    for name, content in contents.items():
        write_whole(folder / name, json.dumps(content, ensure_ascii=False, indent=2))
    return trained


def _shards(sizes: Iterable[tuple[str, int]]) -> Iterator[list[str]]:
    names, total = list[str](), 0
    for name, size in sizes:
        if names and total + size > SHARD_BYTES:
            yield names
            names, total = [], 0
        names.append(name)
        total += size
    yield names


def _write_weights(folder: epath.Path, trained: weights.Trained, dtype: Any) -> None:
    named = dict(tensors.theirs(trained.model))
    sizes = {name: x.size * dtype.itemsize for name, x in named.items()}
    shards, places = list(_shards(sizes.items())), dict[str, str]()
    for number, names in enumerate(shards, 1):
        file = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        # A logarithm keeps float32, since bfloat16 would move its value by up to 6%.
        types = {name: np.float32 if ".log_" in name else dtype for name in names}
        shard = {name: np.ascontiguousarray(named[name], types[name]) for name in names}
        write_whole(folder / file, safetensors.save(shard, {"format": "pt"}))
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        write_whole(folder / "model.safetensors.index.json", json.dumps(index, indent=2))
