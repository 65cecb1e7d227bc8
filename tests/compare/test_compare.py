import base64
import csv
import json
import math
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from scipy import stats

from cubit_jax.cli import main
from cubit_jax.compare.groups import compare, gap
from cubit_jax.config.schema import load_config
from cubit_jax.util.errors import DamageError, UserError

ATTENTION = "model.mixer=attention"


def make(folder, *overrides, loss=2.0, reached=40, corpus="books", tokenizer="bytes", **evaluation):
    """A run folder as training and `cubit eval` leave it."""
    config = load_config("demo", ["train.steps=40", *overrides])
    (folder / "results").mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    facts = {"version": 1, "corpus": corpus, "tokenizer": tokenizer, "parameters": 1000, "changes": []}
    (folder / "run.json").write_text(json.dumps(facts))
    lines = [{"step": s, "loss": 2 + 4 / s, "tokens": 100 * s, "seconds": s / 2} for s in range(1, reached + 1)]
    lines.append({"step": reached, "validation_loss": loss, "tokens": 100 * reached, "seconds": reached / 2})
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    results = [{"length": length, "loss": loss, "tokens": 512} for length in (128, 256)]
    content = {"version": 1, "step": reached, "stream": "abc", "tokenizer": tokenizer, "last": None, "span": 256}
    (folder / "results/perplexity-1.json").write_text(json.dumps(content | evaluation | {"results": results}))
    return folder


def seeds(root, name, losses, *overrides, **options):
    for seed, loss in enumerate(losses):
        make(root / f"{name}-seed{seed}", f"train.seed={seed}", *overrides, loss=loss, **options)


def score(folder, value, fingerprint):
    row = {"task": "piqa", "metric": "acc", "value": value, "fingerprint": fingerprint}
    content = {"version": 1, "step": 40, "limit": None, "results": [row]}
    (folder / "results/tasks-1.json").write_text(json.dumps(content))


def report(root, suffix, *options):
    assert main(["compare", str(root), "--out", str(root / f"report{suffix}"), *options]) == 0
    return (root / f"report{suffix}").read_text()


def figures(root, *options, measure="loss"):
    rows = csv.DictReader(report(root, ".csv", *options).splitlines())
    return {row["group"]: row for row in rows if row["measure"] == measure}


@pytest.mark.parametrize("count", [2, 3, 7])
def test_intervals_agree_with_scipy(count):
    a, b = np.random.default_rng(count).normal(size=(2, count))
    paired, apart = gap(dict(enumerate(a)), dict(enumerate(b))), gap(dict(enumerate(a)), dict(enumerate(3 * b, 100)))
    for ours, theirs in (paired, stats.ttest_rel(a, b)), (apart, stats.ttest_ind(a, 3 * b, equal_var=False)):
        np.testing.assert_allclose([ours.value - ours.margin, ours.value + ours.margin], theirs.confidence_interval())
    assert (paired.pairs, apart.pairs) == (count, 0)


def test_one_seed_gives_no_interval_and_a_missing_seed_drops_its_pair():
    assert gap({0: 1.0}, {0: 3.0}) == (-2, None, 0)
    assert gap({0: 1.0, 2: 2.0}, {0: 2.0, 1: 50.0, 2: 3.0}) == (-1, 0, 2)


def test_gaps_are_to_attention_at_the_same_training_length(tmp_path):
    seeds(tmp_path, "attention-128", [2.0, 2.2, 2.4], ATTENTION, "data.seq_len=128")
    seeds(tmp_path, "attention-256", [3.0, 3.0, 3.0], ATTENTION)
    seeds(tmp_path, "cubit-128", [1.9, 2.0, 2.1], "data.seq_len=128")
    seeds(tmp_path, "no-lrr-256", [3.5, 3.5, 3.5], "model.lrr=false")
    seeds(tmp_path, "cubit-512", [1.0], "data.seq_len=512")
    seeds(tmp_path, "faster-256", [1.0], "optimizer.learning_rate=0.1")
    rows = figures(tmp_path)
    expected = {"cubit-128": "attention-128", "no-lrr-256": "attention-256"}
    assert {name: row["baseline"] for name, row in rows.items() if row["gap"]} == expected
    found = [float(rows["cubit-128"][key]) for key in ("seeds", "mean", "gap", "margin")]
    assert found == pytest.approx([3, 2.0, -0.2, 4.302653 * 0.1 / math.sqrt(3)])
    assert float(figures(tmp_path, measure="tokens_per_second")["cubit-128"]["mean"]) == 200


def test_baselines_by_name_setting_or_folder(tmp_path, capsys):
    seeds(tmp_path, "attention", [2.0], ATTENTION)
    seeds(tmp_path, "widened", [1.9], ATTENTION, "model.mlp_width=600")
    seeds(tmp_path, "cubit-256", [1.8])
    seeds(tmp_path, "no-lrr-256", [1.7], "model.lrr=false")
    seeds(tmp_path, "no-lrr-512", [1.6], "model.lrr=false", "data.seq_len=512")
    assert figures(tmp_path)["cubit-256"]["baseline"] == "attention"
    for name in "widened", str(tmp_path / "widened-seed0"):
        assert figures(tmp_path, "--baseline", name)["cubit-256"]["baseline"] == "widened"
    for name in "cubit", "model.lrr=true":
        rows = figures(tmp_path, "--baseline", name)
        assert (rows["no-lrr-256"]["baseline"], rows["no-lrr-512"]["baseline"]) == ("cubit-256", "")
    assert main(["compare", str(tmp_path), "--baseline", "widend"]) == 2
    assert "did you mean widened" in capsys.readouterr().err


@pytest.mark.parametrize("other", [{"corpus": "maths"}, {"tokenizer": "gpt2"}, {"stream": "xyz"}, {"last": 64}])
def test_figures_of_different_things_have_no_gap(tmp_path, other):
    make(tmp_path / "a", ATTENTION)
    make(tmp_path / "b", **other)
    assert [row["gap"] for row in figures(tmp_path).values()] == ["", ""]


def test_tasks_compare_only_on_the_same_items(tmp_path):
    score(make(tmp_path / "a", ATTENTION), 0.5, "one")
    score(make(tmp_path / "b"), 0.75, "one")
    score(make(tmp_path / "c", "model.lrr=false"), 0.9, "two")
    assert [row["gap"] for row in figures(tmp_path, measure="task").values()] == ["", "0.25", ""]


def test_scores_at_another_max_length_stand_apart(tmp_path):
    score(make(tmp_path / "a"), 0.5, "one")
    content = json.loads((tmp_path / "a/results/tasks-1.json").read_text()) | {"max_length": 16}
    content["results"][0]["value"] = 0.25
    (tmp_path / "a/results/tasks-2.json").write_text(json.dumps(content))
    rows = [row for row in csv.DictReader(report(tmp_path, ".csv").splitlines()) if row["measure"] == "task"]
    assert {row["basis"]: row["mean"] for row in rows} == {
        "every item": "0.5",
        "every item, reading at most 16 tokens": "0.25",
    }


def test_unfinished_runs_and_stale_results_are_named_and_not_counted(tmp_path, capsys):
    seeds(tmp_path, "cubit", [2.0])
    make(tmp_path / "cubit-seed1", "train.seed=1", loss=9.0, reached=30)
    make(tmp_path / "cubit-seed2", "train.seed=2", loss=9.0, step=20)
    assert [(row["seeds"], row["mean"]) for row in figures(tmp_path).values()] == [("1", "2.0")]
    for text in capsys.readouterr().err, report(tmp_path, ".md"):
        assert "cubit-seed1 is unfinished" in text and "cubit-seed2 was evaluated only before" in text


def test_a_seed_that_is_not_finite_is_not_dropped(tmp_path):
    seeds(tmp_path, "cubit", [2.0, None])
    assert "| cubit | 2 | not finite | not finite |" in report(tmp_path, ".md")


def test_a_copy_is_not_another_seed(tmp_path):
    a, b = make(tmp_path / "a"), make(tmp_path / "b", "checkpoint.keep=1")
    assert len(compare([str(a), str(a)]).sections[0][0].records) == 1
    with pytest.raises(UserError, match="same settings and seed"):
        compare([str(a), str(b)])


def test_names_stay_text(tmp_path):
    name = "=1+1 <b>&$\\x{$|[a](b)\n日本"
    make(tmp_path / "_a", ATTENTION)
    make(tmp_path / name, "data.path=<i>books")
    page = report(tmp_path, ".html")
    assert "=1+1 &lt;b&gt;&amp;" in page and "<i>" not in page and not re.search("https?:|<script|<link", page)
    plot = ElementTree.fromstring(base64.b64decode(re.search('base64,([^"]*)', page)[1]))
    assert {"_a", name.replace("\n", " ")} <= {text.strip() for text in plot.itertext()}
    text = report(tmp_path, ".md")
    assert r"| =1+1 &lt;b&gt;&amp;\$\\x{\$\|\[a\](b) 日本 (against \_a) |" in text
    images = re.findall(r"!\[.*\]\((.*)\)", text)
    assert len(images) == 4 and all((tmp_path / image).exists() for image in images)
    assert list(figures(tmp_path))[1].startswith("'=1+1")


def test_only_an_earlier_report_is_replaced(tmp_path):
    make(tmp_path / "a")
    assert report(tmp_path, ".md") == report(tmp_path, ".md")
    (notes := tmp_path / "notes.csv").write_text("mine")
    assert main(["compare", str(tmp_path), "--out", str(notes)]) == 2
    assert notes.read_text() == "mine"


def test_bad_folders_are_explained(tmp_path):
    with pytest.raises(UserError, match="neither a run folder"):
        compare([str(tmp_path)])
    with pytest.raises(UserError, match="newer") as refusal:
        compare([str(make(tmp_path / "a", version=2))])
    assert "has a damaged" not in str(refusal.value)
    (tmp_path / "a/results/perplexity-1.json").write_text("{")
    with pytest.raises(DamageError, match="damaged"):
        compare([str(tmp_path)])


def test_an_unreadable_run_and_a_missing_plug_in_stop_no_report(tmp_path):
    seeds(tmp_path, "attention", [2.0], ATTENTION)
    for name, gain in ("low", 1), ("high", 2):
        path = make(tmp_path / name, f"model.options.gain={gain}", loss=1.5) / "config.yaml"
        path.write_text(path.read_text().replace("mixer: cubit", "mixer: absent"))
    (make(tmp_path / "torn") / "run.json").write_text("{")
    code = "import sys; sys.modules['jax'] = None; from cubit_jax.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "compare", tmp_path, "--out", tmp_path / "report.csv"]
    assert "torn cannot be read" in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert [float(figures(tmp_path)[name]["gap"]) for name in ("low", "high")] == [-0.5, -0.5]
