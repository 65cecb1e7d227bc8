"""The solver and `cubit dag fit`."""

import csv
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.dag_cases import random_graph, score, simulate
from cubit_jax.cli import main
from cubit_jax.dag import solver
from cubit_jax.dag.finish import lasso
from cubit_jax.dag.graphs import prune
from cubit_jax.dag.table import edge_matrix, read_edges, read_table

NAMES = ["rain", "sprinkler", "wet", "slip"]
TRUTH = edge_matrix([("rain", "wet"), ("sprinkler", "wet"), ("wet", "slip")], NAMES)
DATA = simulate(TRUTH, 500, np.random.default_rng(1)).round(4)
WEIGHT_ERROR = (2 * 4 * solver.TOLERANCE) ** 0.5  # What the stopping rule leaves, at unit curvature.


def text(names=NAMES, data=DATA):
    return "".join(",".join(map(str, row)) + "\n" for row in [names, *data])


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *options):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        try:
            return main(["dag", "fit", "t.csv", "--out", "e.csv", *options])
        except SystemExit as refusal:  # From argparse.
            return refusal.code

    return run


def test_the_solver_recovers_a_graph_in_any_common_unit_and_float64_does_not_leak():
    seen = set()
    found = solver.fit(DATA, report=lambda *_: seen.add(jnp.zeros(1).dtype.name))
    assert score(found, TRUTH) == (0, 1, 1)
    assert seen == {"float32"} and found.dtype == np.float64
    np.testing.assert_allclose(solver.fit(DATA / 1000 + 7), found, atol=WEIGHT_ERROR)


def test_the_transformer_finds_the_same_graph_without_the_reference_update(fit, tmp_path, monkeypatch):
    expected = solver.fit(DATA)
    monkeypatch.setattr(solver, "descend", None)
    assert fit(text(), "--engine", "transformer") == 0
    rows = list(csv.DictReader((tmp_path / "e.csv").read_text().splitlines()))
    assert len(rows) == 3
    for row in rows:
        weight = expected[NAMES.index(row["from"]), NAMES.index(row["to"])]
        assert float(row["weight"]) == pytest.approx(weight, abs=WEIGHT_ERROR)


def test_forbidden_edges(fit, tmp_path):
    (tmp_path / "no.csv").write_text("To;From\nslip;wet\n")
    assert fit(text(), "--forbid", "rain", "wet", "--forbid-file", "no.csv") == 0
    edges = set(read_edges(tmp_path / "e.csv"))
    assert edges and not edges & {("rain", "wet"), ("wet", "slip")}


def test_standardizing_removes_each_columns_unit(fit, tmp_path):
    assert fit(text(), "--standardize") == 0
    edges = set(read_edges(tmp_path / "e.csv"))
    assert fit(text(data=DATA * [1, 1024, 1, 1 / 1024]), "--standardize") == 0
    assert set(read_edges(tmp_path / "e.csv")) == edges


def test_names_stay_text(fit, tmp_path):
    names = ["=1+1", "@a", r"$\nope{$", "-<b>"]
    assert fit(text(names), "--plot", "g.svg") == 0
    edges = read_edges(tmp_path / "e.csv")
    assert {name for edge in edges for name in edge} == {"'=1+1", "'@a", r"$\nope{$", "'-<b>"}
    assert (edge_matrix(edges, names) == TRUTH).all()
    assert r"$\nope{$" in (tmp_path / "g.svg").read_text()


def test_an_empty_graph_is_written_and_drawn(fit, tmp_path):
    assert fit(text(), "--l1", "100", "--plot", "g.png") == 0
    assert (tmp_path / "e.csv").read_text() == "from,to,weight\n" and (tmp_path / "g.png").exists()


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff\n" + text().replace("\n", "\r\n\r\n") + ",,,\n",
        text().replace(",", ";"),
        text().replace(",", ";").replace(".", ","),
        text().replace(",", "\t"),
        text().replace(",", " , ").replace("\n", ",\n"),
        text(["", *NAMES], [[i, *row] for i, row in enumerate(DATA)]),
    ],
    ids=["blank lines", "semicolons", "decimal commas", "tabs", "padding", "row labels"],
)
def test_tables_as_people_save_them(content, tmp_path):
    (tmp_path / "t.csv").write_bytes(content.encode())
    names, data = read_table(tmp_path / "t.csv", 10)
    assert names == NAMES and (data == DATA).all()


def labelled(names, *labels):
    return text([*names, *NAMES], [[*label, *row] for *label, row in zip(*labels, DATA, strict=True)])


def summary(label, numbers):
    return ",".join([label, *map(str, numbers)]) + "\n"


DAYS = [f"day {i}" for i in range(500)]
NOT_DATA = {
    "'rownames'": labelled(["rownames"], range(1, 501)),
    "'Unnamed: 0'": labelled(["", "Unnamed: 0"], range(500), range(500, 0, -1)),
    "'trial'": labelled(["trial"], range(1, 501)),
    "'patientId'": labelled(["patientId"], range(7000, 2000, -10)),
    "'date'": labelled(["date"], np.arange("2020-01-01", 500, dtype="datetime64[D]")),
    "Line 502, 'Total'": labelled([""], DAYS) + summary("Total", DATA.sum(0)),
    "Line 503, 'Max'": labelled(["id"], range(500)) + summary("Mean", DATA.mean(0)) + summary("Max", DATA.max(0)),
}


@pytest.mark.parametrize("named", NOT_DATA)
def test_labels_and_summaries_are_left_out_and_named(named, tmp_path, capsys):
    (tmp_path / "t.csv").write_text(NOT_DATA[named])
    names, data = read_table(tmp_path / "t.csv", 4)
    assert names == NAMES and (data == DATA).all() and named in capsys.readouterr().err


def assert_is_the_lasso_optimum(gram, moments, l1, weights):
    pull, tolerance = moments - gram @ weights, 1e-9 * gram.max(initial=1)
    np.testing.assert_allclose(pull[weights != 0], l1 * np.sign(weights[weights != 0]), atol=tolerance)
    assert (np.abs(pull) <= l1 + tolerance).all()


@pytest.mark.parametrize("l1", [0, 0.05, 3])
def test_the_lasso_is_exact_from_any_start(l1):
    rng = np.random.default_rng(0)
    for size in range(12):
        columns = rng.normal(size=(40, size + 1)) @ np.triu(rng.uniform(1, 2, (size + 1, size + 1)))
        columns[:, 2:3] = columns[:, :1]  # Exactly collinear.
        gram, moments = columns[:, :-1].T @ columns[:, :-1] / 40, columns[:, :-1].T @ columns[:, -1] / 40
        assert_is_the_lasso_optimum(gram, moments, l1, lasso(gram, moments, l1, rng.normal(size=size)))


def test_an_ill_conditioned_table_gets_its_edges_and_their_exact_weights():
    rng = np.random.default_rng(2)
    truth = np.triu(rng.random((9, 9)) < 0.8, 1) * rng.uniform(1, 2, (9, 9))
    data = rng.normal(size=(5000, 9)) @ np.linalg.inv(np.eye(9) - truth)
    found, covariance = solver.fit(data, l1=0.01), np.cov(data, rowvar=False, bias=True)
    assert score(found, truth != 0).shd == 0
    covariance /= covariance.diagonal().min()
    for child, parents in enumerate(found.T != 0):
        gram, moments = covariance[np.ix_(parents, parents)], covariance[parents, child]
        assert_is_the_lasso_optimum(gram, moments, 0.01, found[parents, child])


MISTAKES = {
    "line 502 is the sum": [text(data=[*DATA + 3, (DATA + 3).sum(0).round(1)])],
    "'year' counts up": [labelled(["year"], range(1500, 2000))],
    "'subject_id' is named like an id": [labelled(["subject_id"], np.arange(500) // 5)],
    "column 'mass' holds '0.5 kg'": [labelled(["mass"], [f"{i}.5 kg" for i in range(500)])],
    "column 'group' holds 'a'": [labelled(["group"], "ab" * 250)],
    "'wet' is constant": [text(data=DATA * [1, 1, 0, 1] + 0.1)],
    "line 502: column 'sprinkler' is empty": [text() + "1,,3,4\n"],
    "line 502: column 'slip' is empty": [text() + "1,2,3\n"],
    "column 'wet' holds 'NaN'": [text() + "1,2,NaN,4\n"],
    "column 'rain' holds 'yes'": [text() + "yes,2,3,4\n"],
    "no thousands separators": [text().replace(",", ";").replace(".", ",") + "1.000,5;2;3;4\n"],
    "line 502 has 5 cells": [text() + "1,2,3,4,5\n"],
    "too few rows: 6": [text(data=DATA[:6])],
    "expected a header": [""],
    "line 1 holds numbers": [text(DATA[0])],
    "named 'a'": [text("abac")],
    "column 2 has no name": [text(["a", "", "b", "c"])],
    "not UTF-8": [text().encode("utf-16")],
    "limit is 500": [text([f"x{i}" for i in range(501)], np.tile(DATA[:20], 126)[:, :501])],
    "limit is 64": [text([f"x{i}" for i in range(70)]), "--engine", "transformer"],
    "'slip' varies": [text(data=DATA * [1, 1, 1, 1e4])],
    "'snow', which is not a column": [text(), "--forbid", "snow", "wet"],
    "would be overwritten": [text(), "--out", "./t.csv"],
    "folder that exists": [text(), "--out", "absent/e.csv"],
    "must end in .png": [text(), "--plot", "g.txt"],
    "must be finite": [text(), "--l1", "nan"],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message, fit, tmp_path, capsys):
    assert fit(*MISTAKES[message]) != 0
    assert message in capsys.readouterr().err and not (tmp_path / "e.csv").exists()


def test_pruning_leaves_no_cycle_and_spares_a_dag():
    rng = np.random.default_rng(0)
    for p in range(2, 20):
        weights = rng.normal(size=(p, p))
        assert not np.linalg.matrix_power(prune(weights) != 0, p).any()
        dag = weights * random_graph(p, 2 * p, rng)
        assert (prune(dag) == dag).all()
    assert prune(np.array([[0, 1, 0], [0, 0, -3], [2, 0, 0]])).tolist() == [[0, 0, 0], [0, 0, -3], [2, 0, 0]]


def test_a_reversed_edge_counts_once():
    found = edge_matrix([("wet", "rain"), ("wet", "slip"), ("rain", "slip"), ("sprinkler", "slip")], NAMES)
    assert score(found, TRUTH) == (4, 1 / 4, 1 / 3)


def test_building_the_command_line_imports_no_solver():
    code = "import sys, cubit_jax.cli.dag; sys.exit('jax' in sys.modules or 'cubit_jax.dag' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_asia_is_recovered(shared):
    edges = read_edges(shared / "data/networks/asia.csv")
    truth = edge_matrix(edges, sorted({name for edge in edges for name in edge}))
    assert score(solver.fit(simulate(truth, 1000, np.random.default_rng(0))), truth).shd == 0
