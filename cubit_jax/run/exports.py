"""An export: one checkpoint's weights as safetensors, with the model's config and its tokenizer."""

import hashlib
import json
from typing import Any

import jax
import numpy as np
from etils import epath
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from cubit_jax.config.plugins import modules_of
from cubit_jax.config.schema import Config, portable_model, validate
from cubit_jax.data.tokenizer import Tokenizer, load_tokenizer
from cubit_jax.model.language_model import Params
from cubit_jax.run.files import read_object, write_whole
from cubit_jax.util.errors import DamageError, UserError

FORMAT, VERSION = "cubit-jax", 1


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def description(folder: epath.Path) -> dict[str, Any] | None:
    """The contents of config.json, if `folder` is an export."""
    found = read_object(folder / "config.json")
    if found.get("format") != FORMAT:
        return None
    if found.get("version") != VERSION or not isinstance(found.get("step"), int):
        raise UserError(f"{folder}/config.json is damaged, or from a newer cubit-jax: restore it, or upgrade")
    return found


def check_free(folder: epath.Path) -> None:
    if folder.exists() and not description(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is neither an empty folder nor an earlier export. Choose another --out")


def write(folder: epath.Path, params: Params, config: Config, tokenizer: Tokenizer, step: int) -> None:
    """Of the config, only what a reader needs: it names no path, and nothing of the training hardware."""
    content = safetensors.save({_name(path): np.ascontiguousarray(x) for path, x in jax.tree.leaves_with_path(params)})
    wanted: Any = {"data": {"seq_len", "text_field"}, "train": {"dtype"}}
    sections = {"model": portable_model(config.model)} | config.model_dump(mode="json", include=wanted)
    facts = {"step": step, "sha256": hashlib.sha256(content).hexdigest(), "tokenizer": tokenizer.fingerprint}
    facts["starts_prompts"] = tokenizer.starts_prompts
    if plugin := modules_of(config.model.mixers):
        facts["plugin"] = plugin
    folder.mkdir(parents=True, exist_ok=True)
    # First, so that an interrupted export is known as ours, and as incomplete.
    write_whole(folder / "config.json", json.dumps({"format": FORMAT, "version": VERSION} | facts | sections, indent=2))
    tokenizer.save(folder)
    write_whole(folder / "model.safetensors", content)


def read_config(described: dict[str, Any]) -> Config:
    config = validate({key: described.get(key, {}) for key in ("model", "data", "train")})
    if not config.model.vocab_size:
        raise UserError("the export's config.json lacks model.vocab_size: export it again")
    return config


def read(folder: epath.Path, described: dict[str, Any], shapes: Params) -> tuple[Params, Tokenizer]:
    """The weights, laid out as `shapes` asks, and the tokenizer."""
    tokenizer = load_tokenizer(str(folder))
    tokenizer.starts_prompts = described.get("starts_prompts", False)
    try:
        content = (folder / "model.safetensors").read_bytes()
        found = {"sha256": hashlib.sha256(content).hexdigest(), "tokenizer": tokenizer.fingerprint}
        if changed := [key for key, value in found.items() if described.get(key, value) != value]:
            raise ValueError(f"the {changed[0]} in config.json does not match the files")
        tensors = safetensors.load(content)
        wanted = {_name(path): x.shape for path, x in jax.tree.leaves_with_path(shapes)}
        if misfits := set(wanted.items()) ^ {(name, x.shape) for name, x in tensors.items()}:
            raise ValueError(f"the tensor {min(misfits)[0]} does not fit the model in config.json")
    except (FileNotFoundError, SafetensorError, ValueError) as error:
        raise DamageError(f"the export {folder} is damaged or incomplete: {error}.") from None

    def put(path: tuple[Any, ...], x: Any) -> jax.Array:
        return jax.make_array_from_callback(x.shape, x.sharding, tensors.pop(_name(path)).astype(x.dtype).__getitem__)

    return jax.tree.map_with_path(put, shapes), tokenizer
