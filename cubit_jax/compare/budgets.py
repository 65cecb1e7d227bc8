"""Each run's validation loss when it had spent as many FLOPs, or as many seconds, as the cheapest run did in all."""

from collections import defaultdict

import numpy as np

from cubit_jax.compare.records import Measure, Record

_UNITS = {"flops": "FLOPs", "seconds": "seconds"}


def add_equal_budgets(records: list[Record]) -> None:
    """Adds figures to finished runs of one corpus. Between two validations, the loss is interpolated."""
    by_length = defaultdict(list)
    for record in records:
        if record.finished and len(lines := list(record.series("validation_loss").values())) > 1:
            by_length[record.run.config.data.seq_len, record.validation_basis].append((record, lines))
    for (length, basis), runs in by_length.items():
        for key, unit in _UNITS.items():
            known = [(record, lines) for record, lines in runs if key in lines[-1]]
            budget = min((lines[-1][key] for _, lines in known), default=0)
            measure = Measure("equal", f"{basis} of {length:,}", f"{budget:.3g} {unit}")
            for record, lines in known:
                spent, losses = np.array([(line[key], line["validation_loss"]) for line in lines], float).T
                if spent[0] <= budget:
                    record.figures[measure] = float(np.interp(budget, spent, losses))
