"""Graphs as matrices, where entry (i, j) is the edge i -> j: ordering and pruning them."""

import numpy as np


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
