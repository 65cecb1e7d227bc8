"""TensorFlow Datasets that are built already, read without TensorFlow."""

import os
import posixpath
import re
from functools import lru_cache
from itertools import pairwise
from typing import Any

from cubit_jax.data.files import File
from cubit_jax.data.listing import list_files
from cubit_jax.util.errors import PassingError, UserError

SHARD = re.compile(r"-(?P<split>\w+)\.(?P<format>array_record|tfrecord|riegeli|parquet)-\d+-of-\d+$")
REMEDY = "Build it with `tfds build {} --file_format=array_record`, and set TFDS_DATA_DIR if it lies elsewhere."


def shards(url: str, all_splits: bool) -> list[File]:
    """The files of `tfds://NAME` or `tfds://NAME@SPLIT`. Nothing is downloaded."""
    from tensorflow_datasets.core import read_only_builder

    name, _, split = url.removeprefix("tfds://").partition("@")
    try:
        folder = read_only_builder.builder_from_files(name, data_dir=os.environ.get("TFDS_DATA_DIR")).data_dir
    except Exception as error:  # TFDS has exceptions of its own.
        raise UserError(f"TFDS cannot open {name}: {str(error).split('. ')[0]}. {REMEDY.format(name)}") from None
    files = list_files(str(folder))
    return choose(files, all_splits) if all_splits and not split else _one_split(files, split or "train")


def choose(files: list[File], all_splits: bool) -> list[File]:
    """Of a data set's files, the shards to read. With `all_splits`, the validation and test splits' are among them."""
    chosen, splits = _one_split(files), {match["split"] for file in files if (match := SHARD.search(file.path))}
    others = splits & {"val", "valid", "validation", "dev", "test"} if all_splits and len(splits) > 1 else set()
    return chosen + [file for split in sorted(others) for file in _one_split(files, split)]


def _one_split(files: list[File], split: str = "") -> list[File]:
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


def _split_of(file: File) -> tuple[Any, str]:
    match = SHARD.search(file.path)
    assert match is not None
    return _builder(posixpath.dirname(file.url)), match["split"]


def ranges(file: File, parts: int) -> list[tuple[int, int]]:
    """Of a shard's examples, numbered through the whole split."""
    builder, split = _split_of(file)
    lengths, shard = builder.info.splits[split].shard_lengths, int(file.path.split("-")[-3])
    first, records = sum(lengths[:shard]), lengths[shard]
    parts = min(parts, records)
    return list(pairwise(first + records * part // parts for part in range(parts + 1))) if parts else []


def examples(file: File, start: int, stop: int) -> list[dict]:
    builder, split = _split_of(file)
    try:
        return builder.as_data_source(split=f"{split}[{start}:{stop}]").__getitems__(range(stop - start))
    except Exception as error:  # The reader does not tell damage from a failed read, so neither may be skipped.
        raise PassingError(f"Cannot read {file.url} ({error}). If that lasts, build the data set again.") from None
