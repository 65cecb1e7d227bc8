"""TensorFlow Datasets that are built already, read without TensorFlow."""

import os
import posixpath
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

from cubit_jax.data.files import PIECE_BYTES, File, Piece, list_files
from cubit_jax.util.errors import PassingError, UserError

SHARD = re.compile(r"-(?P<split>\w+)\.(?P<format>array_record|tfrecord|riegeli|parquet)-\d+-of-\d+$")
REMEDY = "Build it with `tfds build {} --file_format=array_record`, and set TFDS_DATA_DIR if it lies elsewhere."


def shards(url: str) -> list[File]:
    """The files of `tfds://NAME` or `tfds://NAME@SPLIT`. Nothing is downloaded."""
    from tensorflow_datasets.core import read_only_builder

    name, _, split = url.removeprefix("tfds://").partition("@")
    try:
        folder = read_only_builder.builder_from_files(name, data_dir=os.environ.get("TFDS_DATA_DIR")).data_dir
    except Exception as error:  # TFDS has exceptions of its own.
        raise UserError(f"TFDS cannot open {name}: {str(error).split('. ')[0]}. {REMEDY.format(name)}") from None
    return one_split(list_files(str(folder)), split or "train")


def one_split(files: list[File], split: str = "") -> list[File]:
    """Of a data set's files, the shards of the given split, else of the only one, else of `train`."""
    found = {file: match["split"] for file in files if (match := SHARD.search(file.path))}
    splits = sorted(set(found.values()))
    split = split or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise UserError(f"{posixpath.dirname(files[0].url)} has no split {split!r}, only {', '.join(splits)}.")
    chosen = [file for file in found if found[file] == split]
    if len(chosen) % int(chosen[0].path.rpartition("-")[2]):
        raise UserError(f"Some shards of the split of {chosen[0].url} are missing. Build or copy it again.")
    return chosen


@lru_cache
def _builder(folder: str) -> Any:
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder_from_directory(folder)
    except Exception as error:
        raise UserError(f"TFDS cannot open {folder}: {error}\n{REMEDY.format('NAME')}") from None
    if (form := getattr(builder.info.file_format, "value", "tfrecord")) != "array_record":
        raise UserError(f"{folder} is in the {form} format, which cannot be read here. {REMEDY.format(builder.name)}")
    return builder


def pieces(file: File) -> list[Piece]:
    """Ranges of a shard's records, numbered through the whole split."""
    match = SHARD.search(file.path)
    assert match is not None
    builder = _builder(posixpath.dirname(file.url))
    lengths, shard = builder.info.splits[match["split"]].shard_lengths, int(file.path.split("-")[-3])
    first, records = sum(lengths[:shard]), lengths[shard]
    parts = min(file.size // PIECE_BYTES + 1, records)
    edges = [first + records * part // parts for part in range(parts + 1)] if parts else []
    return [Piece(_read, file, file.size // parts, a, b, (builder, match["split"])) for a, b in pairwise(edges)]


def _read(piece: Piece, fields: list[str], first: int) -> Iterator[tuple[int, Any, int]]:
    builder, split = piece.handle
    try:
        records = builder.as_data_source(split=f"{split}[{piece.start}:{piece.stop}]")
        found = records.__getitems__(range(first, len(records)))
    except Exception as error:  # The reader does not tell damage from a failed read, so neither may be skipped.
        raise PassingError(
            f"Cannot read {piece.file.url} ({error}). If that lasts, build the data set again."
        ) from None
    for number, record in enumerate(found, first):
        yield number, record, piece.size * (number + 1) // len(records)
