"""Runs and stores of the first release, which recorded no rules. The digests come from that release's code."""

import json
import struct

import numpy as np
import pytest

from cubit_jax.cli import main
from cubit_jax.config.data import Source
from cubit_jax.data.contents import read_contents
from cubit_jax.data.prepare import Recipe, build
from cubit_jax.data.rules import UNRECORDED
from cubit_jax.data.tokenizer import digest, load_tokenizer
from cubit_jax.util.errors import UserError

KNOWN = [
    ("splits", True, "44f53f538a8c02adc9b378fd", "6c0f0a9cdcabd9ad09ad9d3a"),
    ("splits", False, "dc0f5b1eb0134bf5b48f4eaa", "a52ada3043b141702152b7ab"),
    ("books", True, "438f533c24b86c20fdeed224", "1e0a90634b1a82f75e9cb633"),
    ("books", False, "c12c489a957533d69adda25d", "5e5158dffe641cc25c56e369"),
    ("llmc.bin", False, "3b02e09c821e69537e5362fe", "957189d495945cedad46386c"),
]


def write_sources(kit, folder):
    for seed, name in enumerate(["train.jsonl", "valid.jsonl", "test.jsonl"]):
        kit.write(folder / "splits" / name, kit.texts(100, seed))
    (folder / "splits" / "config.yaml").write_text("It was read as text.")
    (folder / "books").mkdir()
    for index, text in enumerate(kit.texts(9, words=3000)):
        (folder / "books" / ("README.md" if index == 0 else f"{index}.txt")).write_text(text)
    tokens = np.array([token for text in kit.texts(2000) for token in (256, *text.encode())], "<u2")
    (folder / "llmc.bin").write_bytes(struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024) + tokens.tobytes())


def behaviour(kit, corpus):
    batches = [(batch.tokens.tolist(), batch.cursors.tolist()) for batch in kit.take(corpus, 40, seed=3)]
    return digest(batches, corpus.validation()["validation"].tolist())


@pytest.mark.parametrize(("name", "stream", "fingerprint", "expected"), KNOWN)
def test_a_run_keeps_its_split_its_batches_and_its_cursors(name, stream, fingerprint, expected, kit, tmp_path):
    write_sources(kit, tmp_path)
    corpus = kit.corpus(tmp_path / name, facts={"corpus": fingerprint}, stream=stream, seq_len=512)
    assert (corpus.fingerprint, behaviour(kit, corpus)) == (fingerprint, expected)
    new = kit.corpus(tmp_path / name, stream=stream)
    assert fingerprint != new.fingerprint == kit.corpus(tmp_path / name, facts=new.facts, stream=stream).fingerprint


def as_released(source, folder):
    """Builds a store with the first release's rules and manifest."""
    recipe = Recipe(source, read_contents(source, UNRECORDED), load_tokenizer("bytes"), UNRECORDED)
    build(recipe, folder)
    manifest = json.loads((folder / "store.json").read_text())
    for key in "digest", "rules", "tokenizer_name", "validation_copies":
        del manifest[key]
    del manifest["source"]["validation_path"]
    (folder / "store.json").write_text(json.dumps(manifest | {"digest": digest(manifest)}))


def test_preparing_a_released_store_again_only_checks_it(kit, tmp_path, capsys):
    write_sources(kit, tmp_path)
    as_released(Source(path=str(tmp_path / "splits")), tmp_path / "store")
    assert main(["prepare", str(tmp_path / "splits"), "--out", str(tmp_path / "store"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["documents"] == 301


def test_a_run_whose_source_now_reads_differently_is_told_how_to_go_on(kit, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUBIT_CACHE", str(tmp_path / "cache"))
    path = kit.write(tmp_path / "a.jsonl", kit.texts(50))
    as_released(Source(path=path), store := tmp_path / "cache" / "stores" / "other")
    kit.corpus(path, facts={"corpus": "another"})
    assert f"data.path={store}" in capsys.readouterr().err
    (tmp_path / "a.csv").write_text("id,body\n1,once read as prose\n")
    with pytest.raises(UserError, match=r"(?s)no column 'text'.*Finish the run with cubit-jax 0.1.0"):
        kit.corpus(tmp_path / "a.csv", facts={"corpus": "another"}, stream=True)


def test_rules_from_a_newer_version_are_refused(kit, tmp_path):
    facts = kit.corpus(path := kit.write(tmp_path / "a.jsonl", kit.texts(50))).facts
    with pytest.raises(UserError, match="newer cubit-jax"):
        kit.corpus(path, facts=facts | {"rules": facts["rules"] | {"version": 2}})
