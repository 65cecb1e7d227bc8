"""Measured times of training steps on this machine's accelerator, and their costliest kernels.

python benchmarks/gpu_step.py [--keep FOLDER] [--costliest N] ["PRESET key=value ..." ...]
"""

import argparse
import gzip
import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import jax
from timing import header, row

from cubit_jax.check.parts import Part, Result
from cubit_jax.check.processes import run_parts
from cubit_jax.check.steps import Steps
from cubit_jax.config.schema import load_config

CASES = [
    "125m model.mixer=attention data.batch_size=32",
    "125m data.batch_size=32 model.implementation=flash",
    "125m data.batch_size=32 model.implementation=mosaic_gpu",
]


def kernels(step: Callable[[], float]) -> dict[str, list[float]]:
    """The milliseconds and the launches of each kernel in one step."""
    times, launches = Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            step()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in trace.planes if plane.name.endswith("GPU:0") for line in plane.lines]
    for event in (event for line in lines if line.name.startswith("Stream") for event in line.events):
        times[event.name] += event.duration_ns / 1e6
        launches[event.name] += 1
    return {name: [total, launches[name]] for name, total in times.most_common()}


def measure(wait_for_turn: Callable[[], None], case: str, keep: str | None) -> Result:
    preset, *overrides = case.split()
    began = time.monotonic()
    steps = Steps(load_config(preset, ["model.vocab_size=50257", *overrides]), jax.local_devices())
    compiling = time.monotonic() - began
    wait_for_turn()
    result = steps.speed()
    result.figures["compiling"] = compiling
    result.figures["gigabytes"] = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9
    result.figures["kernels"] = found = kernels(steps.step)
    if keep:
        text = "".join(f"// {ms:.4f} {count} {name}\n" for name, (ms, count) in found.items()) + steps.program.as_text()
        Path(keep).mkdir(parents=True, exist_ok=True)
        Path(keep, re.sub(r"[^\w.]+", "-", case) + ".hlo.gz").write_bytes(gzip.compress(text.encode(), 3))
    for name in sorted(found, key=lambda name: re.search(r"_\d+$", name) is None):  # XLA numbers those of a sort.
        if (sort := re.sub(r"(_+\d+)+$", "", name)) != name:
            found[sort] = [a + b for a, b in zip(found.get(sort, [0, 0]), found.pop(name), strict=True)]
    return result


def show(part: Part, result: Result) -> None:
    print(f"\n{part.name}: {result.detail}", result.figures.get("log", ""), flush=True)
    if found := result.figures.get("kernels"):
        busy, launches = map(sum, zip(*found.values(), strict=True))
        memory, compiling = result.figures["gigabytes"], result.figures["compiling"]
        title = f"{busy:.1f} ms in {launches:,} launches, {memory:.1f} GB, compiled in {compiling:.0f} s"
        header(title, ["kernel", "ms", "launches"])
        for name in sorted(found, key=found.get, reverse=True)[: args.costliest]:
            row(name[:70], f"{found[name][0]:.1f}", found[name][1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="each is a preset and overrides")
    parser.add_argument("--keep", metavar="FOLDER", help="write each program here, under the times of its kernels")
    parser.add_argument("--costliest", type=int, default=8, metavar="N", help="kernels to list for each (8)")
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    parts = [Part(case, "gpu_step.measure", {"case": case, "keep": args.keep}, True) for case in args.cases]
    run_parts(parts, len(parts), 600, show)
