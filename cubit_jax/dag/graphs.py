"""Graphs as matrices, where entry (i, j) is the edge i -> j: simulating, pruning and scoring them."""

from typing import NamedTuple

import numpy as np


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


def least_variance_order(covariance: np.ndarray) -> np.ndarray:
    """The edges that respect the order in which each variable has the least variance given those before it.

    With equal noise variances that is a causal order, since a variable whose parents are all known has only its noise.
    """
    left, rank = covariance.copy(), np.full(len(covariance), np.inf)
    for position in range(len(rank)):
        best = np.where(np.isinf(rank), left.diagonal(), np.inf).argmin()
        rank[best] = position
        left -= np.outer(left[best], left[best]) / max(left[best, best], 1e-9 * covariance[best, best])
    return rank[:, None] < rank


def prune(weights: np.ndarray) -> np.ndarray:
    """Keeps the edges, strongest first, except any that would close a cycle."""
    kept = np.zeros_like(weights)
    reaches = np.eye(len(weights), dtype=bool)
    for i, j in strongest_first(weights):
        if not reaches[j, i]:
            kept[i, j] = weights[i, j]
            if not reaches[i, j]:
                reaches[reaches[:, i]] |= reaches[j]
    return kept


def strongest_first(weights: np.ndarray) -> np.ndarray:
    """The edges as rows of (from, to)."""
    return np.argwhere(weights)[np.argsort(-np.abs(weights[weights != 0]), kind="stable")]


def score(found: np.ndarray, truth: np.ndarray) -> Score:
    found, truth = found != 0, truth != 0
    wrong, right = found != truth, int(np.sum(found & truth))
    return Score(int(np.triu(wrong | wrong.T).sum()), right / max(found.sum(), 1), right / max(truth.sum(), 1))
