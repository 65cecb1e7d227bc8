"""Hugging Face tokenizers, and bytes as one of them."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import tokenizers
from etils import epath

from cubit_jax.data.network import describe, passes
from cubit_jax.util.errors import PassingError, UserError

END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>")
PROBE = "Cubit's 12345 ﬁne CAFÉS, cafe\u0301s\n\n\t  and 核 🙂."
CUT = re.compile(r"(?<=[A-Za-z]) (?=[A-Za-z])")
CUT_EVERY = 2**16


class Tokenizer:
    """Text to ids and back. It adds no special token, and no text encodes to `eot`."""

    def __init__(self, inner: tokenizers.Tokenizer, end: str | None = None):
        inner.no_padding()
        inner.no_truncation()
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None
        known = [token for token in (end, *END_TOKENS) if token and inner.token_to_id(token) is not None]
        self._end = (known or END_TOKENS)[0]
        inner.add_special_tokens([tokenizers.AddedToken(self._end, special=True, normalized=False)])
        inner.encode_special_tokens = True  # Which means: read them as ordinary text.
        self.inner, self._vocab = inner, inner.get_vocab()
        self.eot: int = self._vocab[self._end]
        self.vocab_size: int = max(self._vocab.values()) + 1
        self.dtype = np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")
        self._bytes = self._vocab == {**_byte_vocab(), END_TOKENS[0]: 256} and inner.normalizer is None
        self._bytes &= inner.encode(PROBE, add_special_tokens=False).ids == list(PROBE.encode())
        self._cuts = _splits_at_spaces(inner)
        self.hub_name: str | None = None

    @cached_property
    def fingerprint(self) -> str:
        """Of the vocabulary and of behaviour, since the file's layout changes with the library's version."""
        merges = json.loads(self.inner.to_str())["model"].get("merges")
        return digest(sorted(self._vocab.items()), merges, self.eot, self.encode([PROBE])[0].tolist())

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self._bytes:
            return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]
        parts = [list(_cut(text)) if self._cuts else [text] for text in texts]
        encoded = self.inner.encode_batch_fast(list(chain.from_iterable(parts)), add_special_tokens=False)
        arrays = (np.fromiter(part.ids, np.int32, len(part)) for part in encoded)
        rows = [next(arrays) if len(own) == 1 else np.concatenate(list(islice(arrays, len(own)))) for own in parts]
        return [self._spell_out(text) if self.eot in row else row for text, row in zip(texts, rows, strict=True)]

    def _spell_out(self, text: str) -> np.ndarray:
        """A Unigram model finds the end token in its own vocabulary, unless it meets the spelling in two halves."""
        halves = re.split(f"(?<={re.escape(self._end[:1])})(?={re.escape(self._end[1:])})", text)
        encoded = self.inner.encode_batch_fast(halves, add_special_tokens=False)
        return np.array([token for half in encoded for token in half.ids if token != self.eot], np.int32)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self.inner.decode(np.asarray(ids, np.int64).tolist(), skip_special_tokens=False)

    def byte_lengths(self) -> np.ndarray:
        """The UTF-8 bytes that each token stands for in running text, and 0 for `eot`."""
        lengths = np.zeros(self.vocab_size, np.int32)
        byte_level = '"ByteLevel"' in json.dumps(json.loads(self.inner.to_str())["decoder"])
        added = self.inner.get_added_tokens_decoder()
        for token, index in self._vocab.items():
            if index in added:
                lengths[index] = len(token.encode())
            elif byte_level:
                lengths[index] = len(token)
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                lengths[index] = 1
            else:  # Decoders drop the space before a first token, so decode it as a second.
                lengths[index] = len(self.decode([self.eot, index]).encode()) - len(self._end.encode())
        lengths[self.eot] = 0
        return lengths

    def save(self, folder: epath.PathLike) -> None:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self._end}
        (folder := epath.Path(folder)).mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "tokenizer.json").write_bytes(self.inner.to_str().encode())


def digest(*values: Any) -> str:
    """A short, stable name for plain data."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def load_tokenizer(name: epath.PathLike) -> Tokenizer:
    """`bytes`, a hub name, a tokenizer.json, or a folder that holds one."""
    name = os.path.expanduser(name)
    if name == "bytes":
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(_byte_vocab(), []))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        return Tokenizer(inner)
    path, on_hub = epath.Path(name), is_hub_name(name)
    try:
        if on_hub:
            path = _download(name)
        elif path.is_dir():
            path /= "tokenizer.json"
        settings = path.parent / "tokenizer_config.json"
        contents = path.read_bytes(), settings.read_bytes() if settings.exists() else b"{}"
    except Exception as error:  # The hub's client and each file system have exceptions of their own.
        if passes(error):
            raise PassingError(f"Cannot load the tokenizer {name} ({describe(error)}).") from None
        raise _unusable(name, error) from None
    try:
        tokenizer = parse_tokenizer(*contents)
    except Exception as error:  # The library raises bare exceptions.
        raise _unusable(name, error) from None
    tokenizer.hub_name = name if on_hub else None
    return tokenizer


def is_hub_name(name: str) -> bool:
    shaped = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(?<!\.json)", name)
    return bool(shaped) and name != "bytes" and not os.path.exists(name)


def _unusable(name: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot load the tokenizer {name}: {str(error).strip().splitlines()[0]}\n"
        "Give `bytes`, a hub name such as openai-community/gpt2, a tokenizer.json or a folder that holds one."
    )


def parse_tokenizer(definition: bytes, settings: bytes) -> Tokenizer:
    """From the contents of tokenizer.json and tokenizer_config.json."""
    end = json.loads(settings).get("eos_token")
    inner = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
    return Tokenizer(inner, end["content"] if isinstance(end, dict) else end)


def _download(name: str) -> epath.Path:
    """The cached copy comes first, so that a restart needs no network and sees the same revision."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    found = {file: try_to_load_from_cache(name, file) for file in ("tokenizer.json", "tokenizer_config.json")}
    if None not in found.values() and isinstance(found["tokenizer.json"], str):
        return epath.Path(found["tokenizer.json"])
    path = epath.Path(hf_hub_download(name, "tokenizer.json"))
    with suppress(errors.RemoteEntryNotFoundError):
        hf_hub_download(name, "tokenizer_config.json")
    return path


def _byte_vocab() -> dict[str, int]:
    """Byte-level tokenizers write a printable byte as itself, and the others as code points from 256."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spare = (letter for letter in alphabet if ord(letter) > 255)
    return {chr(byte) if chr(byte) in alphabet else next(spare): byte for byte in range(256)}


def _splits_at_spaces(inner: tokenizers.Tokenizer) -> bool:
    """Whether cutting a text before a space between two letters leaves its tokens as they were."""
    if inner.pre_tokenizer is None or not isinstance(inner.normalizer, tokenizers.normalizers.NFC | None):
        return False
    added = [token for token in inner.get_added_tokens_decoder().values() if not token.special]
    whole, left, right = ([word for word, _ in inner.pre_tokenizer.pre_tokenize_str(x)] for x in ("a b", "a", " b"))
    return whole == left + right and not any(
        token.rstrip or re.search("[A-Za-z] | [A-Za-z]", token.content) for token in added
    )


def _cut(text: str) -> Iterator[str]:
    """The library spends one core and some 100 bytes a character on a text, so a book goes in by the chapter."""
    start = 0
    while match := CUT.search(text, start + CUT_EVERY):
        yield text[start : match.start()]
        start = match.start()
    yield text[start:]
