"""What a comparison needs from a run folder."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from etils import epath

from cubit_jax.config import Config
from cubit_jax.errors import UserError
from cubit_jax.evaluate.results import VERSION
from cubit_jax.train.files import is_run, resolve
from cubit_jax.train.metrics import read_metrics
from cubit_jax.train.run import Run

# These keys change how a run is watched. The fingerprints in run.json stand for the data and the tokenizer.
WATCHING = (
    *("checkpoint.", "train.log_every", "train.validat", "train.stall_timeout", "train.profile"),
    *("data.path", "data.tokenizer", "data.validation_tokens"),
)
# These change how fast it goes. An unset vocabulary is filled in when it starts.
RUNNING = ("mesh.", "model.remat", "model.unroll", "model.implementation", "train.accumulation", "model.vocab_size")
_RESULT = re.compile(r"(perplexity|tasks)-.*\.json")


def experiment(config: Config) -> dict[str, Any]:
    """The settings that decide what is learned."""
    return {key: value for key, value in config.flat().items() if not key.startswith(WATCHING + RUNNING)}


class Measure(NamedTuple):
    """Two figures may be compared only if their measures are equal."""

    kind: str  # loss, validation_loss or task.
    basis: str  # What was scored, in words.
    column: int | str  # A length, or a task and its metric.
    fingerprint: str = ""


@dataclass(frozen=True)
class Record:
    run: Run
    lines: list[dict[str, Any]]
    finished: bool
    figures: dict[Measure, float]  # At the last step. NaN stands for any value that was not finite.
    notes: list[str]

    def series(self, key: str) -> dict[int, dict[str, Any]]:
        return {line["step"]: line for line in self.lines if key in line}


def find_runs(paths: Sequence[str]) -> list[epath.Path]:
    """A folder that is not a run stands for the runs directly inside it."""
    found = []
    for folder in map(resolve, paths):
        inside = [folder] if is_run(folder) else sorted(folder.iterdir()) if folder.is_dir() else []
        if not (runs := [path for path in inside if is_run(path)]):
            raise UserError(f"{folder} is neither a run folder nor a folder of runs: no run.json was found")
        found += runs
    return list(dict.fromkeys(found))


def read_record(folder: epath.Path) -> Record:
    try:
        return _record(Run.open(folder))
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder} has a damaged run.json, log or results file ({error!r}). Restore it") from None


def _record(run: Run) -> Record:
    lines, name, train, data = read_metrics(run.folder), run.folder.name, run.config.train, run.config.data
    kept = run.folder / "results"  # epath's glob would take brackets in the run's name for a pattern.
    files = sorted(path for path in kept.iterdir() if _RESULT.fullmatch(path.name)) if kept.exists() else []
    results = [(path.name.split("-")[0], json.loads(path.read_bytes())) for path in files]
    if any(content["version"] > VERSION for _, content in results):
        raise UserError(f"{run.folder}/results is from a newer cubit-jax: upgrade")
    last = next((line for line in reversed(lines) if "loss" in line), {"step": 0})
    if run.facts["corpus"] is None:  # Imported, so not trained here.
        last = {"step": max((content["step"] for _, content in results), default=0)}
    elif last["step"] < train.steps or last.get("skipped"):
        why = "its loss was not finite at" if last.get("skipped") else "it has logged"
        note = f"{name} is unfinished, so it is not ranked: {why} step {last['step']:,} of {train.steps:,}."
        return Record(run, lines, False, {}, [note])
    figures, notes = {}, []
    scored = min(train.validation_batches * data.batch_size * data.seq_len, data.validation_tokens)
    for line in lines:
        if line["step"] == last["step"] and "validation_loss" in line:
            basis = f"up to {scored:,} of {data.validation_tokens:,} validation tokens, at the training length"
            figures[Measure("validation_loss", basis, data.seq_len)] = line["validation_loss"]
    for kind, content in results:
        if content["step"] == last["step"]:
            figures |= dict(_figures(kind, content))
    if results and all(content["step"] != last["step"] for _, content in results):
        notes.append(f"{name} was evaluated only before its last step. Evaluate it again.")
    for change in run.facts.get("changes", ()):
        if change["step"] and not change["change"].startswith(WATCHING + RUNNING):
            notes.append(f"{name} changed at step {change['step']:,}: {change['change']}.")
    finite = {key: float(x) if x is not None and math.isfinite(x) else math.nan for key, x in figures.items()}
    return Record(run, lines, True, finite, notes)


def _figures(kind: str, content: dict[str, Any]) -> Iterator[tuple[Measure, float | None]]:
    for row in content["results"]:
        if kind == "tasks":
            basis = f"at most {content['limit']:,} items a task" if content["limit"] else "every item"
            basis += f", reading at most {content['max_length']:,} tokens" if "max_length" in content else ""
            yield Measure("task", basis, f"{row['task']} {row['metric']}", row["fingerprint"]), row["value"]
        else:
            part = f", the last {content['last']:,} of every {content['span']:,}" if content["last"] else ""
            basis = f"{row['tokens']:,} tokens of stream {content['stream'][:12]}{part}"
            yield Measure("loss", basis, int(row["length"]), content["tokenizer"]), row["loss"]
