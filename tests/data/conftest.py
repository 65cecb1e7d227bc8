import gzip
import json
import random
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cubit_jax.config.data import DataConfig
from cubit_jax.data.archives import zstd
from cubit_jax.data.corpus import open_corpus, read_tokens
from cubit_jax.data.rules import CURRENT
from cubit_jax.data.tokenizer import load_tokenizer
from tests import vocabularies


def texts(count, seed=0, words=30):
    """Distinct documents of uneven length."""
    rng = random.Random(seed)
    vocabulary = ["kernel", "ridge", "solve", "the", "of", "naïve", "核", "it's", "42", "\n", "end."]
    return [f"<{seed}:{i}> " + " ".join(rng.choices(vocabulary, k=rng.randint(1, 2 * words))) for i in range(count)]


def write(path, records, group=25):
    """Records, or texts, in the format that the name says."""
    records = [{"text": record} if isinstance(record, str) else record for record in records]
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=group)
    else:
        data = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
        path.write_bytes({".gz": gzip.compress, ".zst": zstd.compress}.get(path.suffix.lower(), bytes)(data))
    return str(path)


def documents(tokens):
    """The documents of a stream of byte tokens."""
    parts = np.split(tokens, np.flatnonzero(tokens == 256))[1:]
    return [part[1:].astype(np.uint8).tobytes().decode(errors="replace") for part in parts]


def read(path, **keys):
    return documents(read_tokens(str(path), load_tokenizer("bytes"), DataConfig(**keys), None))


def corpus(path, hosts=1, facts=None, **keys):
    keys = {"path": path if isinstance(path, dict | list) else str(path), "seq_len": 16, "batch_size": 8} | keys
    return open_corpus(DataConfig.model_validate_json(json.dumps(keys)), hosts, facts)


def take(corpus, steps, seed=0, step=0, rows=None, cursors=None):
    rows = range(corpus.config.batch_size) if rows is None else rows
    with closing(corpus.batches(seed, step, rows, cursors)) as batches:
        return list(islice(batches, steps))


def tokens(*args, **keys):
    return np.stack([batch.tokens for batch in take(*args, **keys)])


def windows(array):
    return Counter(row.tobytes() for row in array.reshape(-1, array.shape[-1]))


@pytest.fixture(scope="session")
def kit():
    functions = texts, write, documents, read, corpus, take, tokens, windows
    return SimpleNamespace(**{function.__name__: function for function in functions})


@pytest.fixture(scope="session")
def bpe(tmp_path_factory):
    """The path of a small tokenizer built as GPT-2's is."""
    return vocabularies.save(vocabularies.byte_level(), tmp_path_factory.mktemp("bpe"))


@pytest.fixture
def rules(monkeypatch):
    """Changes the rules that a new run takes."""
    return lambda **changes: monkeypatch.setattr("cubit_jax.data.corpus.CURRENT", replace(CURRENT, **changes))


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("cubit_jax.data.prepare.JOB_BYTES", 20_000)
    monkeypatch.setattr("cubit_jax.data.prepare.BUNDLE_BYTES", 3_000)
    monkeypatch.setattr("cubit_jax.data.stream.BUNDLE_BYTES", 2_000)
    monkeypatch.setattr("cubit_jax.data.pieces.PIECE_BYTES", 5_000)
