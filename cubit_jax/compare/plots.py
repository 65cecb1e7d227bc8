"""The plots of `cubit eval` and `cubit compare`."""

import io
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from cubit_jax.util.cells import printable

if TYPE_CHECKING:
    from cubit_jax.evaluate.perplexity import Perplexity

COLOURS = ("#444444", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


class Curve(NamedTuple):
    label: str
    colour: int
    x: Any
    y: Any
    margins: Sequence[float] | None = None


class Plot(NamedTuple):
    title: str
    x: str
    y: str
    curves: list[Curve]


def _length_axis(axes: Axes, ticks: Iterable[float]) -> None:
    ticks = sorted(set(ticks))
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks], rotation=45)
    axes.minorticks_off()


def svg(plot: Plot, creator: str) -> bytes:
    """One of a comparison's plots."""
    style = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "svg.hashsalt": creator}
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # The reader's browser has the fonts.
        across = 2 if max(len(curve.label) for curve in plot.curves) < 28 else 1
        figure = Figure((5, 3.4 + 0.2 * len(plot.curves) / across), layout="constrained")
        axes, by_length = figure.subplots(), plot.x.endswith(("length", "position", "difficulty"))
        for index, (label, colour, x, y, margins) in enumerate(plot.curves):
            turn, colour = divmod(colour, len(COLOURS))
            line: Any = {"color": COLOURS[colour], "ls": ("-", "--", ":", "-.")[turn % 4], "lw": 1.3, "ms": 4}
            aside = 1.04 ** (index - (len(plot.curves) - 1) / 2) if margins else 1  # So that no bar hides another.
            name = " " + re.sub(r"(?<=^.{50}).{2,}", "…", printable(label))  # A legend skips a leading underscore.
            axes.errorbar(np.multiply(x, aside), y, margins, marker="o" * (len(x) < 12), label=name, **line)
        if by_length:
            _length_axis(axes, (x for curve in plot.curves for x in curve.x))
        else:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            late = np.concatenate([curve.y[len(curve.y) // 10 :] for curve in plot.curves])
            if len(late := late[np.isfinite(late)]) and (spread := np.ptp(late)):  # The first steps would dwarf these.
                axes.set_ylim(late.min() - spread / 20, late.max() + spread / 5)
        if plot.y == "accuracy":
            axes.set_ylim(0, 1.03)
        if plot.curves[0].margins:
            axes.axhline(0, color=COLOURS[0], lw=1)
        axes.set(xlabel=plot.x, ylabel=plot.y)
        axes.set_title(plot.title, fontsize=11)
        axes.grid(alpha=0.25)
        figure.legend(loc="outside lower center", ncols=across, frameon=False, fontsize=9)
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Creator": creator, "Date": None})
    return buffer.getvalue()


def plot_perplexities(results: Sequence["Perplexity"], trained_length: int, path: Path) -> None:
    """One model's perplexity by length, beside its loss by position."""
    results = sorted(results, key=lambda result: result.length)
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    lengths = [result.length for result in results]
    errors = [result.perplexity * (result.standard_error or 0) for result in results]
    left.errorbar(lengths, [result.perplexity for result in results], errors, color="black", marker="o", capsize=3)
    left.set(title="Perplexity by length", xlabel="Window length (tokens)", ylabel="Perplexity ± standard error")
    for result in reversed(results):
        positions, losses = zip(*((part["last"], part["loss"]) for part in result.by_position), strict=True)
        right.plot(positions, losses, marker=".", label=f"length {result.length:,}")
    right.set(title="Loss by position", xlabel="Position in the window", ylabel="Loss (nats a token)")
    for axes, ticks in (left, lengths), (right, [part["last"] for result in results for part in result.by_position]):
        _length_axis(axes, ticks)
        axes.grid(alpha=0.3)
        if lengths[0] <= trained_length <= lengths[-1]:
            axes.axvline(trained_length, color="grey", linestyle=":", label="training length")
    right.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def plot_grid(rows: Sequence[dict[str, Any]], keys: Sequence[str], title: str, path: Path) -> None:
    """A heat map. `keys` name what goes across, what goes down and what fills the cells."""
    across, down = (sorted({row[key] for row in rows}) for key in keys[:2])
    cells = np.full((len(down), len(across)), np.nan)
    for row in rows:
        cells[down.index(row[keys[1]]), across.index(row[keys[0]])] = row[keys[2]]
    figure = Figure((max(5, 2 + 0.8 * len(across)), 1.6 + 0.5 * len(down)), layout="constrained")
    axes, top = figure.subplots(), max(np.nanmax(cells), 1)
    figure.colorbar(axes.imshow(cells, cmap="Blues", vmin=0, vmax=top, aspect="auto"), label=keys[2])
    for y, x in np.argwhere(np.isfinite(cells)).tolist():
        axes.text(x, y, f"{cells[y, x]:.2f}", ha="center", va="center", color="w" if cells[y, x] > top / 2 else "k")
    axes.set_xticks(range(len(across)), [f"{value:,}" for value in across])
    axes.set_yticks(range(len(down)), [f"{value:g}" for value in down])
    axes.set(title=title, xlabel=keys[0], ylabel=keys[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)
