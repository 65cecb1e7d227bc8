"""The stores that training prepares by itself."""

import shlex
from contextlib import suppress

from cubit_jax.config.data import DataConfig, Reading, Source
from cubit_jax.data.prepare import Recipe, build, locked
from cubit_jax.data.store import Store, open_store, read_manifest
from cubit_jax.util.errors import DamageError, UserError
from cubit_jax.util.paths import cache_folder
from cubit_jax.util.progress import say

PREPARE_UNASKED = 10**9  # Bytes. A larger source is not prepared while other hosts wait, nor fetched into the cache.


def cached_store(recipe: Recipe, tokenizer_name: str, hosts: int) -> Store:
    folder, source = cache_folder() / "stores" / recipe.identity, recipe.source
    size = sum(file.size for file in recipe.contents.files if hosts > 1 or not file.local)
    if size > PREPARE_UNASKED and (hosts > 1 or not read_manifest(str(folder))):
        raise UserError(
            f"{source.label} is {size / 1e9:.1f} GB, too much to prepare unasked. Set data.stream=true, or run\n"
            f"  {_command(source, tokenizer_name)}\nand then train with data.path=STORE."
        )
    if not read_manifest(str(folder)):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(".lock")):
            if not read_manifest(str(folder)):
                say(f"Preparing {source.label} into {folder}.")
                build(recipe, folder)
    store = open_store(str(folder))
    assert store is not None
    store.check_if_small()
    store.label = source.label
    return store


def way_on(config: DataConfig) -> str:
    """How to resume a run of version 0.1.0 whose sources no longer read as they did."""
    lines = ["cubit-jax 0.1.0 began this run, and read some files differently. If the corpus is unchanged:"]
    if config.stream:
        lines.append("- Finish the run with cubit-jax 0.1.0.")
    for name, source in () if config.stream else config.sources().items():
        key = f"data.path.{name}.path" if isinstance(config.path, dict) else "data.path"
        lines += [f"- Resume from the store that it cached, with {key}={folder}" for folder in _unrecorded(source)]
        lines.append(f"- With 0.1.0, run `{_command(source, config.tokenizer)}`. Then resume with {key}=STORE.")
    return "\n".join([*lines, "- Or start a new run from its weights, with train.init_from."])


def _unrecorded(source: Source) -> list[str]:
    """The cached stores that version 0.1.0 made from this source."""
    found, settings = [], source.model_dump(exclude={"weight", "validation_path"})
    for path in sorted(cache_folder().glob("stores/*/store.json")):
        with suppress(UserError, DamageError):
            if (manifest := read_manifest(str(path.parent))) and manifest["source"] == settings:
                found.append(str(path.parent))
    return found


def _command(source: Source, tokenizer_name: str) -> str:
    words = ["cubit", "prepare", *source.paths, "--out", "STORE", "--tokenizer", tokenizer_name]
    for key, value in source.model_dump(include=set(Reading.model_fields), exclude_defaults=True).items():
        for each in value if isinstance(value, list) else [value]:
            flag = f"--{key.replace('_', '-')}"
            words += [flag] if each is True else [flag, str(each)]
    return shlex.join(words)
