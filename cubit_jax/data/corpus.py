"""What the trainer sees: one corpus, whatever it is made of."""

import shlex
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cubit_jax.config.data import DataConfig, Reading, Source
from cubit_jax.data import split
from cubit_jax.data.batches import Batch, store_batches
from cubit_jax.data.files import File, find
from cubit_jax.data.prepare import WORK, identity, locked, prepare
from cubit_jax.data.sources import Skips, bundles, documents, nothing_in, source_files, split_files
from cubit_jax.data.store import Store, are_token_files, open_store, open_token_files, read_manifest
from cubit_jax.data.stream import Streamed, stream_batches
from cubit_jax.data.tokenizer import Tokenizer, digest, load_tokenizer
from cubit_jax.util.errors import UserError
from cubit_jax.util.paths import cache_folder
from cubit_jax.util.progress import say

PREPARE_UNASKED = 10**9  # Bytes. A larger source is not prepared while other hosts wait, nor fetched into the cache.
HUB_FINGERPRINTS = {"openai-community/gpt2": "f74a5db6cc853b5eb8dbdf6c"}  # Of the tokenizers that presets name.


@dataclass(frozen=True)
class Corpus:
    config: DataConfig
    tokenizer: Tokenizer
    parts: dict[str, Any]  # All of them a Store, or all Streamed.
    weights: list[float]
    tokens: int | None  # For training. Unknown for a stream.

    @property
    def fingerprint(self) -> str:
        shares = [round(weight / sum(self.weights), 12) for weight in self.weights]
        return digest([part.fingerprint for part in self.parts.values()], shares)

    def validation(self) -> dict[str, np.ndarray]:
        """The token stream of each corpus that has validation documents."""
        streams = {name: part.validation(self.config.validation_tokens + 1) for name, part in self.parts.items()}
        return {name: tokens for name, tokens in streams.items() if len(tokens) > 1}

    def batches(
        self,
        seed: int,
        step: int,
        rows: Sequence[int],
        cursors: np.ndarray | None = None,
        interrupted: Callable[[], Any] = lambda: False,
    ) -> Generator[Batch, None, None]:
        """These rows of each batch after `step` finished ones. A stream needs every row's cursor from that step.

        A wait for data that lasts raises `PassingError`, and does so within seconds once `interrupted()` is true.
        """
        parts, length, size = list(self.parts.values()), self.config.seq_len, self.config.batch_size
        if self.tokens is None:
            return stream_batches(parts, self.weights, length, size, int(seed), int(step), rows, cursors, interrupted)
        if short := [store for store in parts if store.tokens <= length]:
            raise UserError(
                f"{short[0].label} has {short[0].tokens:,} training tokens, too few for one sequence of {length:,}. "
                "Add text or lower data.seq_len."
            )
        return store_batches(parts, self.weights, length, size, int(seed), int(step), rows, interrupted)


def corpus_tokenizer(config: DataConfig, stores: Iterable[Store | None] | None = None) -> Tokenizer:
    """That of a store in `data.path`, unless `data.tokenizer` may name another. A store's needs no network."""
    for store in filter(None, stores or map(_existing_store, config.sources().values())):
        if "tokenizer" not in config.model_fields_set or config.tokenizer == store.manifest.get("tokenizer_name"):
            return store.tokenizer
        if known := HUB_FINGERPRINTS.get(config.tokenizer):
            return _made_with(store, known).tokenizer
    return load_tokenizer(config.tokenizer)


def open_corpus(config: DataConfig, hosts: int = 1) -> Corpus:
    """Opens stores and token files as they are. Other sources are streamed, or prepared once into the cache."""
    sources = config.sources()
    stores = {name: _existing_store(source) for name, source in sources.items()}
    tokenizer = corpus_tokenizer(config, stores.values())
    parts: dict[str, Any] = {}
    for name, source in sources.items():
        if store := stores[name]:
            parts[name] = _made_with(store, tokenizer.fingerprint)
        elif are_token_files(files := source_files(source)):
            parts[name] = open_token_files(source.label, files, tokenizer, source.validation_fraction)
        elif config.stream:
            parts[name] = Streamed(source, split_files(files), tokenizer, config.streams)
        else:
            parts[name] = _cached_store(source, files, tokenizer, config.tokenizer, hosts)
        if source.validation_fraction and not len(parts[name].held):
            say(f"{source.label} has no documents to spare for validation, so it gets no validation loss.")
    stored = [part.tokens for part in parts.values() if isinstance(part, Store)]
    if 0 < len(stored) < len(parts):
        raise UserError("A streamed mixture cannot include tokenized corpora. Give their text, or drop data.stream.")
    weights = [source.weight for source in sources.values()]
    return Corpus(config, tokenizer, parts, weights, sum(stored) if stored else None)


def read_tokens(path: str, tokenizer: Tokenizer, config: DataConfig, limit: int | None = None) -> np.ndarray:
    """The token stream of a whole source or store, in order, or its first `limit` tokens."""
    source = Source(path=path, text_field=config.text_field, skip_bad=config.skip_bad)
    store = _existing_store(source)
    if store is None and are_token_files(files := source_files(source)):
        store = open_token_files(path, files, tokenizer, 0)
    if store:
        return _made_with(store, tokenizer.fingerprint).read(
            0, store.total if limit is None else min(limit, store.total)
        )
    parts, total, skips = [], 0, Skips()
    found = (document for piece in split_files(files) for document in documents(piece, source) if skips.keep(document))
    for bundle in bundles(found, lambda document: document.size, min(2**20, limit or 2**20)):
        parts.append(split.join(tokenizer.encode([document.text for document in bundle]), tokenizer.eot))
        total += len(parts[-1])
        if limit is not None and total >= limit:
            break
    skips.report()
    if not parts:
        raise nothing_in(source)
    return np.concatenate(parts)[:limit]


def _existing_store(source: Source) -> Store | None:
    for path in source.paths:
        if "://" not in path and find(f"{path}/{WORK}/settings") and not read_manifest(path):
            raise UserError(f"{path} is only partly prepared. Run the same `cubit prepare` again to finish it.")
    if len(source.paths) == 1:
        return open_store(source.paths[0])
    if stores := [path for path in source.paths if read_manifest(path)]:
        raise UserError(f"{stores[0]} is a token store, which cannot be one of a list. Name it in a mixture.")
    return None


def _made_with(store: Store, fingerprint: str) -> Store:
    if store.tokenizer.fingerprint != fingerprint:
        raise UserError(
            f"{store.label} was made with another tokenizer than this run's, one of {store.tokenizer.vocab_size:,} "
            f"tokens. Prepare it again with the run's, or train with data.tokenizer={store.label}."
        )
    return store


def _cached_store(source: Source, files: list[File], tokenizer: Tokenizer, name: str, hosts: int) -> Store:
    folder = cache_folder() / "stores" / identity(source, files, tokenizer)
    size = sum(file.size for file in files if hosts > 1 or not file.local)
    if size > PREPARE_UNASKED and (hosts > 1 or not read_manifest(str(folder))):
        command = ["cubit", "prepare", *source.paths, "--out", "STORE", "--tokenizer", name]
        for key, value in source.model_dump(include=set(Reading.model_fields), exclude_defaults=True).items():
            command += [f"--{key.replace('_', '-')}", str(value)][: 1 if value is True else 2]
        raise UserError(
            f"{source.label} is {size / 1e9:.1f} GB, too much to prepare unasked. Set data.stream=true, or run\n"
            f"  {shlex.join(command)}\nand then train with data.path=STORE."
        )
    if not read_manifest(str(folder)):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(".lock")):
            say(f"Preparing {source.label} into {folder}.")
            prepare(source, folder, tokenizer)
    store = open_store(str(folder))
    assert store is not None
    store.label = source.label
    return store
