"""Which of a source's files are trained on, which are the validation set, and which are left out."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from cubit_jax.config.data import Source
from cubit_jax.data import archives, formats, tfds
from cubit_jax.data.files import File
from cubit_jax.data.listing import HIDDEN, LeaveOut, list_files
from cubit_jax.data.rules import Rules
from cubit_jax.util.errors import UserError

RECORDS = re.compile(r"\.(parquet$|bin$|jsonl|ndjson|json\.)")
PAPERWORK = re.compile(r"(readme|licen[cs]e)(\.\w+)?|_success|dataset_infos?\.json")
SETTINGS = re.compile(
    r"(config|tokenizer|tokenizer_config|special_tokens_map|state|dataset_dict|dataset-metadata)\.(json|ya?ml)"
    r"|cache-.*\.arrow|meta\.pkl"
)
# The words of the Hugging Face hub, and the characters that it sets them apart with.
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
DELIMITERS = re.compile(r"[-._ 0-9]+")


@dataclass(frozen=True)
class Contents:
    training: list[File]
    validation: list[File]  # If there are none, the validation set is drawn from the training files.
    left_out: dict[str, list[str]]  # Paths, by the reason.

    @property
    def files(self) -> list[File]:
        return self.training + self.validation

    @property
    def tokenized(self) -> bool:
        return all(map(_is_tokens, self.training))


def read_contents(source: Source, rules: Rules, splits: bool = True) -> Contents:
    """Without `splits`, every part counts as training text, whatever its name."""
    left_out: dict[str, list[str]] = defaultdict(list)

    def leave_out(reason: str, path: str) -> None:
        left_out[reason].append(path)

    files = _data_files(source.paths, rules, splits and rules.by_name, leave_out)
    if not files:
        raise UserError(f"{source.label} holds no files, apart from hidden ones, token stores and run folders.")
    parts = _parts(files) if splits and rules.by_name else dict.fromkeys(files)
    if any(_is_tokens(file) and parts[file] == "train" for file in files):
        files = _without(files, lambda file: not _is_tokens(file), "beside token files", leave_out)
    files = _without(files, lambda file: parts[file] == "test", "the test split", leave_out)
    validation = [file for file in files if parts[file] == "validation"]
    if source.validation_path:
        named = validation
        validation = _data_files(source.validation_paths, rules, False, leave_out)
        replaced = set(named) - set(validation)
        files = _without(files, replaced.__contains__, "replaced by data.validation_path", leave_out)
    held = {file.url for file in validation}
    if not (training := [file for file in files if file.url not in held]):
        raise UserError(f"All of {source.label} is in data.validation_path, which leaves nothing to train on.")
    contents = Contents(training, validation, dict(left_out))
    if any(_is_tokens(file) != contents.tokenized for file in validation):
        raise UserError(f"The training and validation files of {source.label} must both be text, or both be tokens.")
    return contents


def _is_tokens(file: File) -> bool:
    return formats.named_format(file) is formats.TOKENS and not file.archive


def _without(files: list[File], drops: Callable[[File], object], reason: str, leave_out: LeaveOut) -> list[File]:
    """Drops nothing if that would leave nothing, since those files are then what was asked for."""
    kept = [file for file in files if not drops(file)]
    if kept:
        for file in filter(drops, files):
            leave_out(reason, file.place)
    return kept or files


def _data_files(paths: list[str], rules: Rules, all_splits: bool, leave_out: LeaveOut) -> list[File]:
    """Each file once, with archives opened, and without the paperwork that lies beside data."""
    files: dict[str, File] = {}
    for path in paths:
        found = tfds.shards(path, all_splits) if path.startswith("tfds://") else list_files(path, leave_out)
        if any(tfds.SHARD.search(file.path) for file in found):
            found = tfds.choose(found, all_splits)
        found = [member for file in found for member in _unfolded(file, leave_out)]
        if rules.by_name or any(RECORDS.search(file.name) for file in found):
            found = _without(found, lambda file: PAPERWORK.fullmatch(file.name), "paperwork", leave_out)
        if rules.by_name:
            found = _without(found, lambda file: SETTINGS.fullmatch(file.name), "settings or a cache", leave_out)
        files |= {file.url: file for file in found}
    if rules.by_name:  # A shell's `*` names the README too.
        return _without(list(files.values()), lambda file: PAPERWORK.fullmatch(file.name), "paperwork", leave_out)
    return list(files.values())


def _unfolded(file: File, leave_out: LeaveOut) -> list[File]:
    if not archives.ARCHIVE.search(file.name):
        return [file]
    inside = len(file.place) + 1
    return _without(archives.members(file), lambda member: HIDDEN.search(member.place[inside:]), "hidden", leave_out)


def _parts(files: list[File]) -> dict[File, str | None]:
    """The split that each file's path names, below the folder that holds them all. Without a training split, none."""
    root = len(posixpath.commonprefix([file.place for file in files]).rpartition("/")[0])
    code = {file for file in files if formats.CODE.search(file.name) and formats.named_format(file) is formats.TEXT}
    parts = {}
    for file in files:
        *folders, name = file.place[root:].split("/")
        parts[file] = _part(folders if file in code else [*folders, name])  # A train.py is no split.
    training = {file for file in files if parts[file] == "train"}
    in_a_program = training <= code and None in parts.values()  # Nor is a package named train among others.
    return parts if training and not in_a_program else dict.fromkeys(files)


def _part(names: list[str]) -> str | None:
    """The outermost name that is just a split's decides, or else the outermost that holds the name of one split."""
    for name in names:
        if len(words := _words(name.partition(".")[0]) - {"of"}) == 1 and words <= SPLITS.keys():
            return SPLITS[words.pop()]
    named = [{SPLITS[word] for word in _words(name) if word in SPLITS} for name in names]
    for splits in named:
        if len(splits) == 1:
            return splits.pop()
    return "test" if {"validation", "test"} in named else None


def _words(name: str) -> set[str]:
    """A title with spaces keeps its capitals, so that The Great Train Robbery names no split."""
    name = re.sub(r" \(\d+\)", "", name)  # A browser numbers a second download so.
    return set(DELIMITERS.split(name if " " in name else name.lower())) - {""}
