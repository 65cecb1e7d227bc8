import json
import os
import shutil
import struct
import subprocess
import sys
import time

import numpy as np
import pytest

from cubit_jax.cli import main
from cubit_jax.config.data import DataConfig
from cubit_jax.data.corpus import read_tokens
from cubit_jax.data.store import open_store
from cubit_jax.data.tokenizer import load_tokenizer
from cubit_jax.util.errors import DamageError, UserError


def prepare(source, out, *options):
    return int(main(["prepare", str(source), "--out", str(out), *options]) != 0)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def stamps(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("tokens-*")}


def splits(kit, folder):
    store = open_store(str(folder))
    return kit.documents(store.training(0, store.tokens)), kit.documents(store.validation(10**7))


@pytest.fixture
def source(kit, tmp_path, small_shards):
    for seed, name in enumerate(["a.jsonl.zst", "b.jsonl", "c.parquet"]):
        kit.write(tmp_path / "source" / name, kit.texts(400, seed))
    return tmp_path / "source"


def test_the_store_is_the_same_for_any_workers_and_hosts(source, bpe, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")  # Restores what --workers sets.
    prepare(source, tmp_path / "one", "--tokenizer", bpe, "--workers", "1", "--json")
    for host in "201":
        prepare(
            source, tmp_path / "many", "--tokenizer", bpe, "--workers", "4", "--hosts", "3", "--host", host, "--json"
        )
    results = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [result["complete"] for result in results] == [True, False, False, True]
    assert contents(tmp_path / "one") == contents(tmp_path / "many") and len(stamps(tmp_path / "one")) > 4
    stored, raw = (
        read_tokens(str(path), load_tokenizer(bpe), DataConfig(), None) for path in (tmp_path / "one", source)
    )
    np.testing.assert_array_equal(stored, raw)
    assert (results[0]["documents"], results[0]["tokens"]) == (1200, len(raw))


def test_finished_shards_outlive_a_bad_file(source, kit, tmp_path, capsys):
    (source / "d.jsonl").write_text("oops")
    out = tmp_path / "out"
    assert prepare(source, out) == 1
    assert "d.jsonl, line 1" in capsys.readouterr().err
    kept = stamps(out)
    with pytest.raises(UserError, match="partly prepared"):
        kit.corpus(out)
    assert prepare(source, out, "--text-field", "other") == 1
    kit.write(source / "d.jsonl", ["mended"])
    assert prepare(source, out) == prepare(source, tmp_path / "clean") == 0
    assert len(kept) > 4 and kept.items() <= stamps(out).items()
    assert contents(out) == contents(tmp_path / "clean")


def test_preparing_resumes_after_kill_9_inside_one_archive(kit, tmp_path):
    source, out = kit.write(tmp_path / "a.jsonl.zst", kit.texts(1500)), tmp_path / "out"
    script = (
        "import sys, cubit_jax.cli as c, cubit_jax.data.prepare as p; p.JOB_BYTES = p.BUNDLE_BYTES = 5000; c.main()"
    )
    command = [sys.executable, "-c", script, "prepare", source, "--out"]
    with subprocess.Popen([*command, out]) as process:
        while len(list(out.glob("tokens-*"))) < 4 and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    kept = dict(sorted(stamps(out).items())[:3])
    assert not (out / "store.json").exists()
    for folder in out, tmp_path / "clean":
        subprocess.run([*command, folder], check=True)
    assert kept.items() <= stamps(out).items() and contents(out) == contents(tmp_path / "clean")


def test_nothing_foreign_is_overwritten(source, tmp_path, bpe, capsys):
    before = contents(source)
    assert prepare(source, source) == prepare(source, source / "b.jsonl") == 1
    assert contents(source) == before and "neither empty nor a token store" in capsys.readouterr().err
    out = tmp_path / "out"
    assert prepare(source, out) == 0
    before = stamps(out)
    assert (prepare(source, out), prepare(source, out, "--tokenizer", bpe), prepare(out, tmp_path / "x")) == (0, 1, 1)
    assert stamps(out) == before


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["tokens-00001-0000.bin", "validation.npy", "tokenizer.json", "store.json"])
@pytest.mark.parametrize("harm", [flip, lambda path: os.truncate(path, 100)], ids=["changed", "cut"])
def test_damage_is_detected(name, harm, source, kit, tmp_path):
    prepare(source, out := tmp_path / "out")
    harm(out / name)
    with pytest.raises(DamageError, match=f"{name}.*prepare the corpus again"):
        kit.corpus(out)


def test_a_large_store_is_checked_as_it_is_read(source, kit, tmp_path, monkeypatch):
    monkeypatch.setattr("cubit_jax.data.store.CHECK_AT_ONCE", 0)
    prepare(source, out := tmp_path / "out")
    flip(out / "tokens-00001-0000.bin")
    corpus = kit.corpus(out, seq_len=1000)
    with pytest.raises(DamageError, match="has changed"):
        kit.take(corpus, 100)
    assert prepare(source, out) == 1


def test_a_newer_store_is_refused(source, kit, tmp_path):
    prepare(source, out := tmp_path / "out")
    (out / "store.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match="version 2"):
        kit.corpus(out)


@pytest.mark.parametrize("few", [10**6, 10])
def test_the_split_is_by_document_with_duplicates_on_one_side(few, kit, tmp_path, small_shards, monkeypatch):
    monkeypatch.setattr("cubit_jax.data.prepare.FEW_DOCUMENTS", few)
    texts = kit.texts(600) * 2
    prepare(kit.write(tmp_path / "a.jsonl", texts), tmp_path / "out")
    training, validation = splits(kit, tmp_path / "out")
    assert training == [text for text in texts if text not in validation]
    assert sorted(training + validation) == sorted(texts) and 0 < len(validation) < 80


@pytest.mark.parametrize("stream", [False, True])
def test_validation_is_drawn_across_documents(stream, kit, tmp_path):
    path = kit.write(tmp_path / "a.jsonl", kit.texts(100, words=500))
    tokens = kit.corpus(path, validation_fraction=0.2, validation_tokens=3000, stream=stream).validation()["validation"]
    assert len(tokens) == 3001 and tokens[0] == 256 and len(kit.documents(tokens)) >= 16


def test_a_source_is_prepared_once_and_again_when_it_changes(kit, tmp_path, capsys):
    path = kit.write(tmp_path / "a.jsonl", kit.texts(50))
    first = kit.corpus(path).fingerprint
    assert kit.corpus(path).fingerprint == first and capsys.readouterr().err.count("Preparing") == 1
    prepare(path, tmp_path / "store")
    assert kit.corpus(shutil.move(tmp_path / "store", tmp_path / "moved")).fingerprint == first
    kit.write(tmp_path / "a.jsonl", [text.replace("ridge", "rodge") for text in kit.texts(50)])
    assert kit.corpus(path).fingerprint != first


def test_many_hosts_are_told_how_to_prepare_a_large_source(kit, tmp_path, monkeypatch):
    monkeypatch.setattr("cubit_jax.data.cache.PREPARE_UNASKED", 100)
    path = kit.write(tmp_path / "a b.jsonl", kit.texts(50))
    with pytest.raises(UserError, match=f"cubit prepare '{path}' --out STORE --tokenizer bytes --skip-bad\n"):
        kit.corpus(path, hosts=2, skip_bad=True)
    assert kit.corpus(path).tokens > 0


def test_a_store_brings_its_tokenizer_and_refuses_another(source, kit, bpe, tmp_path):
    prepare(source, out := tmp_path / "out", "--tokenizer", bpe)
    assert kit.corpus(out).tokenizer.fingerprint == kit.corpus(out, tokenizer=bpe).tokenizer.fingerprint
    with pytest.raises(UserError, match="another tokenizer"):
        kit.corpus(out, tokenizer="bytes")
    with pytest.raises(UserError, match="another tokenizer"):
        kit.read(out)


def encoded(texts):
    return np.array([token for text in texts for token in (256, *text.encode())])


def llmc(path, tokens, header=(20240520, 1), dtype="<u2"):
    path.write_bytes(struct.pack("<3i", *header, len(tokens)).ljust(1024, b"\0") + tokens.astype(dtype).tobytes())


@pytest.mark.parametrize("form", [((20240520, 1), "<u2"), ((20240801, 7), "<u4")])
def test_llmc_files_train_as_they_are(form, kit, tmp_path):
    parts = {"x_train_000001.bin": kit.texts(20, 1), "x_train_000002.bin": kit.texts(20, 2), "x_val_000000.bin": ["v"]}
    for name, texts in parts.items():
        llmc(tmp_path / name, encoded(texts), *form)
    corpus = kit.corpus(tmp_path, batch_size=1)
    training = encoded(kit.texts(20, 1) + kit.texts(20, 2))
    expected = np.lib.stride_tricks.sliding_window_view(training, 17)[::16].astype(np.int32)
    assert kit.windows(kit.tokens(corpus, len(expected))) == kit.windows(expected)
    assert kit.documents(corpus.validation()["validation"]) == ["v"]
    os.truncate(tmp_path / "x_train_000002.bin", 2000)
    with pytest.raises(DamageError, match="2,000 bytes instead of"):
        kit.corpus(tmp_path)


def megatron(folder, rows, code, documents):
    sizes = np.array([len(row) for row in rows], "<i4")
    arrays = sizes, (sizes.cumsum() - sizes).astype("<i8") * rows[0].itemsize, documents.astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(rows), len(documents))
    (folder / "m.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    (folder / "m.bin").write_bytes(np.concatenate(rows).tobytes())


@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (4, "<i4")])
def test_megatron_files_train_as_they_are(code, dtype, kit, tmp_path):
    rows = [np.array([*text.encode(), 256], dtype) for text in kit.texts(300)]
    megatron(tmp_path, rows, code, np.arange(301))
    for path in tmp_path, tmp_path / "m", tmp_path / "m.idx", tmp_path / "m.bin":
        corpus = kit.corpus(path)
        np.testing.assert_array_equal(corpus.validation()["validation"], np.concatenate(rows)[corpus.tokens :])
    os.truncate(tmp_path / "m.bin", 1000)
    with pytest.raises(DamageError, match="instead of"):
        kit.corpus(tmp_path)


def test_token_files_need_their_header_and_a_large_enough_tokenizer(kit, tmp_path):
    llmc(tmp_path / "a.bin", np.full(100, 50256))
    with pytest.raises(UserError, match=r"token 50256.*data.tokenizer"):
        kit.corpus(tmp_path / "a.bin")
    for content in np.arange(100, dtype="<u4").tobytes(), b"odd":
        (tmp_path / "b.bin").write_bytes(content)
        with pytest.raises(UserError, match=r"neither an llm.c header"):
            kit.corpus(tmp_path / "b.bin")


def test_nanogpt_files_train_beside_what_they_were_made_from(kit, tmp_path):
    for name, texts in {"train.bin": kit.texts(20), "val.bin": ["v"], "test.bin": ["t"]}.items():
        encoded(texts).astype("<u2").tofile(tmp_path / name)
    for name in "input.txt", "prepare.py", "meta.pkl", "readme.md":
        (tmp_path / name).write_text("other")
    corpus = kit.corpus(tmp_path)
    np.testing.assert_array_equal(corpus.parts["validation"].training(0, corpus.tokens), encoded(kit.texts(20)))
    assert kit.documents(corpus.validation()["validation"]) == ["v"]


def test_a_megatron_index_gives_the_boundaries_that_its_tokens_lack(kit, tmp_path):
    texts = kit.texts(2000)
    sentences = [np.array(list(part.encode()), "<u2") for text in texts for part in (text[:3], text[3:])]
    megatron(tmp_path, sentences, 8, np.arange(0, 4001, 2))
    assert kit.read(tmp_path) == texts
    store, expected = kit.corpus(tmp_path).parts["validation"], encoded(texts)
    for start, stop in np.sort(np.random.default_rng(0).integers(0, len(expected), (50, 2))).tolist():
        np.testing.assert_array_equal(store.read(start, stop), expected[start:stop])
    assert len(store.held) == 2 and 0.008 < 1 - store.tokens / store.total <= 0.01


def test_the_default_corpus_needs_no_download_and_no_jax():
    script = """import sys; from cubit_jax.data.corpus import *
corpus = open_corpus(DataConfig())
assert corpus.tokens > 5e6 and len(corpus.validation()["validation"]) > 1e5
assert not {"jax", "grain", "pyarrow", "tensorflow_datasets"} & set(sys.modules)"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
