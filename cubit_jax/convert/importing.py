"""Makes a run folder from a Hugging Face model, whose code is never run."""

import json
from pathlib import Path
from typing import Any

import jax
from safetensors import SafetensorError, safe_open

from cubit_jax.config.schema import validate
from cubit_jax.convert import configs, tensors, vocabulary
from cubit_jax.data.tokenizer import Tokenizer
from cubit_jax.model import from_attention
from cubit_jax.run import checkpoint
from cubit_jax.run.files import is_run, resolve, saved_steps
from cubit_jax.run.folder import Run, check_free_or_ours
from cubit_jax.util import hub
from cubit_jax.util.errors import PassingError, UserError


def import_model(source: str, run_dir: str, mixer: str | None = None) -> Run:
    """`source` is a folder or a hub name. Nothing is written until all of it has been read."""
    folder = resolve(run_dir)
    check_free_or_ours(folder)
    if saved_steps(folder) or (is_run(folder) and Run.open(folder).facts["corpus"]):
        raise UserError(f"{folder} already holds a run. Choose another --run-dir")
    if is_run(folder):
        Run.open(folder).check_starts_afresh()
    try:
        model, length = configs.ours(given := _mapping(_fetch(source, "config.json")))
        config = validate({"model": model, "data": {"tokenizer": str(folder), "seq_len": length}})
        tokenizer = _tokenizer(source, given["model_type"])
        if tokenizer.vocab_size > (config.model.vocab_size or 0):
            raise ValueError(f"the tokenizer has {tokenizer.vocab_size} tokens, more than vocab_size")
        if mixer and config.model.mixer != "attention":
            raise ValueError(f"--mixer {mixer} converts attention, and its mixer is {config.model.mixer}")
        files = {name: file for file in map(_open, _weight_files(source)) for name in file.keys()}  # noqa: SIM118
        params = tensors.ours(config.model, files, lambda name: files[name].get_tensor(name))
    except (UserError, ValueError, TypeError, RecursionError, FileNotFoundError) as error:
        raise UserError(f"cannot import {source}: {error}") from None
    if mixer == "cubit":
        config = config.model_copy(update={"model": from_attention.as_cubit(config.model)})
        params = from_attention.converted(params, config.model)
    folder.mkdir(parents=True, exist_ok=True)
    run = Run.create(folder, config, tokenizer, sum(x.size for x in jax.tree.leaves(params)), {}, {})
    saver = checkpoint.Saver(folder, keep=1, on_saved=run.note_checkpoint)
    saver.save(0, {"params": params}, {})
    saver.close()
    return run


def _fetch(source: str, name: str, required: bool = True) -> Any:
    """The local path of one of the model's files, or None."""
    path: Path | None = Path(source).expanduser() / name
    if not Path(source).expanduser().is_dir():
        if not hub.is_hub_name(source):
            raise ValueError("it is neither a folder nor a hub name such as HuggingFaceTB/SmolLM2-135M")
        path = hub.download(source, name)
    if path and path.is_file():
        return path
    if required:
        raise ValueError(f"it has no {name}")
    return None


def _mapping(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path.name} is not a JSON object: {error}") from None


def _tokenizer(source: str, model_type: str) -> Tokenizer:
    def read(name: str) -> dict[str, Any]:
        return _mapping(path) if (path := _fetch(source, name, required=False)) else {}

    try:
        return vocabulary.ours(read, model_type)
    except (ValueError, PassingError):
        raise
    except Exception as error:  # The library raises bare exceptions.
        raise ValueError(f"its tokenizer's files are malformed ({error!r:.200})") from None


def _weight_files(source: str) -> list[Path]:
    if path := _fetch(source, "model.safetensors", required=False):
        return [path]
    if not (path := _fetch(source, "model.safetensors.index.json", required=False)):
        raise ValueError("it has no model.safetensors. Pickled weights, such as pytorch_model.bin, are never loaded")
    names = sorted(set(dict(_mapping(path).get("weight_map", {})).values()))
    if outside := [name for name in names if Path(name).name != name]:
        raise ValueError(f"{path.name} names a file in another folder: {outside[0]}")
    return [_fetch(source, name) for name in names]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(f"{path.name} is damaged ({error}): download it again") from None
