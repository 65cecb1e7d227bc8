"""A picture of an acyclic graph, with causes to the left of their effects."""

import textwrap
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

POSITIVE, NEGATIVE = "#1f6fb4", "#d1495b"
CELL = 1.7, 0.75  # Inches for each variable.


def _layout(weights: np.ndarray) -> np.ndarray:
    """(x, y) for each variable: x is the longest path to it, and y is near its neighbours'."""
    parents = {j: np.flatnonzero(column).tolist() for j, column in enumerate(weights.T)}
    x, y = np.zeros((2, len(weights)))
    for j in TopologicalSorter(parents).static_order():
        x[j] = x[parents[j]].max(initial=-1) + 1
    linked = (weights != 0) | (weights.T != 0)
    for layer in [*np.unique(x)] * 4:
        members = np.flatnonzero(x == layer)
        pull = np.where(linked.any(1), linked @ y / np.maximum(linked.sum(1), 1), -np.inf)
        y[members[np.argsort(pull[members], kind="stable")]] = np.arange(len(members)) - (len(members) - 1) / 2
    return np.stack([x, y], 1)


def _bend(places: np.ndarray, i: int, j: int) -> float:
    """The gentlest arc from i to j that keeps clear of the other labels, or else comes closest to it."""
    bends, t = np.array([0, 0.06, -0.06, 0.12, -0.12, 0.2, -0.2, 0.3, -0.3]), np.linspace(0, 1, 40)[:, None]
    dx, dy = step = places[j] - places[i]
    arcs = places[i] + t * step + 2 * t * (1 - t) * bends[:, None, None] * (dy, -dx)
    gaps = np.abs(arcs[:, :, None] - np.delete(places, [i, j], 0)) / (0.5, 0.22)
    return bends[gaps.max(-1).min((1, 2), initial=1).argmax()]


def draw(path: Path, names: list[str], weights: np.ndarray) -> None:
    places = _layout(weights)
    low, high = places.min(0) - (0.5, 0.9), places.max(0) + (0.5, 0.6)  # noqa: RUF005
    inches = np.maximum((high - low) * CELL, (3, 2))
    figure = Figure(figsize=inches, dpi=min(130, 6000 / inches.max()))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    axes.set_axis_off()
    box = {"boxstyle": "round,pad=0.35", "facecolor": "#f4f4f4", "edgecolor": "#555555"}
    labels = [
        axes.text(x, y, label, size=9, ha="center", va="center", bbox=box, parse_math=False, usetex=False)
        for (x, y), label in zip(places, (textwrap.fill(name, 16, max_lines=3) for name in names), strict=True)
    ]
    figure.draw_without_rendering()  # Sizes the boxes, at which the arrows stop.
    for i, j in np.argwhere(weights).tolist():
        arrow = FancyArrowPatch(
            places[i],
            places[j],
            patchA=labels[i].get_bbox_patch(),
            patchB=labels[j].get_bbox_patch(),
            arrowstyle="-|>",
            mutation_scale=13,
            connectionstyle=f"arc3,rad={_bend(places * CELL, i, j)}",
            color=POSITIVE if weights[i, j] > 0 else NEGATIVE,
            linewidth=0.5 + 2 * abs(weights[i, j]) / np.abs(weights).max(),
            zorder=4,
            alpha=0.8,
        )
        axes.add_artist(arrow)
    keys = [Line2D([], [], color=POSITIVE, label="positive"), Line2D([], [], color=NEGATIVE, label="negative")]
    figure.legend(handles=keys, loc="lower center", ncols=2, frameon=False, fontsize=8)
    figure.savefig(path)
