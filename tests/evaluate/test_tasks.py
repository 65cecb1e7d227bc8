import json
from types import SimpleNamespace
from unittest.mock import ANY

import numpy as np
import pytest
import yaml

from cubit_jax.evaluate.generation import continue_tokens
from cubit_jax.evaluate.likelihood import _trees, _Window, log_likelihoods
from cubit_jax.model.sampling import Sampling

ITEMS = [{"question": f"Is {i} odd?", "choices": ["yes", "no", "never"], "label": 1 - i % 2} for i in range(9)]


@pytest.fixture
def direct(log_probabilities):
    def score(context, continuation):
        rows = log_probabilities([*context, *continuation][:-1])[-len(continuation) :]
        return pytest.approx(rows[np.arange(len(rows)), list(continuation)].sum(), rel=1e-4)

    return score


@pytest.fixture
def adapter(trained):
    pytest.importorskip("lm_eval")
    from cubit_jax.evaluate.harness import CubitLM

    return CubitLM(trained)


@pytest.fixture
def folder(tmp_path, adapter, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "odd.jsonl").write_text("".join(json.dumps(item) + "\n" for item in ITEMS))
    task = {"task": "odd", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "label"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(tmp_path / "odd.jsonl")}}}
    (tmp_path / "odd.yaml").write_text(yaml.safe_dump(task))
    return tmp_path


def test_batched_likelihoods_equal_those_of_single_sequences(trained, direct, log_probabilities):
    rng = np.random.default_rng(0)
    contexts = [rng.integers(0, 3, rng.integers(1, 90)).tolist() for _ in range(50)]
    requests = [(context, rng.integers(0, 3, rng.integers(1, 20)).tolist()) for context in contexts * 3]
    requests += [([5, 6], [int(log_probabilities([5, 6])[-1].argmax())])]
    *results, empty = log_likelihoods(trained, [*requests, ([1], [])], 128)
    assert [value for value, _ in results] == [direct(*request) for request in requests]
    assert [greedy for _, greedy in results[-3:]] == [False, False, True]
    assert empty == (0, True)


@pytest.mark.parametrize("context", [(0,), (0, 1, 2)])
def test_many_requests_with_one_context_do_not_make_one_batch(context):
    trees = list(_trees([_Window(context, (i,) * 100, i) for i in range(200)], 1024))
    assert sum(len(tree.paths) for tree in trees) == 200
    assert max(len(tree.nodes) for tree in trees) < 1200


def test_long_requests_are_cut_as_the_harness_cuts_them(adapter, direct):
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

    text = "A text of seventy-odd bytes, for a model that reads thirty-two at a time."
    windows = map(make_disjoint_window, get_rolling_token_windows([256, *text.encode()], 256, 32, 1))
    wanted = sum(direct(*window).expected for window in windows)
    assert adapter.loglikelihood_rolling([SimpleNamespace(args=(text,))]) == [pytest.approx(wanted, rel=1e-4)]
    results = adapter.loglikelihood([SimpleNamespace(args=pair) for pair in ((text, " Yes"), ("", "No"))])
    assert [value for value, _ in results] == [direct(text.encode()[-29:], b" Yes"), direct([256], b"No")]


def test_generation_stops_where_each_request_asks(adapter, trained):
    steps = continue_tokens(trained, [[256, *b"Two"], [256, *b"A second"]], 12, Sampling(0), 0)
    one, two = map("".join, zip(*steps, strict=True))
    stop = max(one, two, key=len)[3:5]
    options = {"until": [stop], "max_gen_toks": 12}
    texts = adapter.generate_until([SimpleNamespace(args=(prompt, options)) for prompt in ("Two", "A second")])
    assert texts == [one.split(stop)[0], two.split(stop)[0]] != [one, two]


def test_a_local_task_is_scored_and_kept(cubit, random_run, folder, direct):
    rows = cubit("tasks", random_run, "--task-dir", folder, "--limit", 8, "--json", "--samples", folder / "s.jsonl")
    wanted = [[direct([256, *x["question"].encode()], f" {c}".encode()) for c in x["choices"]] for x in ITEMS[:8]]
    samples = map(json.loads, (folder / "s.jsonl").read_text().splitlines())
    assert [[value for value, _ in sample["filtered_resps"]] for sample in samples] == wanted
    right = [np.argmax([x.expected for x in row]) == item["label"] for row, item in zip(wanted, ITEMS, strict=False)]
    assert [(row["task"], row["metric"], row["items"]) for row in rows] == [("odd", "acc", 8), ("odd", "acc_norm", 8)]
    assert (rows[0]["value"], rows[0]["standard_error"]) == pytest.approx((np.mean(right), np.std(right) / 7**0.5))
    assert "acc_norm" in cubit("tasks", random_run, "--task-dir", folder, "--tasks", "odd", "--limit", 8)
    (kept,) = (random_run / "results").glob("tasks-*")
    assert json.loads(kept.read_text()) == {
        "version": 1,
        "step": 2,
        "weights": ANY,
        "limit": 8,
        "starts_document": True,
        "results": rows,
    }
    cubit("tasks", random_run, "--task-dir", folder, "--limit", 8, "--max-length", 7)
    assert {json.loads(path.read_text()).get("max_length") for path in kept.parent.glob("tasks-*")} == {None, 7}
    assert "exists" in cubit("tasks", random_run, "--samples", folder / "odd.jsonl", fails=True)


def test_broken_definitions_are_named(cubit, random_run, folder):
    (folder / "odd.jsonl").unlink()
    assert "odd.jsonl" in cubit("tasks", random_run, "--task-dir", folder, fails=True)
    assert "defines no task" in cubit("tasks", random_run, "--task-dir", folder / "absent", fails=True)


@pytest.mark.slow
def test_the_default_tasks_and_groups_of_local_ones(cubit, random_run, folder):
    from cubit_jax.evaluate.tasks import find_tasks

    assert find_tasks([])[0] == ["arc_easy", "arc_challenge", "hellaswag", "piqa"]
    assert "did you mean piqa?" in cubit("tasks", random_run, "--tasks", "piqua", fails=True)
    group = {"group": "both", "task": ["odd"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    cubit("export", random_run, "--out", folder / "export")
    rows = cubit("tasks", folder / "export", "--task-dir", folder, "--tasks", "both", "--json")
    accuracies = {row["task"]: (row["value"], row["items"]) for row in rows if row["metric"] == "acc"}
    assert accuracies["both"] == accuracies["odd"]
