"""A comparison as headings, sentences, tables and plots."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from cubit_jax.compare.best import Choice
from cubit_jax.compare.groups import Comparison, Group
from cubit_jax.compare.pages import Block, Cell, Heading, Note, Table
from cubit_jax.compare.plots import Curve, Plot
from cubit_jax.compare.records import Measure

MOST_POINTS = 400
TITLES = {  # In the order of their tables.
    "loss": "Loss by evaluation length (lower is better)",
    "probe": "Probe accuracy, by difficulty",
    "task": "Task scores",
    "validation_loss": "Last validation loss, by training length (lower is better)",
    "equal": "Validation loss at equal FLOPs and at equal time (lower is better)",
}
EQUAL = (
    "The budget is the cheapest run's. Costlier runs are read before their rate has decayed, which counts against them."
)
KEY = (
    "Figures are means over seeds, and losses are in nats a token. With each is its gap to the baseline ± a 95% "
    "Student-t interval, paired by seed. Bold marks an interval that excludes zero; with no true gap, 1 in 20 does."
)


def _measures(groups: list[Group]) -> dict[tuple[str, str], list[Measure]]:
    """The columns of each table."""
    tables = defaultdict(list)
    for measure in sorted({measure for group in groups for record in group.records for measure in record.figures}):
        tables[measure.kind, measure.basis].append(measure)
    return dict(sorted(tables.items(), key=lambda table: list(TITLES).index(table[0][0])))


def blocks(comparison: Comparison) -> Iterator[Block]:
    yield from map(Note, comparison.notes)
    yield KEY
    for groups in comparison.sections:
        run = groups[0].records[0].run
        data = ", ".join(source.label for source in run.config.data.sources().values())
        yield Heading(2, f"Trained on {data}" if run.facts["corpus"] else f"Imported: {run.folder.name}")
        yield f"Tokenizer {run.tokenizer_name()} ({run.facts.get('tokenizer')}), corpus {run.facts['corpus']}."
        for (kind, basis), columns in _measures(groups).items():
            scored = [group for group in groups if any(map(group.figures, columns))]
            yield Heading(3, TITLES[kind])
            yield f"Scored on {basis}."
            yield _table(scored, columns)
            if kind == "loss":
                yield [plot for length, some in _by_length(scored) for plot in _length_plots(length, some, columns)]
            elif kind == "probe" and len(columns) > 1:
                yield [_by_column("Accuracy by difficulty", "difficulty", "accuracy", scored, columns, float)]
            elif kind == "equal":
                yield EQUAL
        yield Heading(3, "Loss curves")
        yield [plot for length, some in _by_length(groups) for plot in _curve_plots(length, some)]
        yield Heading(3, "Size and speed")
        yield "Times leave out compiling and validation, and compare only between runs on the same hardware."
        costs = [[g.label, *("" if x is None else f"{x:,.0f}" for x in g.cost().values())] for g in groups]
        yield Table(["Runs", "Parameters", "Tokens", "Seconds", "Tokens a second"], costs)
        yield Heading(3, "Runs")
        rows = [[g.label, g.particulars, ", ".join(record.run.folder.name for record in g.records)] for g in groups]
        yield Table(["Runs", "Settings that vary", "Folders"], rows, words=3)
    if comparison.choices:
        yield Heading(2, "Tuning")
        yield "Each arm's lowest seed chose its value by the last validation loss, and is in no table above."
        yield _tuning_table(comparison.choices)


def _tuning_table(choices: list[Choice]) -> Table:
    values = [value for choice in choices for value, _ in choice.losses]
    numbers = all(type(value) in (int, float) for value in values)
    columns = list(dict.fromkeys(map(str, sorted(values) if numbers else values)))
    rows: list[list[str | Cell]] = []
    for choice in choices:
        cells = {str(value): Cell("diverged" if loss == math.inf else f"{loss:.4f}") for value, loss in choice.losses}
        best = str(choice.value)
        cells[best] = Cell(cells[best].text, "best, at the edge" if choice.at_edge else "best", bold=True)
        rows.append([choice.winner, *(cells.get(column, "") for column in columns)])
    return Table(["Best run", *columns], rows)


def _table(groups: list[Group], columns: list[Measure]) -> Table:
    names = [measure.column for measure in columns]
    header = [f"{m.column} ({m.fingerprint[:8]})" if names.count(m.column) > 1 else str(m.column) for m in columns]
    rows: list[list[str | Cell]] = []
    for group in groups:
        name = Cell(group.label, f"against {group.baseline.label}" if group.baseline else group.role)
        rows.append([name, str(len(group.records)), *(_cell(group, measure) for measure in columns)])
    return Table(["Runs", "Seeds", *header], rows)


def _cell(group: Group, measure: Measure) -> Cell:
    if not (seeds := len(group.figures(measure))):
        return Cell("")
    if math.isnan(mean := group.mean(measure)):
        return Cell("not finite")
    text = f"{mean:.4f}" + f" ({seeds} of {len(group.records)} seeds)" * (seeds < len(group.records))
    if not (gap := group.gap(measure)) or math.isnan(gap.value):
        return Cell(text)
    if gap.margin is None:
        return Cell(text, f"{gap.value:+.4f}, no interval")
    how = "" if gap.pairs == seeds else f", {gap.pairs} pairs" if gap.pairs else ", unpaired"
    return Cell(text, f"{gap.value:+.4f} ± {gap.margin:.4f}{how}", abs(gap.value) > gap.margin)


def _by_length(groups: list[Group]) -> Iterator[tuple[int, list[Group]]]:
    for length in sorted({group.settings["data.seq_len"] for group in groups}):
        yield length, [group for group in groups if group.settings["data.seq_len"] == length]


def _by_column(title: str, x: str, y: str, groups: list[Group], columns: list[Measure], shown: Any) -> Plot:
    curves = []
    for colour, group in enumerate(groups):
        known = {measure.column: shown(group.mean(measure)) for measure in columns if group.figures(measure)}
        curves.append(Curve(group.label, colour, list(known), list(known.values())))
    return Plot(title, x, y, curves)


def _length_plots(length: int, groups: list[Group], columns: list[Measure]) -> Iterator[Plot]:
    yield _by_column(
        f"Perplexity, trained at length {length}", "evaluation length", "perplexity", groups, columns, np.exp
    )
    gaps, positions, longest = [], [], columns[-1]
    for colour, group in enumerate(groups):
        if found := {measure.column: gap for measure in columns if (gap := group.gap(measure))}:
            margins = [gap.margin or 0 for gap in found.values()]
            gaps.append(Curve(group.label, colour, list(found), [gap.value for gap in found.values()], margins))
        if seeds := [record.positions[longest] for record in group.records if longest in record.positions]:
            positions.append(Curve(group.label, colour, list(seeds[0]), np.mean([list(x.values()) for x in seeds], 0)))
    if gaps:
        yield Plot(f"Gap to the baseline, trained at length {length}", "evaluation length", "nats a token", gaps)
    if positions:
        yield Plot(f"Loss by position, trained at length {length}", "position", "nats a token", positions)


def _curve_plots(length: int, groups: list[Group]) -> Iterator[Plot]:
    for key, axis in (
        ("loss", "tokens"),
        ("loss", "seconds"),
        ("validation_loss", "tokens"),
        ("validation_loss", "flops"),
    ):
        curves = []
        for colour, group in enumerate(groups):
            series = [{s: x for s, x in record.series(key).items() if axis in x} for record in group.records]
            if steps := sorted(set(series[0]).intersection(*series)):
                points = np.array([[(one[s][axis], one[s][key]) for s in steps] for one in series], float).mean(0)
                x, y = np.transpose([part.mean(0) for part in np.array_split(points, min(len(steps), MOST_POINTS))])
                curves.append(Curve(group.label, colour, x, y))
        if any(len(curve.x) > 1 for curve in curves):
            name = "Training" if key == "loss" else "Validation"
            unit = axis.replace("flops", "FLOPs")
            yield Plot(f"{name} loss against {unit}, at length {length}", unit, "nats a token", curves)


def rows(comparison: Comparison) -> Iterator[dict[str, object]]:
    """One for each figure of each finished group."""
    for groups in comparison.sections:
        for group in (group for group in groups if group.records[0].finished):
            facts = group.records[0].run.facts
            common = {"group": group.label, "corpus": facts["corpus"], "tokenizer": facts.get("tokenizer")}
            for name, value in group.cost().items():
                yield common | {"measure": name, "seeds": len(group.records), "mean": value}
            for measure in sorted({measure for record in group.records for measure in record.figures}):
                row = common | {"measure": measure.kind, "at": measure.column, "basis": measure.basis}
                row |= {"fingerprint": measure.fingerprint, "seeds": len(group.figures(measure))}
                if group.baseline and (gap := group.gap(measure)):
                    row |= {
                        "baseline": group.baseline.label,
                        "gap": gap.value,
                        "margin": gap.margin,
                        "pairs": gap.pairs,
                    }
                yield row | {"mean": group.mean(measure)}
