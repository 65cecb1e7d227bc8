import json
import random

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from cubit_jax.cli import main
from cubit_jax.data.corpus import HUB_FINGERPRINTS
from cubit_jax.data.encoders import COMPILES
from cubit_jax.data.store import read_manifest
from cubit_jax.data.tokenizer import Tokenizer, digest, load_tokenizer
from cubit_jax.util.errors import UserError
from tests import vocabularies

TEXT = "A naïve 核 🙂\n\tspells <|endoftext|> and </s> out.\x00\x7f"


def library(path):
    loaded = tokenizers.Tokenizer.from_file(str(path))
    return loaded.compile() if COMPILES else loaded


def awkward_texts():
    rng = random.Random(0)
    parts = [
        *vocabularies.WORDS,
        *" " * 6,
        *"\n\t.4é核🙂\xa0▁",
        "'s",
        "e\u0301",
        "<s>",
        "</s>",
        "<|endoftext|>",
        "<unk>",
    ]
    return ["".join(rng.choices(parts, k=rng.randrange(60))) for _ in range(300)]


@pytest.mark.parametrize(
    ("kind", "fingerprint", "ids", "shards"),
    [
        ("byte_level", "a44388788638e1fbd99eb472", "c123d0a4aaded2a9b9fce136", "39ab6417de9dcaa0"),
        ("sentencepiece", "ececd4606b488878b56251bb", "805dc0e3162457bbebc68f62", "5e1c514ec9137f52"),
        ("unigram", "f54f930dee9a50a8e5c78f59", "6bb7161488ead2cf89e68f33", "33ad70eed159f7cf"),
    ],
)
def test_ids_fingerprints_and_stores_are_the_first_releases_under_either_library(
    kind, fingerprint, ids, shards, kit, tmp_path
):
    """The first release's code gave these values with tokenizers 0.23."""
    path, texts = vocabularies.save(getattr(vocabularies, kind)(), tmp_path / "tokenizer"), awkward_texts()
    tokenizer = load_tokenizer(path)
    rows = tokenizer.encode(texts)
    assert tokenizer.fingerprint == fingerprint
    assert (
        digest([x.tolist() for x in rows], list(map(tokenizer.decode, rows)), tokenizer.byte_lengths().tolist()) == ids
    )
    main(["prepare", kit.write(tmp_path / "a.jsonl", texts), "--tokenizer", path, "--out", str(tmp_path / "store")])
    assert read_manifest(str(tmp_path / "store"))["files"]["checksums.npy"][:16] == shards
    assert json.loads((tmp_path / "store" / "tokenizer.json").read_bytes())["version"] == "1.0"  # Both read this one.


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "unigram"])
def test_the_start_of_a_long_text_has_the_tokens_of_the_whole(kind):
    tokenizer, text = Tokenizer(getattr(vocabularies, kind)()), " kernel ridge" * 3000 + "".join(awkward_texts())
    for limit in 0, 1, 5000, 9000, 10**6:
        np.testing.assert_array_equal(tokenizer.encode_start(text, limit), tokenizer.encode([text])[0][:limit])


def test_a_start_token_is_found_and_padding_is_not_one():
    padding = {"strategy": {"Fixed": 9}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
    tokenizer = Tokenizer(vocabularies.sentencepiece() | {"padding": padding})
    assert (tokenizer.eot, tokenizer.opening) == (2, "<s>")
    assert Tokenizer(vocabularies.unigram() | {"padding": padding}).opening is None


@pytest.mark.parametrize("name", ["bytes", "bpe"])
def test_round_trip_through_text_and_a_folder(name, bpe, tmp_path):
    tokenizer = load_tokenizer(bpe if name == "bpe" else name)
    ids, empty = tokenizer.encode([TEXT, ""])
    assert tokenizer.eot not in ids and len(empty) == 0
    assert tokenizer.decode(ids) == TEXT
    assert tokenizer.byte_lengths()[[*ids, tokenizer.eot]].sum() == len(TEXT.encode())
    tokenizer.save(tmp_path)
    for again in load_tokenizer(tmp_path), load_tokenizer(tmp_path / "tokenizer.json"):
        assert (again.fingerprint, again.eot) == (tokenizer.fingerprint, tokenizer.eot)


def test_the_saved_byte_tokenizer_agrees_with_the_fast_path(tmp_path, bpe):
    tokenizer, text = load_tokenizer("bytes"), "".join(map(chr, range(2000))) + "核🙂"
    tokenizer.save(tmp_path)
    assert library(tmp_path / "tokenizer.json").encode(text).ids == list(text.encode())
    assert tokenizer.encode([text])[0].tolist() == list(text.encode())
    assert (tokenizer.eot, tokenizer.vocab_size) == (256, 257)
    assert tokenizer.fingerprint != load_tokenizer(bpe).fingerprint


def test_cutting_long_texts_changes_no_token(bpe, monkeypatch):
    monkeypatch.setattr("cubit_jax.data.encoders.CUT_EVERY", 3)
    rng = random.Random(0)
    texts = ["".join(rng.choices(["the", "ridge", " ", " ", "\n", "'s", "4", "é", "."], k=200)) for _ in range(50)]
    expected = [encoding.ids for encoding in library(bpe).encode_batch(texts)]
    assert [row.tolist() for row in load_tokenizer(bpe).encode(texts)] == expected


def test_stored_truncation_padding_and_templates_are_off(bpe, tmp_path):
    definition = vocabularies.byte_level()
    definition["post_processor"] = vocabularies.template(("<|endoftext|>", definition["added_tokens"][0]["id"]))
    definition["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    definition["padding"] = {
        "strategy": {"Fixed": 500},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "!",
    }
    definition["model"]["dropout"] = 0.5
    path = vocabularies.save(definition, tmp_path)
    np.testing.assert_array_equal(load_tokenizer(path).encode([TEXT])[0], load_tokenizer(bpe).encode([TEXT])[0])


@pytest.mark.parametrize(
    ("end", "settings", "eot"), [("</s>", {}, 1), ("<z>", {"eos_token": "<z>"}, 1), ("<z>", {}, 10)]
)
def test_unigram_end_tokens_are_found_or_appended_and_never_spelled(end, settings, eot, tmp_path):
    vocabularies.save(vocabularies.unigram(["<unk>", end, "▁", "▁é", *"a</s>z"]), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.eot == eot < tokenizer.vocab_size
    assert eot not in (ids := tokenizer.encode([f"a{end}a"])[0])
    assert tokenizer.decode(ids).replace(" ", "") == f"a{end}a"
    assert tokenizer.byte_lengths()[[2, 3, 4]].tolist() == [1, 3, 1]


def test_a_missing_or_broken_tokenizer_is_a_user_error(tmp_path):
    (tmp_path / "broken.json").write_text("{")
    for path in tmp_path, tmp_path / "broken.json", tmp_path / "absent.json":
        with pytest.raises(UserError, match="Cannot load the tokenizer"):
            load_tokenizer(path)


@pytest.mark.slow
def test_hub_tokenizers_have_the_first_releases_fingerprints():
    known = {"HuggingFaceTB/SmolLM2-135M": "b67886a0df023cc8c3ed7aff", "google-t5/t5-small": "aacf74126bfd2aaa08f5e94a"}
    known |= HUB_FINGERPRINTS
    assert {name: load_tokenizer(name).fingerprint for name in known} == known


@pytest.mark.slow
@pytest.mark.parametrize(("name", "eot"), [("openai-community/gpt2", 50256), ("HuggingFaceTB/SmolLM2-135M", 0)])
def test_hub_tokenizers_agree_with_the_library_on_real_text(name, eot, shared, kit):
    texts = [kit.read(shared / "data" / path)[0][:300_000] for path in ("books/00.jsonl.zst", "math")]
    tokenizer, theirs = load_tokenizer(name), library(hf_hub_download(name, "tokenizer.json"))
    assert tokenizer.eot == eot
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        assert ids.tolist() == theirs.encode(text, add_special_tokens=False).ids
        assert tokenizer.byte_lengths()[ids].sum() == len(text.encode())
