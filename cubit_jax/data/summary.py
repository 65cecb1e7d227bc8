"""A few lines that say what was read, so that a wrong reading shows before it is trained on."""

import posixpath
from collections import Counter

from cubit_jax.data.contents import Contents
from cubit_jax.data.formats import named_format
from cubit_jax.data.sample import Streamed
from cubit_jax.data.store import Store

SHOWN = 100  # Characters of the first document.


def describe_files(label: str, contents: Contents | None) -> list[str]:
    if contents is None:
        return [f"Corpus {label}: a token store"]
    kinds = Counter(named_format(file).name for file in contents.files)
    archives = {file.archive for file in contents.files if file.archive}
    size = sum(file.size for file in contents.files)
    line = ", ".join(_count(number, f"{kind} file") for kind, number in kinds.most_common())
    line += f" in {_count(len(archives), 'archive')}" if archives else ""
    lines = [f"Corpus {label}: {line}, " + (f"{size / 1e6:,.1f} MB" if size >= 10**5 else _count(size, "byte"))]
    if contents.left_out:
        lines.append("  Left out: " + "; ".join(f"{_names(paths)} ({why})" for why, paths in contents.left_out.items()))
    return lines


def describe_splits(part: Store | Streamed, contents: Contents | None, trained: float | None = None) -> list[str]:
    """`trained` is the number of this corpus's tokens that a run will see."""
    if isinstance(part, Store):
        tokens, held, about = part.tokens, int(part.scored[:, 1].sum()), ""
        source = _count(len(part.scored), "document" if part.manifest else "passage")
        start = part.training(0, min(SHOWN, part.tokens))
    else:
        held_bytes = sum(document.size * part.share(document) for document in part.held)
        tokens, held, about = part.tokens_in(part.bytes), part.tokens_in(held_bytes), "about "
        source = _count(len(part.held), "document")
        start = part.divide(part.first, part.tokenizer.encode_start(part.first.text, 2**12))[0][:SHOWN]
    training = f"  Training: {about}{_count(tokens, 'token')}"
    if trained is not None and tokens:
        training += f", of which this run sees {about}{trained / tokens:.2f} epochs"
    if contents and contents.validation:
        source = _names([file.place for file in contents.validation])
    validation = f"{about}{_count(held, 'token')} from {source}" if held else "none, so there is no validation loss"
    if isinstance(part, Store) and (copies := len(part.held) - len(part.scored)):
        validation += f". Also kept from training, as copies of them: {_count(copies, 'document')}"
    return [training, f"  Validation: {validation}", f"  Begins: {part.tokenizer.decode(start)[:SHOWN]!r}"]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def _names(paths: list[str]) -> str:
    shown = ", ".join(posixpath.basename(path) for path in paths[:2])
    return shown if len(paths) <= 2 else f"{shown} and {len(paths) - 2:,} more"
