"""From a table on disk to its graph on disk."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cubit_jax.dag.solver import fit
from cubit_jax.dag.table import edge_matrix, read_edges, read_table, write_edges
from cubit_jax.util.errors import UserError
from cubit_jax.util.progress import progress, say

MAX_COLUMNS = {"solver": 500, "transformer": 64}
MAX_SPREAD = 300  # Of standard deviations. Past it, gradient steps stall on the narrow columns.


def _check_outputs(inputs: list[Path], outputs: list[Path]) -> None:
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise UserError("--out and --plot are the same file. Give each its own.")
    for path in outputs:
        if path.exists() and any(path.samefile(source) for source in inputs):
            raise UserError(f"{path} is an input, and would be overwritten. Choose another name.")
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(f"Cannot write {path}: give a file name in a folder that exists.")


def fit_table(
    table: Path,
    out: Path,
    *,
    plot: Path | None,
    engine: str,
    forbid: Sequence[tuple[str, str]],
    forbid_file: Path | None,
    standardize: bool,
    l1: float,
    threshold: float,
) -> int:
    """Returns the number of edges written."""
    if not (0 <= l1 < np.inf and 0 <= threshold < np.inf):
        raise UserError("--l1 and --threshold must be finite, and at least 0.")
    _check_outputs([path for path in (table, forbid_file) if path], [path for path in (out, plot) if path])
    names, data = read_table(table, MAX_COLUMNS[engine])
    forbidden = edge_matrix([*forbid, *(read_edges(forbid_file) if forbid_file else [])], names)
    spread = data.std(0)
    if standardize:
        data /= spread
    elif spread.max() > MAX_SPREAD * spread.min():
        raise UserError(
            f"Column {names[spread.argmax()]!r} varies {spread.max() / spread.min():,.0f} times as widely as "
            f"{names[spread.argmin()]!r}, and the limit is {MAX_SPREAD}. The method assumes equal noise in every "
            "column: put them in comparable units, or pass --standardize."
        )
    say(f"Fitting {len(names)} variables to {len(data):,} rows with the {engine}.")
    with progress("fit", 100) as report:
        weights = fit(
            data, forbidden=forbidden, l1=l1, threshold=threshold, transformer=engine == "transformer", report=report
        )
    write_edges(out, names, weights)
    if plot:
        from cubit_jax.dag.draw import draw

        draw(plot, names, weights)
    return int(np.count_nonzero(weights))
