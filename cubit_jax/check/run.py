"""The whole check: describe the machine, run its parts, and keep the verdict."""

import os
from collections import defaultdict
from dataclasses import asdict

from cubit_jax.check.parts import Part, Result, plan
from cubit_jax.check.processes import run_parts
from cubit_jax.check.report import Report
from cubit_jax.ops import verdict
from cubit_jax.ops.backends import Case
from cubit_jax.util.errors import UserError

Row = tuple[Part, Result]

_MACHINE = Part("machine", "cubit_jax.check.machine.describe", all_devices=True)
_MOST_JOBS = 12  # Each holds about 2 GB of the host's memory, and 1 GB of the first GPU's.


def judge(rows: list[Row]) -> verdict.Verdict:
    """A back end passes if every part that names it does."""
    statuses: dict[str, set[str]] = defaultdict(set)
    seconds: dict[Case, dict[str, float]] = defaultdict(dict)
    for part, result in rows:
        if name := part.arguments.get("implementation"):
            statuses[name].add(result.status)
            if "case" in part.arguments and "seconds" in result.figures:
                seconds[Case(**part.arguments["case"])][name] = result.figures["seconds"]
    outcomes: dict[str, verdict.Outcome] = {
        name: "wrong" if "wrong" in found else "pass" if found == {"pass"} else "unproven"
        for name, found in statuses.items()
    }
    return verdict.Verdict(outcomes, [verdict.Timing(case, times) for case, times in seconds.items()])


def _consequences(found: verdict.Verdict) -> list[str]:
    lines = [f"`auto` will not use {name}." for name, outcome in found.outcomes.items() if outcome == "wrong"]
    if found.outcomes.get("mosaic_gpu") == "unproven":
        lines.append("`auto` will not use mosaic_gpu until all its parts pass. --limit gives them longer.")
    elif found.outcomes.get("mosaic_gpu") == "pass":
        faster = sum(found.prefers_mosaic_gpu(timing.case) for timing in found.timings)
        lines.append(f"`auto` will use mosaic_gpu where it was faster: in {faster} of {len(found.timings)} cases.")
    return lines


def _chosen(parts: list[Part], only: str | None) -> list[Part]:
    if chosen := [part for part in parts if set((only or "").split()) <= set(part.name.split())]:
        return chosen
    raise UserError(f"--only: no part has the words {only!r}. The parts: {'; '.join(part.name for part in parts)}")


def check(report: Report, only: str | None, jobs: int | None, limit: float, instead: list[Part] | None = None) -> bool:
    """Whether every part passed, of the machine's own or those given `instead`.

    This process never opens a device, which might then be closed to the parts.
    """
    rows: list[Row] = []

    def finished(part: Part, result: Result) -> None:
        rows.append((part, result))
        report.row(part, result)

    run_parts([_MACHINE], 1, limit, finished)
    if rows[0][1].status != "pass":
        report.end("Nothing else can be checked until that is put right.", passed=False)
        return False
    machine = rows[0][1].figures
    parts = _chosen(instead or plan(machine), only)
    run_parts(parts, jobs or (min(os.cpu_count() or 1, _MOST_JOBS) if machine["shareable"] else 1), limit, finished)

    failed = [part.name for part, result in rows if result.status != "pass"]
    lines = [
        f"{len(rows) - len(failed)} of {len(rows)} parts passed." + f" Failed: {'; '.join(failed)}." * bool(failed)
    ]
    found = None if only or instead else judge(rows)
    if found and machine["platform"] != "cpu":
        try:
            lines += [f"The verdict is in {verdict.save(machine['key'], found)}.", *_consequences(found)]
        except OSError as error:
            lines.append(f"The verdict could not be kept: {error}. Set CUBIT_CACHE to a folder that can be written.")
    report.end("\n".join(lines), not failed, asdict(found) if found else None)
    return not failed
