"""Other tools' token files, read as a store: those of llm.c, nanoGPT and Megatron."""

import re
import struct
from itertools import pairwise

import numpy as np

from cubit_jax.data import split
from cubit_jax.data.contents import Contents
from cubit_jax.data.files import File, find
from cubit_jax.data.rules import Rules
from cubit_jax.data.store import BLOCK, Shard, Store, allow_open_files, sha
from cubit_jax.data.tokenizer import Tokenizer, digest
from cubit_jax.util.errors import DamageError, UserError

LLMC = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
MEGATRON = {4: "<i4", 8: "<u2"}
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Then each sequence's length, its offset, and each document's sequence.
VALIDATION = re.compile(r"(\b|_)val(id|idation)?(\b|_)")
MOST_HELD = 2**23


class Divided(Shard):
    """A shard that reads as if an end-of-text token stood before each of `starts`."""

    def __init__(self, shard: Shard, starts: np.ndarray, eot: int):
        super().__init__(shard.file, shard.dtype.str, shard.tokens)
        self.starts, self.marks, self.eot = starts, starts + np.arange(len(starts)), eot
        self.tokens += len(starts)

    def read(self, start: int, stop: int) -> np.ndarray:
        first, last = np.searchsorted(self.marks, [start, stop]).tolist()
        tokens = super().read(start - first, stop - last).astype(np.int32)
        return np.insert(tokens, self.starts[first:last] - (start - first), self.eot)


def open_token_files(label: str, contents: Contents, tokenizer: Tokenizer, fraction: float, rules: Rules) -> Store:
    """Holds out the files that are named as validation, or else evenly spaced passages."""
    allow_open_files()
    urls, validation = _bin_urls(contents.files), _bin_urls(contents.validation)
    store = Store(label, [_shard(url, tokenizer, rules) for url in urls], tokenizer)
    middles = [store.read((a + b) // 2, min((a + b) // 2 + BLOCK, b)) for a, b in pairwise(store.edges)]
    content = digest(store.edges, sha(np.concatenate(middles).tobytes()))
    named = [urls.index(url) for url in validation]
    named = named or [index for index, shard in enumerate(store.shards) if VALIDATION.search(shard.file.name)]
    if 0 < len(named) < len(urls):
        return store.hold_out(np.array([(store.edges[i], store.shards[i].tokens) for i in named]), content, cut=False)
    total = min(max(int(fraction * store.total), split.wanted(store.total, fraction, rules)), MOST_HELD)
    passages = max(min(rules.passages, total // split.SHORTEST), 1)
    ends = [store.total * (index + 1) // passages for index in range(passages)]
    return store.hold_out(np.array([_passage_before(store, end, total // passages) for end in ends]), content)


def _passage_before(store: Store, end: int, length: int) -> tuple[int, int]:
    """It starts with a document, if one starts in its first half."""
    starts = np.flatnonzero(store.read(end - length, end - length // 2) == store.tokenizer.eot)
    length -= int(starts[0]) if len(starts) else 0
    return end - length, length


def _bin_urls(files: list[File]) -> list[str]:
    return list(dict.fromkeys(file.url[:-4] + ".bin" if file.name.endswith(".idx") else file.url for file in files))


def _shard(url: str, tokenizer: Tokenizer, rules: Rules) -> Shard:
    if (file := find(url)) is None:
        raise UserError(f"{url} is missing, and its .idx file is of no use alone.")
    if index := find(url[:-4] + ".idx"):
        return _megatron(file, index, tokenizer.eot, rules)
    head = file.read(0, 1024)
    magic, version, tokens = struct.unpack("<iiI", head[:12].ljust(12))
    if (magic, version) in LLMC:
        return Shard(file, LLMC[magic, version], tokens, header=1024)
    # Ids of 32 bits would read as 16-bit ids with every second one near 0.
    if file.size % 2 or tokenizer.vocab_size > 2**16 or np.frombuffer(head, "<u2")[1::2].max(initial=0) < 4:
        raise UserError(
            f"{url} has neither an llm.c header nor a Megatron .idx file beside it, so it must hold 16-bit ids as "
            "nanoGPT's files do, for a tokenizer of at most 65,536 tokens. It does not."
        )
    return Shard(file, "<u2", file.size // 2)


def _megatron(file: File, index: File, eot: int, rules: Rules) -> Shard:
    size = MEGATRON_HEADER.size
    magic, version, code, sequences, documents = MEGATRON_HEADER.unpack(index.read(0, size).ljust(size))
    if magic != b"MMIDIDX\0\0" or version != 1 or code not in MEGATRON:
        raise UserError(f"{index.url} is not a Megatron index of version 1 with uint16 or int32 tokens.")
    offsets_at, documents_at, width = size + 4 * sequences, size + 12 * sequences, np.dtype(MEGATRON[code]).itemsize
    if index.size < documents_at + 8 * documents:
        raise DamageError(f"{index.url} is cut short.")
    if not sequences:
        return Shard(file, MEGATRON[code], 0)

    def numbers(at: int, count: int, dtype: str = "<i8") -> np.ndarray:
        return np.frombuffer(index.read(at, at + count * np.dtype(dtype).itemsize), dtype)

    def starts(count: int) -> np.ndarray:
        """The first token of each of the first documents."""
        firsts = np.append(0, numbers(documents_at, count))
        firsts = firsts[(firsts >= 0) & (firsts < sequences)]
        found = np.unique(numbers(offsets_at, firsts.max() + 1)[firsts] // width)
        return found[found < shard.tokens]

    last_start, last_length = numbers(documents_at - 8, 1)[0] // width, numbers(offsets_at - 4, 1, "<i4")[0]
    shard = Shard(file, MEGATRON[code], int(last_start + last_length))
    if not rules.by_index:
        return shard
    marked = [eot in shard.read(start - 1, start + 1) for start in starts(min(documents, 17))[1:].tolist()]
    return shard if all(marked) else Divided(shard, starts(documents), eot)
