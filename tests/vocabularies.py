"""Small tokenizers, written as the data of a tokenizer.json, so that they are the same under every library version."""

import json
from itertools import pairwise

from cubit_jax.data.tokenizer import byte_definition

WORDS = ["kernel", "ridge", "solve", "the", "of", "end", "it", "42"]
PIECES = "<unk>", "</s>", "▁", *sorted(set("".join(WORDS))), *(f"▁{word}" for word in WORDS)
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}


def special(token, index):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": index, "content": token, **flags, "special": True}


def template(*tokens):
    """A post-processor that puts these (token, id) pairs before each text."""
    single = [{"SpecialToken": {"id": token, "type_id": 0}} for token, _ in tokens]
    single.append({"Sequence": {"id": "A", "type_id": 0}})
    named = {token: {"id": token, "ids": [index], "tokens": [token]} for token, index in tokens}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": named}


def _learn(vocab, words):
    """Adds merges that build each word from its left."""
    merges = []
    for word in words:
        for left, whole in pairwise(word[:n] for n in range(1, len(word) + 1)):
            if whole not in vocab:
                vocab[whole] = len(vocab)
                merges.append([left, whole[-1]])
    return merges


def byte_level():
    """As GPT-2's is built."""
    definition = byte_definition()
    definition["pre_tokenizer"]["use_regex"] = True
    definition["model"]["merges"] = _learn(definition["model"]["vocab"], [f"Ġ{word}" for word in WORDS] + WORDS)
    return definition | {"added_tokens": [special("<|endoftext|>", len(definition["model"]["vocab"]))]}


def sentencepiece():
    """As Llama 2's is built: no splitting into words, bytes for unknown letters, and a start token."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set("".join(WORDS) + "▁é"))]
    vocab = {token: index for index, token in enumerate(tokens)}
    model = {"type": "BPE", "unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True, "vocab": vocab}
    model["merges"] = [" ".join(pair) for pair in _learn(vocab, [f"▁{word}" for word in WORDS] + ["▁▁▁"])]

    def replace(old, new):
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return byte_definition() | {
        "added_tokens": [special(token, index) for index, token in enumerate(tokens[:3])],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
        "pre_tokenizer": None,
        "post_processor": template(("<s>", 1)),
        "decoder": {
            "type": "Sequence",
            "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
        "model": model,
    }


def unigram(pieces=PIECES):
    """As T5's is built."""
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0 - i / 100] for i, piece in enumerate(pieces)]}
    return byte_definition() | {"pre_tokenizer": METASPACE, "decoder": METASPACE, "model": model}


def save(definition, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return str(folder / "tokenizer.json")
