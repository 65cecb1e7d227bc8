"""What a comparison needs from a run folder."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from etils import epath

from cubit_jax.config.schema import effect_of
from cubit_jax.run.divergence import divergence
from cubit_jax.run.folder import Run
from cubit_jax.run.metrics import log_ends, read_metrics
from cubit_jax.run.results import kept
from cubit_jax.util.errors import DamageError, UserError


class Measure(NamedTuple):
    """Two figures may be compared only if their measures are equal."""

    kind: str  # loss, validation_loss, equal, task or probe.
    basis: str  # What was scored, in words.
    column: int | str  # A length, or a task and its metric.
    fingerprint: str = ""


@dataclass(frozen=True)
class Record:
    run: Run
    lines: list[dict[str, Any]]
    state: Literal["finished", "unfinished", "diverged"]
    figures: dict[Measure, float]  # At the last step. NaN stands for any value that was not finite.
    notes: list[str]
    positions: dict[Measure, dict[int, float]] = field(default_factory=dict)  # A loss, by each part's last position.

    @property
    def finished(self) -> bool:
        return self.state == "finished"

    @property
    def validation_basis(self) -> str:
        return _validation_basis(self.run)

    def series(self, key: str) -> dict[int, dict[str, Any]]:
        return {line["step"]: line for line in self.lines if key in line}


def _validation_basis(run: Run) -> str:
    train, data = run.config.train, run.config.data
    scored = min(train.validation_batches * data.batch_size * data.seq_len, data.validation_tokens)
    return f"up to {scored:,} of {data.validation_tokens:,} validation tokens, at the training length"


def read_record(folder: epath.Path) -> Record:
    try:
        return _record(Run.open(folder))
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamageError(f"{folder} has a damaged run.json, log or results file ({error!r}).") from None


def _record(run: Run) -> Record:
    lines, name, train, data = read_metrics(run.folder), run.folder.name, run.config.train, run.config.data
    results = kept(run.folder)
    ends, notes = log_ends(run.folder), []
    step = ends.step
    if run.facts["corpus"] is None:  # Imported, so not trained here.
        step = max((content["step"] for _, content in results), default=0)
    elif how := divergence(ends, vars(train)):
        return Record(run, lines, "diverged", {}, [f"{name} diverged, so it is not ranked: {how}."])
    elif step < train.steps:
        note = f"{name} is unfinished, so it is not ranked: it has logged step {step:,} of {train.steps:,}."
        return Record(run, lines, "unfinished", {}, [note])
    if (saved := run.facts["checkpoint"]) and saved["step"] == step and saved["weights"]:
        own = [(kind, x) for kind, x in results if x["step"] != step or x.get("weights") in (None, saved["weights"])]
        if len(own) < len(results):
            notes.append(f"{name} holds results that were measured on other weights, which are left out.")
        results = own
    figures, positions = {}, {}
    for line in lines:
        if line["step"] == step and "validation_loss" in line:
            figures[Measure("validation_loss", _validation_basis(run), data.seq_len)] = line["validation_loss"]
    for kind, content in results:
        for row in content["results"] if content["step"] == step else ():
            figures |= (found := dict(_figures(kind, content, row)))
            if row.get("by_position"):
                positions[next(iter(found))] = {part["last"]: part["loss"] for part in row["by_position"]}
    if results and all(content["step"] != step for _, content in results):
        notes.append(f"{name} was evaluated only before its last step. Evaluate it again.")
    for change in run.facts.get("changes", ()):
        if change["step"] and effect_of(change["change"].split()[0]).changes_learning:
            notes.append(f"{name} changed at step {change['step']:,}: {change['change']}.")
    finite = {key: float(x) if x is not None and math.isfinite(x) else math.nan for key, x in figures.items()}
    return Record(run, lines, "finished", finite, notes, positions)


def _figures(kind: str, content: dict[str, Any], row: dict[str, Any]) -> Iterator[tuple[Measure, float | None]]:
    """Of one row of a result. The whole comes before its parts."""
    applied = "".join(f", with {key}={json.dumps(x)}" for key, x in content.get("applied", {}).items())
    if kind == "tasks":
        basis = f"at most {content['limit']:,} items a task" if content["limit"] else "every item"
        basis += f", reading at most {content['max_length']:,} tokens" if "max_length" in content else ""
        basis += ", each at a document's start" if content.get("starts_document") else ""
        yield Measure("task", basis, f"{row['task']} {row['metric']}", row["fingerprint"]), row["value"]
    elif kind == "probe":
        basis = f"{content['probe']} at length {row['length']:,}{applied}"
        basis += f", where chance is {row['chance']:.4f} and the best score {row['best']:.4f}"
        yield Measure("probe", basis, int(row["difficulty"]), row["fingerprint"]), row["accuracy"]
    else:
        part = f", the last {content['last']:,} of every {content['span']:,}" if content["last"] else ""
        basis = f"{row['tokens']:,} tokens of stream {content['stream'][:12]}{part}{applied}"
        yield Measure("loss", basis, int(row["length"]), content["tokenizer"]), row["loss"]
        for corpus, own in (row.get("by_corpus") or {}).items():
            within = f"{basis}, of which {own['tokens']:,} are from {corpus}"
            yield Measure("loss", within, int(row["length"]), content["tokenizer"]), own["loss"]
