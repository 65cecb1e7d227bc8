import json
import random

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from cubit_jax.data.corpus import HUB_FINGERPRINTS
from cubit_jax.data.tokenizer import load_tokenizer
from cubit_jax.util.errors import UserError

TEXT = "A naïve 核 🙂\n\tspells <|endoftext|> and </s> out.\x00\x7f"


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
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids == list(text.encode())
    assert tokenizer.encode([text])[0].tolist() == list(text.encode())
    assert (tokenizer.eot, tokenizer.vocab_size) == (256, 257)
    assert tokenizer.fingerprint != load_tokenizer(bpe).fingerprint


def test_cutting_long_texts_changes_no_token(bpe, monkeypatch):
    monkeypatch.setattr("cubit_jax.data.tokenizer.CUT_EVERY", 3)
    rng = random.Random(0)
    texts = ["".join(rng.choices(["the", "ridge", " ", " ", "\n", "'s", "4", "é", "."], k=200)) for _ in range(50)]
    expected = [encoding.ids for encoding in tokenizers.Tokenizer.from_file(bpe).encode_batch(texts)]
    assert [row.tolist() for row in load_tokenizer(bpe).encode(texts)] == expected


def test_stored_truncation_padding_and_templates_are_off(bpe, tmp_path):
    inner = tokenizers.Tokenizer.from_file(bpe)
    inner.enable_truncation(4)
    inner.enable_padding(length=500)
    inner.post_processor = tokenizers.processors.TemplateProcessing("$A <|endoftext|>", None, [("<|endoftext|>", 0)])
    inner.save(path := str(tmp_path / "tokenizer.json"))
    np.testing.assert_array_equal(load_tokenizer(path).encode([TEXT])[0], load_tokenizer(bpe).encode([TEXT])[0])


@pytest.mark.parametrize(
    ("end", "settings", "eot"), [("</s>", {}, 1), ("<z>", {"eos_token": "<z>"}, 1), ("<z>", {}, 10)]
)
def test_unigram_end_tokens_are_found_or_appended_and_never_spelled(end, settings, eot, tmp_path):
    pieces = ["<unk>", end, "▁", "▁é", *"a</s>z"]
    inner = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    inner.save(str(tmp_path / "tokenizer.json"))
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
@pytest.mark.parametrize(("name", "eot"), [("openai-community/gpt2", 50256), ("HuggingFaceTB/SmolLM2-135M", 0)])
def test_hub_tokenizers_agree_with_the_library_on_real_text(name, eot, shared, kit):
    texts = [kit.read(shared / "data" / path)[0][:300_000] for path in ("books/00.jsonl.zst", "math")]
    tokenizer, library = load_tokenizer(name), tokenizers.Tokenizer.from_pretrained(name)
    assert tokenizer.eot == eot and tokenizer.fingerprint == HUB_FINGERPRINTS.get(name, tokenizer.fingerprint)
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        assert ids.tolist() == library.encode(text, add_special_tokens=False).ids
        assert tokenizer.byte_lengths()[ids].sum() == len(text.encode())
