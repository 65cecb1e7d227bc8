"""What the trainer sees: one corpus, whatever it is made of."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cubit_jax.config.data import DataConfig, Source
from cubit_jax.data import split
from cubit_jax.data.batches import Batch, store_batches
from cubit_jax.data.cache import cached_store, way_on
from cubit_jax.data.contents import Contents, read_contents
from cubit_jax.data.documents import BadInput, Skips, documents, nothing_in
from cubit_jax.data.files import find
from cubit_jax.data.generated import Generated
from cubit_jax.data.options import check_options
from cubit_jax.data.pieces import bundles, split_lazily
from cubit_jax.data.prepare import WORK, Recipe
from cubit_jax.data.rules import CURRENT, Rules, recorded_rules
from cubit_jax.data.sample import Streamed
from cubit_jax.data.store import Store, open_store, read_manifest
from cubit_jax.data.stream import stream_batches
from cubit_jax.data.summary import describe_files, describe_splits
from cubit_jax.data.token_files import open_token_files
from cubit_jax.data.tokenizer import Tokenizer, digest, load_tokenizer
from cubit_jax.util.errors import UserError
from cubit_jax.util.progress import say

HUB_FINGERPRINTS = {"openai-community/gpt2": "f74a5db6cc853b5eb8dbdf6c"}  # Of the tokenizers that presets name.


@dataclass(frozen=True)
class Corpus:
    config: DataConfig
    tokenizer: Tokenizer
    parts: dict[str, Any]  # All of them a Store, or all Streamed, or one Generated.
    weights: list[float]
    tokens: int | None  # For training. Unknown for a stream.
    contents: dict[str, Contents | None]  # A store has none.
    rules: Rules

    @property
    def fingerprint(self) -> str:
        shares = [round(weight / sum(self.weights), 12) for weight in self.weights]
        return digest([part.fingerprint for part in self.parts.values()], shares)

    @property
    def facts(self) -> dict[str, Any]:
        """What a run records, and gives to `open_corpus` when it resumes."""
        return {"corpus": self.fingerprint, "rules": asdict(self.rules)}

    def describe(self, steps: int) -> str:
        """What was read, and how often a run of this length sees each corpus."""
        if self.config.probe:
            return self.parts["validation"].describe()
        lines, tokens = [], steps * self.config.batch_size * self.config.seq_len
        for name, source in self.config.sources().items():
            lines += describe_files(source.label, self.contents[name])
            lines += describe_splits(self.parts[name], self.contents[name], tokens * source.weight / sum(self.weights))
        return "\n".join(lines)

    def validation(self) -> dict[str, np.ndarray]:
        """The token stream of each corpus that has validation documents."""
        streams = {name: part.validation(self.config.validation_tokens + 1) for name, part in self.parts.items()}
        return {name: tokens for name, tokens in streams.items() if len(tokens) > 1}

    def batches(
        self, seed: int, step: int, rows: Sequence[int], cursors: np.ndarray | None = None
    ) -> Generator[Batch, None, None]:
        """These rows of each batch after `step` finished ones. A stream needs every row's cursor from that step."""
        parts, length, size = list(self.parts.values()), self.config.seq_len, self.config.batch_size
        if self.config.probe:
            return parts[0].batches(int(seed), int(step), rows)
        if self.tokens is None:
            return stream_batches(parts, self.weights, length, size, int(seed), int(step), rows, cursors)
        if short := [store for store in parts if store.tokens <= length]:
            raise UserError(
                f"{short[0].label} has {short[0].tokens:,} training tokens, too few for one sequence of {length:,}. "
                "Add text or lower data.seq_len."
            )
        return store_batches(parts, self.weights, length, size, int(seed), int(step), rows)


def corpus_tokenizer(config: DataConfig, stores: Iterable[Store | None] | None = None) -> Tokenizer:
    """That of a store in `data.path`, unless `data.tokenizer` may name another. A store's needs no network."""
    if config.probe:
        return load_tokenizer("bytes")
    for store in filter(None, stores or map(_existing_store, config.sources().values())):
        if "tokenizer" not in config.model_fields_set or config.tokenizer == store.manifest.get("tokenizer_name"):
            return store.tokenizer
        if known := HUB_FINGERPRINTS.get(config.tokenizer):
            return _made_with(store, known).tokenizer
    return load_tokenizer(config.tokenizer)


def open_corpus(config: DataConfig, hosts: int = 1, facts: dict[str, Any] | None = None) -> Corpus:
    """Opens stores and token files as they are. Other sources are streamed, or prepared once into the cache.

    A run that resumes gives the `Corpus.facts` that it recorded, so that its sources are read as they were then.
    """
    if config.probe:
        if config.tokenizer != "bytes":
            raise UserError("a probe has tokens of its own. Set data.tokenizer=bytes")
        parts = {"validation": Generated(config.probe, config.seq_len)}
        return Corpus(config, corpus_tokenizer(config), parts, [1], None, {}, CURRENT)
    if facts is None:
        return _open(config, hosts, CURRENT, is_new=True)
    rules = recorded_rules(facts)
    try:
        corpus = _open(config, hosts, rules, is_new=False)
    except BadInput as error:
        raise error if rules == CURRENT else UserError(f"{error}\n{way_on(config)}") from None
    if rules != CURRENT and corpus.fingerprint != facts["corpus"] and any(corpus.contents.values()):
        say(way_on(config))
    return corpus


def _open(config: DataConfig, hosts: int, rules: Rules, is_new: bool) -> Corpus:
    sources = config.sources()
    stores = {name: _existing_store(source) for name, source in sources.items()}
    tokenizer = corpus_tokenizer(config, stores.values())
    parts: dict[str, Any] = {}
    contents: dict[str, Contents | None] = {}
    for name, source in sources.items():
        found = stores[name] or read_contents(source, rules)
        if is_new:
            check_options(source, found, config if isinstance(config.path, dict) else None)
        contents[name] = found if isinstance(found, Contents) else None
        if isinstance(found, Store):
            parts[name] = _made_with(found, tokenizer.fingerprint)
            found.check_if_small()
        elif found.tokenized:
            parts[name] = open_token_files(source.label, found, tokenizer, source.validation_fraction, rules)
        elif config.stream:
            parts[name] = Streamed(source, found, tokenizer, config.streams, rules)
        else:
            parts[name] = cached_store(Recipe(source, found, tokenizer, rules), config.tokenizer, hosts)
    stored = [part.tokens for part in parts.values() if isinstance(part, Store)]
    if 0 < len(stored) < len(parts):
        raise UserError("A streamed mixture cannot include tokenized corpora. Give their text, or drop data.stream.")
    weights = [source.weight for source in sources.values()]
    return Corpus(config, tokenizer, parts, weights, sum(stored) if stored else None, contents, rules)


def read_tokens(
    path: str, tokenizer: Tokenizer, config: DataConfig, limit: int | None = None, text_field: str | None = None
) -> np.ndarray:
    """The token stream of a whole source or store, in order, or its first `limit` tokens."""
    source = Source(path=path, text_field=text_field or config.text_field, skip_bad=config.skip_bad)
    found = _existing_store(source) or read_contents(source, CURRENT, splits=False)
    if text_field:
        check_options(source, found)
    if isinstance(found, Contents):
        if not found.tokenized:
            return _encode(source, found, tokenizer, limit)
        found = open_token_files(path, found, tokenizer, 0, CURRENT)
    return _made_with(found, tokenizer.fingerprint).read(0, found.total if limit is None else min(limit, found.total))


def _encode(source: Source, contents: Contents, tokenizer: Tokenizer, limit: int | None) -> np.ndarray:
    parts, total, skips = [], 0, Skips()
    found = filter(skips.keep, (x for piece in split_lazily(contents.files) for x in documents(piece, source)))
    for bundle in bundles(found, lambda document: document.size + 1, min(2**20, limit or 2**20)):
        texts = [document.text for document in bundle]
        if limit is None:
            rows = tokenizer.encode_documents(texts)
        else:  # Only a bundle's last document can be long. If it is cut, its closing lies beyond the limit.
            last = np.append(tokenizer.encode_start(texts[-1], limit - total), np.array(tokenizer.closing, np.int32))
            rows = [*tokenizer.encode_documents(texts[:-1]), last]
        parts.append(split.join(rows, tokenizer.eot))
        total += len(parts[-1])
        if limit is not None and total >= limit:
            break
    skips.report()
    if not parts:
        raise nothing_in(source)
    return np.concatenate(parts)[:limit]


def _existing_store(source: Source) -> Store | None:
    for path in source.paths:
        if path.startswith("probe://"):
            raise UserError(f"{path} is a probe, which cannot be mixed with other corpora or read as text.")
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
