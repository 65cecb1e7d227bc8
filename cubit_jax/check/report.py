"""Shows each row as it finishes, and keeps a file that is whole after every row."""

import json
import sys
import time
from pathlib import Path
from textwrap import indent
from typing import Any

from cubit_jax.check.parts import Part, Result

_NAME_WIDTH = 50


class Report:
    def __init__(self, as_json: bool, out: Path | None) -> None:
        self._as_json, self._out, self._began = as_json, out, time.monotonic()
        self._text = ""
        self._data: dict[str, Any] = {"version": 1, "rows": [], "verdict": None, "passed": None}
        self._write()  # A path that cannot be written fails now.

    def row(self, part: Part, result: Result) -> None:
        elapsed = time.monotonic() - self._began
        self._data["rows"].append({"name": part.name, "elapsed": round(elapsed, 1), **vars(result)})
        first, *rest = result.detail.splitlines()
        status = result.status if result.status == "pass" else result.status.upper()
        lines = [f"{elapsed:4.0f} s  {status:9}  {part.name:{_NAME_WIDTH}}  {first}", *(8 * " " + x for x in rest)]
        self._show("\n".join(lines))
        if log := result.figures.get("log"):  # For a bug report. The terminal is spared it.
            self._text += indent(log.rstrip(), 8 * " " + "| ") + "\n"
        self._write()

    def end(self, summary: str, passed: bool, verdict: dict[str, Any] | None = None) -> None:
        self._data |= {"passed": passed, "verdict": verdict}
        self._show(summary)
        self._write()
        if self._as_json:
            print(json.dumps(self._data, indent=2))

    def _show(self, text: str) -> None:
        self._text += text + "\n"
        print(text, file=sys.stderr if self._as_json else sys.stdout, flush=True)

    def _write(self) -> None:
        if self._out:
            as_json = self._as_json or self._out.suffix.lower() == ".json"
            self._out.write_text(json.dumps(self._data, indent=2) + "\n" if as_json else self._text, "utf-8")
