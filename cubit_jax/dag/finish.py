"""Exact weights on a graph. Once the edges are acyclic, each column is a lasso regression on its parents."""

from graphlib import TopologicalSorter

import numpy as np

_RIDGE = 1e-12  # Of each variance. It picks one answer where columns are exactly collinear.


def _objective(gram: np.ndarray, moments: np.ndarray, l1: float, weights: np.ndarray) -> float:
    return weights @ gram @ weights / 2 - moments @ weights + l1 * np.abs(weights).sum()


def _settle(gram: np.ndarray, moments: np.ndarray, l1: float, weights: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Move towards the optimum for these signs, and drop each weight that reaches zero on the way."""
    while True:
        used, goal = signs != 0, np.zeros_like(weights)
        goal[used] = np.linalg.solve(gram[np.ix_(used, used)], moments[used] - l1 * signs[used])
        crossing = np.flatnonzero(goal * signs < 0)
        if not l1 or not len(crossing):
            return goal
        shares = weights[crossing] / (weights[crossing] - goal[crossing])
        weights = weights + shares.min() * (goal - weights)
        first = crossing[shares.argmin()]
        weights[first] = signs[first] = 0


def lasso(gram: np.ndarray, moments: np.ndarray, l1: float, start: np.ndarray) -> np.ndarray:
    """Minimises `_objective` by an active set, which ends at the optimum however the columns are conditioned."""
    gram = gram + _RIDGE * np.diag(gram.diagonal())
    weights = _settle(gram, moments, l1, start, np.sign(start) if l1 else np.ones_like(start))
    while True:
        pull = np.where(weights == 0, moments - gram @ weights, 0)
        if np.abs(pull).max(initial=0) <= l1:
            return weights
        signs, strongest = np.sign(weights), np.abs(pull).argmax()
        signs[strongest] = np.sign(pull[strongest])
        better = _settle(gram, moments, l1, weights, signs)
        if _objective(gram, moments, l1, better) >= _objective(gram, moments, l1, weights):  # Only rounding is left.
            return weights
        weights = better


def on_edges(covariance: np.ndarray, edges: np.ndarray, l1: float, start: np.ndarray) -> np.ndarray:
    """The best weights that use only these edges, which must be acyclic."""
    weights = np.zeros_like(covariance)
    for child, parents in enumerate(edges.T):
        gram = covariance[np.ix_(parents, parents)]
        weights[parents, child] = lasso(gram, covariance[parents, child], l1, start[parents, child])
    return weights


def in_its_order(weights: np.ndarray) -> np.ndarray:
    """Every edge that respects one topological order of an acyclic graph."""
    parents = {child: np.flatnonzero(column).tolist() for child, column in enumerate(weights.T)}
    rank = np.argsort(list(TopologicalSorter(parents).static_order()))
    return rank[:, None] < rank


def above(covariance: np.ndarray, weights: np.ndarray, l1: float, threshold: float) -> np.ndarray:
    """Drops the weak edges. They go by halves, with a fit between: one may be weak only for sharing with another."""
    while (weak := (weights != 0) & (np.abs(weights) <= threshold)).any():
        edges = weights != 0
        for child in np.flatnonzero(weak.any(0)):
            strengths = np.abs(weights[:, child])
            edges[:, child] &= strengths > np.median(strengths[weak[:, child]])
        weights = on_edges(covariance, edges, l1, weights)
    return weights
