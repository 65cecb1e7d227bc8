import os
import shutil
import threading
from collections import Counter

import numpy as np
import pytest

from cubit_jax.config.data import DataConfig
from cubit_jax.data.batches import permutation, windows_taken
from cubit_jax.util.errors import UserError


@pytest.fixture
def folder(kit, tmp_path, small_shards):
    for seed, (name, count) in enumerate({"a.jsonl.zst": 90, "b.jsonl": 60, "c.parquet": 50, "d.jsonl.gz": 2}.items()):
        kit.write(tmp_path / "source" / name, kit.texts(count, seed), group=10)
    return tmp_path / "source"


@pytest.mark.parametrize("length", [1, 2, 1000, 2**16 + 1])
def test_permutations_are_complete(length):
    assert sorted(map(permutation(length, 7), range(length))) == list(range(length))


def test_each_training_token_is_a_target_once_an_epoch(folder, kit):
    corpus = kit.corpus(folder, seq_len=64)
    held = kit.documents(corpus.validation()["validation"])
    stream = np.array([token for text in kit.read(folder) if text not in held for token in (256, *text.encode())])
    expected = np.lib.stride_tricks.sliding_window_view(stream.astype(np.int32), 65)[::64]
    assert corpus.tokens == len(stream) and len(stream) - 1 - expected[:, 1:].size < 64
    n = len(expected)
    first, second = np.split(kit.tokens(corpus, n // 4 + 1).reshape(-1, 65)[: 2 * n], 2)
    assert kit.windows(first) == kit.windows(second) == kit.windows(expected)
    next_seed = kit.tokens(corpus, n // 8 + 1, seed=1).reshape(-1, 65)[:n]
    for other in expected, second, next_seed:
        assert (first == other).all(axis=1).mean() < 0.05
    assert (second == next_seed).all(axis=1).mean() < 0.05


def test_a_store_resumes_at_any_step_without_replay(folder, kit):
    corpus, step = kit.corpus(folder), 10**12
    np.testing.assert_array_equal(kit.tokens(corpus, 3, step=step)[2:], kit.tokens(corpus, 1, step=step + 2))
    assert kit.take(corpus, 1)[0].cursors.shape == (8, 0)


@pytest.mark.parametrize("keys", [{}, {"stream": True}, {"stream": True, "streams": 3}], ids=str)
@pytest.mark.parametrize("mixed", [False, True])
def test_resuming_on_other_hosts_gives_the_same_batches(keys, mixed, folder, kit):
    path = {"x": {"path": str(folder / "a*"), "weight": 0.3}, "y": {"path": str(folder / "[bc]*")}} if mixed else folder
    unbroken = kit.take(kit.corpus(path, seq_len=128, **keys), 90, seed=3)  # Over two epochs.
    step, cursors = 0, None
    for hosts, steps in (2, 1), (1, 16), (4, 40), (8, 3), (2, 30):
        corpus, cursors_now = kit.corpus(path, seq_len=128, **keys), np.zeros_like(unbroken[0].cursors)
        for host in range(hosts):
            rows = (
                list(range(8))[host::hosts] if hosts == 2 else list(range(8 // hosts * host, 8 // hosts * (host + 1)))
            )
            for batch, whole in zip(kit.take(corpus, steps, 3, step, rows, cursors), unbroken[step:], strict=False):
                np.testing.assert_array_equal(batch.tokens, whole.tokens[rows])
                np.testing.assert_array_equal(batch.cursors, whole.cursors[rows])
            cursors_now[rows] = batch.cursors
        step, cursors = step + steps, cursors_now


@pytest.mark.parametrize("stream", [False, True])
def test_a_mixture_keeps_its_weights_and_validates_each_corpus(stream, kit, tmp_path):
    weights = {"a": 70, "b": 29, "c": 1}
    path = {name: {"path": str(tmp_path / f"{name}.jsonl"), "weight": weights[name]} for name in weights}
    for name in weights:
        kit.write(tmp_path / f"{name}.jsonl", [{"body" if name != "c" else "own": name * n} for n in range(20, 60)])
    path["c"]["text_field"] = "own"
    corpus = kit.corpus(path, stream=stream, text_field="body")
    letters = Counter(map(chr, kit.tokens(corpus, 100).min(axis=2).ravel()))
    assert all(abs(letters[name] - 8 * weights[name]) <= 2 for name in weights)
    assert {name: chr(tokens.min()) for name, tokens in corpus.validation().items()} == {name: name for name in "abc"}
    assert DataConfig.model_validate_json(corpus.config.model_dump_json()).sources() == corpus.config.sources()
    reordered = kit.corpus(dict(reversed(path.items())), stream=stream, text_field="body")
    path["a"]["weight"] = 7
    assert reordered.fingerprint == corpus.fingerprint != kit.corpus(path, stream=stream, text_field="body").fingerprint


def test_no_corpus_of_a_mixture_ever_goes_back():
    for weights in np.random.default_rng(0).lognormal(0, 2, (10, 4)).tolist():
        steps = np.diff([windows_taken(weights, total) for total in range(100)], axis=0)
        assert steps.min() == 0 and (steps.sum(axis=1) == 1).all()


@pytest.mark.parametrize("sample", [10**8, 8000])
def test_one_stream_reads_each_training_document_once_an_epoch(sample, folder, kit, rules):
    rules(sample_bytes=sample)
    keys = {"validation_fraction": 0.1, "seq_len": 256}
    corpus = kit.corpus(folder, stream=True, streams=1, **keys)
    rows = kit.tokens(corpus, 50).reshape(-1, 257)
    assert (rows[1:, 0] == rows[:-1, -1]).all() and corpus.tokens is None
    seen, held = kit.documents(rows[:, :-1].ravel()), set(kit.documents(corpus.validation()["validation"]))
    assert held and not held & set(seen)
    n = len(set(seen[:-1]))
    assert sorted(seen[:n]) == sorted(seen[n : 2 * n]) == sorted(set(seen[:-1])) and seen[:n] != seen[n : 2 * n]
    if sample > 10**6:
        assert held == set(kit.documents(kit.corpus(folder, **keys).validation()["validation"]))
        assert set(seen[:n]) | held == set(kit.read(folder))
    else:
        assert n > 160


def test_streams_of_unequal_size_end_an_epoch_together(kit, tmp_path):
    lengths = {"a": 20_000, "b": 6000, "c": 400}
    for letter, length in lengths.items():
        (tmp_path / letter).write_text(letter * length)
    counts = np.bincount(kit.tokens(kit.corpus(tmp_path, stream=True, validation_fraction=0), 206)[..., 1:].ravel())
    assert all(abs(counts[ord(letter)] - length) < 64 for letter, length in lengths.items())


def test_a_stream_with_no_training_text_borrows_some(kit, tmp_path, monkeypatch, rules):
    rules(sample_bytes=1)
    monkeypatch.setattr("cubit_jax.data.sample.LANES", 1)
    for index in range(4):
        kit.write(tmp_path / f"{index}.jsonl", [{"text": str(index) * 50, "odd": index % 2 == 1}] * 5)
    corpus = kit.corpus(tmp_path, stream=True, filter="odd=true")
    batches = kit.take(corpus, 20)
    assert set(np.unique([batch.tokens for batch in batches])) == {ord("1"), ord("3"), 256}
    np.testing.assert_array_equal(kit.tokens(corpus, 1, step=19, cursors=batches[18].cursors)[0], batches[19].tokens)


def test_a_stream_reports_bad_records_and_a_lost_place(kit, tmp_path, rules, capsys):
    rules(sample_bytes=1000, shuffle_bytes=1000)
    path = kit.write(tmp_path / "a.jsonl", [*kit.texts(30), {"other": 1}])
    with pytest.raises(UserError, match="line 31"):
        kit.take(kit.corpus(path, stream=True), 100)
    kit.take(corpus := kit.corpus(path, stream=True, skip_bad=True), 100)
    assert "Bad records skipped" in capsys.readouterr().err
    with pytest.raises(UserError, match="saved place"):
        kit.take(corpus, 1, step=5)


@pytest.mark.parametrize("stream", [False, True])
def test_closing_leaves_no_thread(stream, folder, kit):
    corpus, before = kit.corpus(folder, stream=stream), set(threading.enumerate())
    kit.take(corpus, 2)
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_a_corpus_shorter_than_a_sequence_is_refused(kit, tmp_path):
    with pytest.raises(UserError, match="too few for one sequence"):
        kit.take(kit.corpus(kit.write(tmp_path / "a.jsonl", ["tiny"])), 1)


@pytest.mark.parametrize("count", [1, 50])
def test_a_small_stream_differs_between_seeds(count, kit, tmp_path):
    corpus = kit.corpus(kit.write(tmp_path / "a.jsonl", kit.texts(count, words=5000 // count)), stream=True)
    assert len({kit.tokens(corpus, 1, seed).tobytes() for seed in range(4)}) == 4
    batches = kit.take(corpus, 3, seed=1)
    np.testing.assert_array_equal(kit.tokens(corpus, 1, 1, 2, cursors=batches[1].cursors)[0], batches[2].tokens)


@pytest.mark.parametrize("remembered", [False, True])
def test_a_stream_notices_an_edit_anywhere_but_not_a_copy(remembered, folder, kit, rules, monkeypatch):
    rules(sample_bytes=100)
    monkeypatch.setattr("cubit_jax.data.checksums.REMEMBER_FROM", 0 if remembered else 2**28)
    before, path = kit.corpus(folder, stream=True).fingerprint, folder / "b.jsonl"
    os.utime(path, (0, 0))
    copy = shutil.copytree(folder, folder.with_name("copy"))
    assert kit.corpus(folder, stream=True).fingerprint == kit.corpus(copy, stream=True).fingerprint == before
    path.write_bytes(b"rodge".join(path.read_bytes().rsplit(b"ridge", 1)))
    os.utime(path, (0, 0))
    assert kit.corpus(folder, stream=True).fingerprint != before
