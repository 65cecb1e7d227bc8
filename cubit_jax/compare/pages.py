"""Writes a report as HTML, Markdown or CSV. Whatever text it is given stays text."""

import base64
import csv
import html
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from cubit_jax.compare.plots import Plot, svg
from cubit_jax.util.cells import as_text, printable
from cubit_jax.util.errors import UserError

MARK = "cubit compare, format 1"
COLUMNS = "group,measure,at,seeds,mean,baseline,gap,margin,pairs,basis,fingerprint,corpus,tokenizer"
HEAD = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="generator" content="{MARK}">
<meta name="viewport" content="width=device-width, initial-scale=1"><title>Comparison of runs</title>
<style>
body {{font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 62em; margin: auto;
  padding: 0 1em 2em}}
h2, p {{overflow-wrap: anywhere}} h3 {{margin: 1.8em 0 .3em}}
.note {{background: #fff4d6; border-left: 4px solid #e69f00; padding: .4em .7em; margin: .3em 0}}
.table {{overflow-x: auto}} table {{border-collapse: collapse; font-variant-numeric: tabular-nums}}
th, td {{padding: .3em .7em; border-bottom: 1px solid #ddd; text-align: right; vertical-align: top;
  white-space: nowrap}}
.words {{text-align: left; white-space: normal; min-width: 9em}} small {{display: block; color: #555}}
.words:first-child {{position: sticky; left: 0; background: #fff; padding-left: 0; overflow-wrap: anywhere}}
.plots {{display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24em, 100%), 1fr)); gap: 1em;
  margin-top: 1em}}
img {{width: 100%}} @media (max-width: 32em) {{table {{font-size: 12px}} th, td {{padding: .3em .4em}}}}
</style>
<h1>Comparison of runs</h1>"""


class Heading(NamedTuple):
    level: int
    text: str


class Note(NamedTuple):
    text: str


class Cell(NamedTuple):
    text: str
    detail: str = ""
    bold: bool = False


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    words: int = 1  # The leading columns that are not numbers.

    def cells(self) -> list[list[Cell]]:
        return [[Cell(x) if isinstance(x, str) else x for x in row] for row in (self.header, *self.rows)]


Block = str | Heading | Note | Table | list[Plot]


def as_html(blocks: Iterable[Block], out: Path) -> dict[Path, bytes]:
    def tag(name: str, text: str, attributes: str = "") -> str:
        return f"<{name}{attributes}>{html.escape(printable(text))}</{name}>"

    def cell(name: str, content: Cell, words: bool) -> str:
        detail = tag("small", content.detail) if content.detail else ""
        inner = tag("span", content.text) + (f"<b>{detail}</b>" if content.bold else detail)
        return f"<{name}{' class=words' * words}>{inner}</{name}>"

    parts = [HEAD]
    for block in blocks:
        if isinstance(block, Table):
            parts.append('<div class="table"><table>')
            for index, row in enumerate(block.cells()):
                cells = (cell("td" if index else "th", x, column < block.words) for column, x in enumerate(row))
                parts.append(f"<tr>{''.join(cells)}</tr>")
            parts.append("</table></div>")
        elif isinstance(block, list):
            sources = {plot.title: base64.b64encode(svg(plot, MARK)).decode() for plot in block}
            images = (f'<img alt="{title}" src="data:image/svg+xml;base64,{x}">' for title, x in sources.items())
            parts += ['<div class="plots">', *images, "</div>"]
        elif isinstance(block, Heading):
            parts.append(tag(f"h{block.level}", block.text))
        else:
            parts.append(tag("p", block.text, ' class="note"') if isinstance(block, Note) else tag("p", block))
    return {out: "\n".join([*parts, "</html>\n"]).encode()}


def as_markdown(blocks: Iterable[Block], out: Path) -> dict[Path, bytes]:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*_\[\]|#~$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", html.escape(printable(text), quote=False))

    def cell(content: Cell) -> str:
        detail = f"**{plain(content.detail)}**" if content.bold else plain(content.detail)
        return plain(content.text) + (detail and f" ({detail})")

    parts, files = [f"<!-- {MARK} -->\n# Comparison of runs"], dict[Path, bytes]()
    for block in blocks:
        if isinstance(block, Table):
            header, *rows = ([cell(x) for x in row] for row in block.cells())
            rule = ["---" if column < block.words else "--:" for column in range(len(header))]
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
        elif isinstance(block, list):
            for plot in block:
                files[path := out.with_name(f"{out.stem}-{len(files) + 1}.svg")] = svg(plot, MARK)
                parts.append(f"![{plot.title}]({quote(path.name)})")
        elif isinstance(block, Heading):
            parts.append(f"{'#' * block.level} {plain(block.text)}")
        else:
            parts.append(f"> Note: {plain(block.text)}" if isinstance(block, Note) else plain(block))
    return files | {out: ("\n\n".join(parts) + "\n").encode()}


def as_csv(rows: Iterable[dict[str, object]], out: Path) -> dict[Path, bytes]:
    writer = csv.DictWriter(buffer := io.StringIO(), COLUMNS.split(","))
    writer.writeheader()
    for row in rows:
        writer.writerow({key: as_text(printable(x)) if isinstance(x, str) else x for key, x in row.items()})
    return {out: buffer.getvalue().encode()}


def write(files: dict[Path, bytes]) -> None:
    """Replaces an earlier report, and nothing else."""
    for path in filter(Path.exists, files):
        with path.open("rb") as file:
            start = file.read(2000)
        if start and MARK.encode() not in start and not start.startswith(COLUMNS.encode()):
            raise UserError(f"{path} exists, and is not from cubit compare. Choose another --out")
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
