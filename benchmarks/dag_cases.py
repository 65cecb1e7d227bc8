"""Random graphs, tables and states for the causal solver's benchmarks and tests, and the score of a found graph."""

from typing import NamedTuple

import numpy as np

from cubit_jax.dag.update import Controls, State


class Score(NamedTuple):
    shd: int  # Structural Hamming distance: missing, extra and reversed edges count one each.
    precision: float
    recall: float


def random_graph(p: int, edges: int, rng: np.random.Generator) -> np.ndarray:
    """A uniform choice of `edges` edges that respect a random order of the variables."""
    graph = np.zeros((p, p), bool)
    graph[np.triu_indices(p, 1)] = rng.permutation(p * (p - 1) // 2) < edges
    order = rng.permutation(p)
    return graph[np.ix_(order, order)]


def simulate(graph: np.ndarray, rows: int, rng: np.random.Generator) -> np.ndarray:
    """Samples of a linear model on an acyclic graph, with weights of ±0.5 to 1.5 and unit Gaussian noise."""
    weights = graph * rng.uniform(0.5, 1.5, graph.shape) * rng.choice([-1, 1], graph.shape)
    return rng.normal(size=(rows, len(graph))) @ np.linalg.inv(np.eye(len(graph)) - weights)


def score(found: np.ndarray, truth: np.ndarray) -> Score:
    found, truth = found != 0, truth != 0
    wrong, right = found != truth, int(np.sum(found & truth))
    return Score(int(np.triu(wrong | wrong.T).sum()), right / max(found.sum(), 1), right / max(truth.sum(), 1))


def random_state(p: int, rng: np.random.Generator) -> tuple[State, Controls]:
    """An input for one update, as float64 NumPy arrays. Its W has cycles, and h is of order one at any p."""
    samples = rng.normal(size=(2 * p, p))
    mask = (rng.random((p, p)) < 0.8) * (1 - np.eye(p))
    weights = mask * rng.normal(size=(p, p)) * 0.8 / p**0.5
    alpha, rho, gamma, shrink = rng.uniform([0, 0.1, 0.02, 0], [2, 2, 0.2, 0.05])
    state = State._make([samples.T @ samples / (2 * p), mask, weights, alpha])
    return state, Controls(rho, gamma, shrink, np.float64(rng.integers(2)))
