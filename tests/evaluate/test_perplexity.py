import hashlib
import json
import shutil

import numpy as np
import pytest

from cubit_jax.config.schema import MeshConfig
from cubit_jax.evaluate.perplexity import perplexities
from cubit_jax.parallel.mesh import make_mesh
from cubit_jax.run import weights
from cubit_jax.run.folder import Run

DOCUMENTS = ["Ridge regression, naïvely: 核.", "Hi", "A longer document, which crosses from one window to the next 🙂"]
STREAM = np.array([token for text in DOCUMENTS for token in (256, *text.encode())])


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    return path


@pytest.fixture
def check(log_probabilities):
    """Compares a result with the definitions, applied one target at a time."""

    def compare(result, stream, span=None, last=None):
        length, rows = result["length"], []
        for target in range(1, len(stream)):
            end = -(-target // span) * span if last else None
            if last and (end >= len(stream) or target <= end - last):
                continue
            inputs = stream[end - length if last else (target - 1) // length * length : target]
            inputs_of_document = inputs[max([0, *np.flatnonzero(inputs == 256)]) :]
            loss = -log_probabilities(inputs_of_document)[-1, stream[target]]
            rows.append((loss, len(inputs), len(inputs_of_document), stream[target] != 256))
        losses, positions, contexts, sizes = np.array(rows, float).T
        wanted = {
            "tokens": len(rows),
            "loss": losses.mean(),
            "perplexity": np.exp(losses.mean()),
            "bits_per_byte": losses.sum() / np.log(2) / sizes.sum(),
            "mean_context": contexts.mean(),
        }
        assert {key: result[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)
        assert sum(part["tokens"] for part in result["by_position"]) == len(rows)
        for part in result["by_position"]:
            inside = (part["first"] <= positions) & (positions <= part["last"])
            assert (part["tokens"], part["loss"]) == pytest.approx((inside.sum(), losses[inside].mean()), rel=1e-4)
        if len(rows) % 32 == 0 or len(rows) < 32:
            means = losses.reshape(min(32, len(rows)), -1).mean(axis=1)
            assert result["standard_error"] == pytest.approx(means.std(ddof=1) / len(means) ** 0.5, rel=1e-3)

    return compare


def test_eval_follows_the_definitions_on_every_device(cubit, random_run, data, check, tmp_path):
    results = cubit("eval", random_run, "--data", data, "--lengths", "13,32", "--json", "--plot", tmp_path / "a/p.svg")
    assert [result["length"] for result in results] == [13, 32]
    for result in results:
        check(result, STREAM)
    assert "Loss by position" in (tmp_path / "a/p.svg").read_text()
    check(*cubit("eval", random_run, "--data", data, "--max-tokens", 64, "--json"), STREAM[:65])


@pytest.mark.parametrize("batch_size", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_any_batch_size_gives_the_same(trained, check, batch_size):
    check(vars(*perplexities(trained, STREAM[:97], [13], batch_size=batch_size)), STREAM[:97])


def test_last_scores_the_same_targets_at_every_length(trained, check):
    for result in perplexities(trained, STREAM, [13, 32], last=5, batch_size=2):
        check(vars(result), STREAM, span=32, last=5)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{"data": 2, "fsdp": 2, "context": 2}, {"fsdp": 4, "tensor": 2}])
def test_any_mesh_gives_the_same(random_run, trained, check, axes):
    mesh = make_mesh(trained.config.model_copy(update={"mesh": MeshConfig(**axes)}))
    check(vars(*perplexities(weights.load(random_run, mesh=mesh), STREAM, [13])), STREAM)


def test_results_are_kept_once_for_each_step_and_setting(cubit, random_run, trained, tmp_path):
    run = shutil.copytree(random_run, tmp_path / "moved", ignore=shutil.ignore_patterns("results"))
    first, latest = (cubit("eval", run, "--json", *step) for step in (["--step", 1], []))
    assert first[0]["loss"] != latest[0]["loss"]
    assert f"{latest[0]['loss']:.4f}" in cubit("eval", run, "--batch-size", 8)
    kept = [json.loads(path.read_text()) for path in sorted((run / "results").iterdir())]
    stream = hashlib.sha256(np.load(run / "validation.npz")["arr_0"].astype("<i4").tobytes()).hexdigest()
    facts = {"version": 1, "data": "validation", "stream": stream, "tokenizer": trained.tokenizer.fingerprint}
    facts |= {"last": None, "span": 32}
    assert kept[0].pop("weights") != kept[1].pop("weights") == trained.weights
    assert kept == [facts | {"step": 1, "results": first}, facts | {"step": 2, "results": latest}]
    shutil.rmtree(run / "results")
    (run / "results").touch()  # As good as read-only, and also for root.
    assert cubit("eval", run, "--json") == latest


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--step", 7], "it has [1, 2]"),
        (["--last", 33], "does not fit"),
        (["--last", 4, "--lengths", 100], "whole span"),
        (["--lengths", 2**21], "at most"),
    ],
)
def test_mistakes_are_named(cubit, random_run, words, message):
    assert message in cubit("eval", random_run, *words, fails=True)


def test_a_limit_on_a_mixture_scores_every_corpus(cubit, random_run, tmp_path, log_probabilities):
    run, rng = Run.open(shutil.copytree(random_run, tmp_path / "run")), np.random.default_rng(1)
    streams = {name: np.r_[256, rng.integers(0, 256, size)] for name, size in (("a", 99), ("b", 4), ("c", 99))}
    run.save_validation(streams)
    (result,) = cubit("eval", run.folder, "--lengths", 64, "--max-tokens", 44, "--json")
    assert {name: own["tokens"] for name, own in result["by_corpus"].items()} == {"a": 19, "b": 5, "c": 20}
    joined = np.r_[streams["a"][:20], streams["b"], streams["c"][:20]]
    losses = -log_probabilities(joined[:-1])[np.arange(44), joined[1:]]
    wanted = [part.mean() for part in np.split(losses, [19, 24])]
    assert [own["loss"] for own in result["by_corpus"].values()] == pytest.approx(wanted, rel=1e-5)
    assert "corpus" in cubit("eval", run.folder, "--lengths", 64, "--max-tokens", 44)
