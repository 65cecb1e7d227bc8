"""Hugging Face tokenizers, and bytes as one of them."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from etils import epath

from cubit_jax.data.encoders import COMPILES, encoder
from cubit_jax.data.network import describe, passes
from cubit_jax.util.errors import PassingError, UserError
from cubit_jax.util.hub import download, is_hub_name

END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>")
PROBE = "Cubit's 12345 ﬁne CAFÉS, cafe\u0301s\n\n\t  and 核 🙂."
MARGIN = 1024  # No tokenizer looks this many tokens ahead.


class Tokenizer:
    """Text to ids and back. `eot` starts each document, and `encode` neither adds nor yields it.

    `definition` is the content of a tokenizer.json. It is edited and saved as plain data, because each version of the
    library writes a format of its own. An imported model's tokenizer names its `start`. If that is not its `end`, then
    `end` closes each document.
    """

    def __init__(self, definition: dict[str, Any], end: str | None = None, start: str | None = None):
        ids = listed_ids(definition)
        self.end = next((x for x in (end, *END_TOKENS) if x in ids), END_TOKENS[0])
        self.start, self.imported = start or self.end, start is not None
        self.starts_prompts = not self.imported  # A run or an export records this, and version 0.1.0 did not.
        marks = {token: ids.get(token, max(ids.values()) + 1) for token in (self.start, self.end)}
        self.definition = _for_training(definition, marks)
        self._json = json.dumps(self.definition, ensure_ascii=False, separators=(",", ":"))
        self._encoder = encoder(self._json)
        self._vocab: dict[str, int] = self._encoder.library.get_vocab()
        self.eot, self.end_id = self._vocab[self.start], self._vocab[self.end]
        self.closing = [self.end_id] if self.end_id != self.eot else []
        self.vocab_size = max(self._vocab.values()) + 1
        self.dtype = np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")
        self.special_ids = {self._vocab[x["content"]] for x in self.definition["added_tokens"] if x.get("special")}
        self.hub_name: str | None = None
        self._bytes = self._vocab == {**_byte_vocab(), END_TOKENS[0]: 256} and not definition.get("normalizer")
        self._bytes &= self._encoder.encode([PROBE])[0].tolist() == list(PROBE.encode())

    @cached_property
    def fingerprint(self) -> str:
        """Of the vocabulary and of behaviour, since the file's layout changes with the library's version."""
        merges = self.definition["model"].get("merges")
        if merges is not None:
            pairs = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in merges]
            merges = list(dict.fromkeys(reversed(pairs)))[::-1]  # Of a repeated merge, the library keeps the last.
        return digest(sorted(self._vocab.items()), merges, self.eot, self.encode([PROBE])[0].tolist(), *self.closing)

    @cached_property
    def opening(self) -> str | None:
        """The token that the library would put before every text, as Llama's tokenizer does."""
        plain, whole = (self._encoder.encode_marked("a", framed) for framed in (False, True))
        return (
            None if whole[: len(plain)] == plain else next(x for x, index in self._vocab.items() if index == whole[0])
        )

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self._bytes:
            return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]
        pairs = zip(texts, self._encoder.encode(texts), strict=True)
        marks = self.eot, *self.closing
        return [self._spell_out(text) if any(mark in row for mark in marks) else row for text, row in pairs]

    def encode_documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        rows = self.encode(texts)
        return [np.append(row, np.int32(self.end_id)) for row in rows] if self.closing else rows

    def encode_prompt(self, text: str, framed: bool = True) -> list[int]:
        """The ids that transformers gives, for which a text may spell special tokens.

        If `framed`, an imported tokenizer adds what its own files say, and any other starts a document.
        """
        ids = self._encoder.encode_marked(text, framed and self.imported)
        opens = self.starts_prompts or (not self.imported and self.opening == self.start)
        return [self.eot, *ids] if framed and opens else ids

    def encode_start(self, text: str, limit: int) -> np.ndarray:
        """The first `limit` tokens, without the work of encoding all of a long text."""
        length = 4 * (limit + MARGIN)
        while len(row := self.encode([text[:length]])[0]) < limit + MARGIN and length < len(text):
            length *= 2
        return row[:limit]

    def _spell_out(self, text: str) -> np.ndarray:
        """A Unigram model finds a special token in its own vocabulary, unless it meets the spelling in two halves."""
        cuts = "|".join(f"(?<={re.escape(x[:1])})(?={re.escape(x[1:])})" for x in {self.start, self.end})
        tokens = np.concatenate(self._encoder.encode(re.split(cuts, text)))
        return tokens[(tokens != self.eot) & (tokens != self.end_id)]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self._encoder.library.decode(np.asarray(ids, np.int64).tolist(), skip_special_tokens=False)

    def byte_lengths(self) -> np.ndarray:
        """The UTF-8 bytes that each token stands for in running text, and 0 for those that mark documents."""
        lengths = np.zeros(self.vocab_size, np.int32)
        byte_level = '"ByteLevel"' in json.dumps(self.definition.get("decoder"))
        added = {token["content"] for token in self.definition["added_tokens"]}
        for token, index in self._vocab.items():
            if token in added:
                lengths[index] = len(token.encode())
            elif byte_level:
                lengths[index] = len(token)
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                lengths[index] = 1
            else:  # Decoders drop the space before a first token, so decode it as a second.
                lengths[index] = len(self.decode([self.eot, index]).encode()) - len(self.start.encode())
        lengths[[self.eot, self.end_id]] = 0
        return lengths

    def save(self, folder: epath.PathLike) -> None:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self.end}
        if self.imported:
            settings |= {"bos_token": self.start, "document_start": self.start}
        (folder := epath.Path(folder)).mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "tokenizer.json").write_bytes(self._json.encode())


def listed_ids(definition: dict[str, Any]) -> dict[str, int]:
    vocab = definition["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}
    return ids | {token["content"]: token["id"] for token in definition.get("added_tokens", [])}


def special_token(content: str, index: int) -> dict[str, Any]:
    """An entry of `added_tokens`."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": index, "content": content, **flags, "special": True}


def _for_training(definition: dict[str, Any], marks: dict[str, int]) -> dict[str, Any]:
    """With no padding, truncation or dropout, and with `marks` as special tokens."""
    given = {token["content"]: token for token in definition.get("added_tokens", [])}
    special = {x: special_token(x, index) | given.get(x, {}) | {"special": True} for x, index in marks.items()}
    added = sorted((given | special).values(), key=lambda token: token["id"])
    model = definition["model"] | ({"dropout": None} if "dropout" in definition["model"] else {})
    return definition | {"padding": None, "truncation": None, "added_tokens": added, "model": model}


def digest(*values: Any) -> str:
    """A short, stable name for plain data."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def load_tokenizer(name: epath.PathLike) -> Tokenizer:
    """`bytes`, a hub name, a tokenizer.json, or a folder that holds one."""
    name = os.path.expanduser(name)
    if name == "bytes":
        return Tokenizer(byte_definition())
    path, on_hub = epath.Path(name), is_hub_name(name)
    try:
        if on_hub:
            path = _download(name)
        elif path.is_dir():
            path /= "tokenizer.json"
        settings = path.parent / "tokenizer_config.json"
        contents = path.read_bytes(), settings.read_bytes() if settings.exists() else b"{}"
    except Exception as error:  # The hub's client and each file system have exceptions of their own.
        if isinstance(error, PassingError) or passes(error):
            raise PassingError(f"Cannot load the tokenizer {name} ({describe(error)}).") from None
        raise _unusable(name, error) from None
    try:
        tokenizer = parse_tokenizer(*contents)
    except Exception as error:  # The library raises bare exceptions.
        raise _unusable(name, error) from None
    tokenizer.hub_name = name if on_hub else None
    return tokenizer


def _unusable(name: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot load the tokenizer {name}: {describe(error)}\n"
        "Give `bytes`, a hub name such as openai-community/gpt2, a tokenizer.json or a folder that holds one."
    )


def parse_tokenizer(definition: bytes, settings: bytes) -> Tokenizer:
    """From the contents of tokenizer.json and tokenizer_config.json."""
    end, start = map(json.loads(settings).get, ("eos_token", "document_start"))
    content = json.loads(definition)
    if content.get("version", "1.0") != "1.0" and not COMPILES:
        raise UserError("This tokenizer.json was written by tokenizers 1.0 or later, which is not installed.")
    return Tokenizer(content, end["content"] if isinstance(end, dict) else end, start)


def _download(name: str) -> epath.Path:
    if not (path := download(name, "tokenizer.json")):
        raise ValueError("the hub has no tokenizer.json for it")
    download(name, "tokenizer_config.json")
    return epath.Path(path)


def byte_definition() -> dict[str, Any]:
    """The tokenizer.json of `bytes`, before its end token is added."""
    letters = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": letters,
        "post_processor": None,
        "decoder": letters.copy(),
        "model": {"type": "BPE", "vocab": _byte_vocab(), "merges": []},
    }


def _byte_vocab() -> dict[str, int]:
    """Byte-level tokenizers write a printable byte as itself, and the others as code points from 256."""
    spare = map(chr, range(256, 512))
    return {chr(byte) if chr(byte).isprintable() and byte != 32 else next(spare): byte for byte in range(256)}
