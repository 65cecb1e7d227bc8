"""What is trained on, what is held out and what is left out, prepared and streamed."""

import json
import random
import re

import numpy as np
import pytest

from cubit_jax.cli import main
from cubit_jax.config.data import DataConfig, Source
from cubit_jax.data.contents import read_contents
from cubit_jax.data.corpus import read_tokens
from cubit_jax.data.rules import CURRENT
from cubit_jax.data.tokenizer import load_tokenizer
from cubit_jax.util.errors import UserError

both = pytest.mark.parametrize("stream", [False, True], ids=["prepared", "streamed"])


def held_and_seen(kit, corpus, tokens):
    """The validation documents, and the stretches of text in batches that hold `tokens` in all."""
    rows = kit.tokens(corpus, tokens // (corpus.config.seq_len * 8) + 1).reshape(-1, corpus.config.seq_len + 1)
    seen = [text for row in rows for text in kit.documents(np.r_[256, row])]
    return kit.documents(corpus.validation()["validation"]), seen


@pytest.mark.parametrize(
    ("training", "validation", "test"),
    [
        ("train.jsonl extra.jsonl", "validation.jsonl", "test.jsonl"),
        ("data/train-00000-of-00002.parquet", "data/dev-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"),
        ("train/00.jsonl.zst train/test_1.jsonl", "val.jsonl.zst", "test.jsonl.zst"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("Train.csv contest.csv interval.csv", "Val2.csv", "TEST.csv val_test.csv"),
        ("en/train/a.txt", "en/validation/a.txt", "en/test/a.txt en/eval/b.txt"),
        ("train_set/train.txt more.txt", "", "train_set/test.txt"),
        ("train/a.py", "", "test/a.py"),
        ("src/a.txt test/b.txt dev/c.txt", "", ""),
        ("train.py test/a.py test_b.py requirements-dev.txt", "", ""),
        ("pkg/train/loop.py pkg/model.py test/a.py requirements-dev.txt", "", ""),
        ("The+Train.txt The+Test.txt", "", ""),
    ],
)
def test_names_mark_splits_only_beside_a_training_split(training, validation, test, tmp_path):
    root = tmp_path / "train" / "test"  # The folders above a source do not count.
    parts = [[str(root / name.replace("+", " ")) for name in names.split()] for names in (training, validation, test)]
    for path in (path for part in parts for path in part):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    for source in str(root), f"{root}/**/*", [path for part in parts for path in part]:
        contents = read_contents(Source(path=source), CURRENT)
        found = [file.path for file in contents.training], [file.path for file in contents.validation]
        assert list(map(sorted, [*found, contents.left_out.get("the test split", [])])) == list(map(sorted, parts))


@both
def test_named_splits_are_kept_apart_with_their_copies(stream, kit, tmp_path):
    texts = [f"<{i}>" for i in range(250)]
    for name, own in {"train": texts[:201], "validation": texts[200:220], "test": texts[220:]}.items():
        kit.write(tmp_path / f"{name}.jsonl", own)
    held, seen = held_and_seen(kit, kit.corpus(tmp_path, stream=stream, seq_len=64), 5000)
    assert sorted(held) == texts[200:220]
    assert len(set(seen) & set(texts)) > 150 and not set(seen) & set(texts[200:])


@both
def test_the_validation_set_can_be_named_outright(stream, kit, tmp_path):
    for name in "train", "valid", "mine":
        kit.write(tmp_path / f"{name}.jsonl", [f"{name} {i}" for i in range(30)])
    corpus = kit.corpus(tmp_path, stream=stream, validation_path=str(tmp_path / "mine.jsonl"))
    held, seen = held_and_seen(kit, corpus, 1000)
    assert sorted(held) == sorted(f"mine {i}" for i in range(30))
    assert "train 7" in seen and not re.search("mine|valid", " ".join(seen))
    with pytest.raises(UserError, match="nothing to train on"):
        kit.corpus(tmp_path / "mine.jsonl", stream=stream, validation_path=str(tmp_path / "mine.jsonl"))


@both
@pytest.mark.parametrize(
    ("lengths", "least"),
    [([40_000], 1), ([20_000] * 3, 3), ([2000] * 72, 25), ([50_000] + [30] * 40, 1), ([40] * 2000, 50)],
    ids=["one text", "parts", "books", "uneven", "web"],
)
def test_validation_is_near_its_fraction_spread_out_and_never_trained_on(stream, lengths, least, kit, tmp_path):
    numbers = iter(random.Random(0).sample(range(10**6), sum(lengths)))  # No word occurs twice.
    texts = [" ".join(f"{next(numbers):06}" for _ in range(length)) for length in lengths]
    kit.write(tmp_path / "a.jsonl", texts)
    kit.write(tmp_path / "b.jsonl", texts[-1:])
    corpus, total = kit.corpus(tmp_path, stream=stream, seq_len=4096, validation_fraction=0.04), 7 * sum(lengths)
    held, seen = held_and_seen(kit, corpus, 2 * (total + len(texts[-1])))
    held_words, seen_words = (set(re.findall(r"\d{6}", " ".join(part))) for part in (held, seen))
    assert len(set(held)) >= least and 0.035 < 7 * len(held_words) / total < 0.045
    assert not held_words & seen_words and len(held_words | seen_words) > 0.99 * sum(lengths)
    whole = "\n".join(texts)
    assert all(text in whole for text in seen[:300])  # What follows a passage is not joined to what came before it.


def test_a_stream_holds_out_its_fraction_of_more_than_its_sample(kit, tmp_path, rules, small_shards):
    rules(sample_bytes=100_000)
    path = kit.write(tmp_path / "a.jsonl", texts := kit.texts(4000))
    corpus, total = kit.corpus(path, stream=True), len("".join(texts).encode())
    assert 0.009 < len(corpus.validation()["validation"]) / total < 0.012
    assert 0.9 < float(re.search(r"about ([\d.]+) epochs", corpus.describe(total // 128))[1]) < 1.1


def test_prepare_says_what_it_read(kit, tmp_path, capsys):
    for name, count in {"train.jsonl": 200, "valid.parquet": 20, "test.jsonl": 30}.items():
        kit.write(tmp_path / "set" / name, kit.texts(count, count))
    (tmp_path / "set" / "README.md").write_text("A card.")
    assert main(["prepare", str(tmp_path / "set"), "--out", str(tmp_path / "store"), "--json"]) == 0
    out, said = capsys.readouterr()
    assert (json.loads(out)["documents"], json.loads(out)["validation_documents"]) == (220, 20)
    expected = "1 JSON Lines file, 1 Parquet file", "README.md (paperwork)", "test.jsonl (the test split)"
    assert all(text in said for text in (*expected, "from valid.parquet", "Begins: '<|endoftext|><200:0> "))


@both
def test_a_mixture_gives_each_corpus_its_epochs(stream, kit, tmp_path):
    path = {
        name: {"path": kit.write(tmp_path / f"{name}.jsonl", [name * 999] * size)}
        for name, size in (("a", 2), ("b", 8))
    }
    described = kit.corpus(path, stream=stream, seq_len=1000, validation_fraction=0).describe(steps=1)
    assert re.findall(r"([\d.]+) epochs", described) == ["2.00", "0.50"] and "no validation loss" in described


def test_an_option_that_does_not_apply_is_refused(kit, tmp_path):
    (prose := tmp_path / "a.txt").write_text("Some prose. " * 50)
    np.arange(100, dtype="<u2").tofile(tokens := tmp_path / "a.bin")
    for name in "train", "val":
        kit.write(tmp_path / "set" / f"{name}.jsonl", [{"body": name * 20}])
    main(["prepare", str(tmp_path / "set"), "--text-field", "body", "--out", str(store := tmp_path / "store")])
    refused = [
        (prose, {"text_field": "body"}),
        (prose, {"filter": "a=b", "skip_bad": True}),
        (tokens, {"text_field": "body"}),
        (store, {"filter": "a=b"}),
        (store, {"validation_fraction": 0.1}),
        (store, {"validation_path": str(prose)}),
        (tmp_path / "set", {"validation_fraction": 0.1, "text_field": "body"}),
    ]
    for path, keys in refused:
        with pytest.raises(UserError, match=f"{next(iter(keys))}=.* does not apply"):
            kit.corpus(path, **keys)
    assert main(["prepare", str(prose), "--text-field", "body", "--out", str(tmp_path / "out")]) == 2
    with pytest.raises(UserError, match="does not apply"):
        read_tokens(str(prose), load_tokenizer("bytes"), DataConfig(), text_field="body")
    assert kit.corpus(store, text_field="body").tokens == 101
    assert kit.corpus({"a": {"path": str(prose)}, "b": {"path": str(tmp_path / "set")}}, text_field="body").tokens
