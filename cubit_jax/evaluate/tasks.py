"""Runs tasks of lm-evaluation-harness, and keeps their scores."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any

import datasets
import jax
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from cubit_jax.data.tokenizer import digest
from cubit_jax.evaluate.harness import CubitLM
from cubit_jax.run.results import keep
from cubit_jax.util.errors import UserError

DEFAULT = ("arc_easy", "arc_challenge", "hellaswag", "piqa")


def find_tasks(names: Sequence[str], folder: Path | None = None) -> tuple[list[str], TaskManager]:
    """Without `names`: all the tasks that `folder` defines, or else the default ones."""
    manager = TaskManager(include_path=folder, include_defaults=False)
    if folder and not manager.all_tasks:
        raise UserError(f"{folder} defines no task: it needs a valid .yaml file with a `task:` key")
    names = list(dict.fromkeys(names or manager.all_subtasks or manager.all_groups or DEFAULT))
    if not set(names) <= set(manager.all_subtasks):  # The harness's own thousands of files are slow to index.
        manager = TaskManager(include_path=folder)
    if unknown := [name for name in names if name not in manager.all_tasks]:
        close = get_close_matches(unknown[0], manager.all_tasks, n=1)
        hint = f"did you mean {close[0]}?" if close else "`lm-eval ls tasks` lists them"
        raise UserError(f"there is no task {unknown[0]}; {hint}")
    return names, manager


def run_tasks(
    model: CubitLM, names: list[str], manager: TaskManager, limit: int | None = None, shots: int | None = None
) -> dict[str, Any]:
    """The harness's whole report."""
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or reading a local file would be reported to a server.
    try:
        with redirect_stdout(sys.stderr):
            report: Any = simple_evaluate(
                model, tasks=list(names), task_manager=manager, limit=limit, num_fewshot=shots
            )
    except (UserError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Task definitions and data sets fail in many ways.
        raise UserError(
            f"cannot run {', '.join(names)}: {type(error).__name__}: {error!s:.500}\n"
            "Check the task's definition and that its data can be reached; --task-dir takes tasks with local data."
        ) from error
    return report


def scores(report: dict[str, Any]) -> list[dict[str, Any]]:
    """A row for each metric of each task, and of each group of tasks."""

    def items(task: str) -> dict[Any, Any]:
        if children := report["group_subtasks"].get(task):
            return {key: item for child in children for key, item in items(child).items()}
        return {(task, x["doc_id"]): [x["doc_hash"], x["target_hash"], x["arguments"]] for x in report["samples"][task]}

    rows = []
    for task, values in report["results"].items():
        asked = [json.dumps(item, default=str) for _, item in sorted(items(task).items())]
        common = {"items": len(asked), "fingerprint": digest(asked, report["n-shot"].get(task))}
        for key, value in values.items():
            metric, _, kind = key.partition(",")
            if kind and not metric.endswith("_stderr") and not isinstance(value, str | list | dict):
                error = values.get(f"{metric}_stderr,{kind}")
                row = {"task": task, "metric": key.removesuffix(",none"), "value": float(value)}
                rows.append(row | {"standard_error": float(error) if isinstance(error, float) else None} | common)
    return rows


def keep_scores(run: str | PathLike[str], model: CubitLM, limit: int | None, rows: list[dict[str, Any]]) -> None:
    settings = [sorted({(row["task"], row["fingerprint"]) for row in rows}), model.max_length]
    cut = {} if model.max_length == model.trained.config.data.seq_len else {"max_length": model.max_length}
    opens = {"starts_document": True} if model.trained.tokenizer.starts_prompts else {}
    content = {"limit": limit, **cut, **opens, "results": rows}
    keep(run, "tasks", model.trained.step, model.trained.weights, [*settings, *opens], content)


def write_samples(report: dict[str, Any], path: Path) -> None:
    """JSON Lines: each item as the harness logs it, with its requests and the model's answers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        for task, samples in report["samples"].items():
            file.writelines(json.dumps({"task": task} | sample, default=str) + "\n" for sample in samples)
