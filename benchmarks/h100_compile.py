"""Compile the solves for an H100, with no GPU, and print what the compiler reports. Fails if a kernel spills.

Needs `jax[cuda13]==0.11.2`. Run it as `python benchmarks/h100_compile.py [kernels] [programs]`.
"""

import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
from standin import compile_for_h100

from cubit_jax import ops

TOKENS = 32_768
HEADS = {64: 12, 128: 16}
OPS = {"krr": ops.krr_solve, "delta": ops.delta_solve, "attention": ops.attention}


def compile_op(kind: str, implementation: str, dim: int, length: int) -> jax.stages.Compiled:
    """Forward and backward, in bfloat16, with packed documents."""
    x = jax.ShapeDtypeStruct((TOKENS // length, length, HEADS[dim], dim), "bfloat16")
    head, token = (jax.ShapeDtypeStruct(shape, "float32") for shape in (x.shape[2:3], x.shape[:3]))
    args = {"krr": (x, x, head, head), "delta": (x, x, x, token), "attention": (x, x, x)}[kind]

    def both(segments: jax.Array, cotangent: jax.Array, *args: jax.Array) -> Any:
        out, pull = jax.vjp(partial(OPS[kind], segment_ids=segments, implementation=implementation), *args)
        return out, pull(cotangent)

    return compile_for_h100(both, jax.ShapeDtypeStruct(x.shape[:2], "int32"), x, *args)


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def kernels() -> None:
    """Each kernel's worst figures over the shortest and the longest length."""
    print("| Kernel | Head size | Registers | Spilled bytes | Shared memory, KiB | Programs a multiprocessor |")
    print("|---|---|---|---|---|---|")
    faults = []
    for kind, dim in ((kind, dim) for kind in OPS for dim in HEADS):
        worst: dict[str, tuple[int, ...]] = {}
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MOSAIC_GPU_DUMP_TO"] = folder
            for length in (1024, 16_384):
                compile_op(kind, "mosaic_gpu", dim, length)
            for path in sorted(Path(folder).glob("*.ptxas")):
                report, name = path.read_text(), re.sub(r"_\d+$", "", path.stem)
                shared = _number(r"smem_scratch_bytes=(\d+)", path.with_suffix(".resources.txt").read_text())
                figures = _number(r"Used (\d+) registers", report), _number(r"(\d+) bytes spill stores", report), shared
                worst[name] = tuple(map(max, figures, worst.get(name, figures)))
                if figures[1] or "Performance Loss" in report:  # The latter is ptxas serialising the tensor cores.
                    faults.append(report)
        if not worst:
            faults.append(f"The compiler left no report for {kind}.")
        for name, (registers, spilled, shared) in worst.items():
            # Registers are dealt in eights. Each program also has barriers, and 1 KiB that the driver keeps.
            resident = min(512 // (registers + -registers % 8), 228 * 1024 // (shared + 1024 + 256))
            print(f"| `{name}` | {dim} | {registers} | {spilled} | {shared / 1024:.0f} | {resident} |", flush=True)
    del os.environ["MOSAIC_GPU_DUMP_TO"]
    if faults:
        sys.exit("\n".join(faults))


def _launches(computations: dict[str, str], name: str) -> tuple[int, int]:
    """Launches in one run of a computation, and its loops of unknown length, each counted as one turn."""
    launches = len(re.findall(r" (?:fusion|custom-call|copy)\(", computations[name]))
    unknown = 0
    for line in re.findall(r" while\(.*", computations[name]):
        turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
        inner, loops = _launches(computations, re.findall(r"body=(%[\w.-]+)", line)[0])
        launches += inner * (int(turns[1]) if turns else 1)
        unknown += loops * int(turns[1]) if turns else loops + 1
    return launches, unknown


def programs() -> None:
    print("| Implementation | Heads | Length | Launches | Loops of unknown length | Temporary memory, MB |")
    print("|---|---|---|---|---|---|")
    for implementation in ("mosaic_gpu", "xla"):
        for length in (1024, 16_384):
            compiled = compile_op("krr", implementation, 64, length)
            text = compiled.as_text() or ""
            computations = dict(re.findall(r"^(ENTRY|%[\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))
            launches, unknown = _launches(computations, "ENTRY")
            memory = compiled.memory_analysis().temp_size_in_bytes / 1e6  # type: ignore[union-attr]
            print(f"| `{implementation}` | 12 x 64 | {length} | {launches} | {unknown} | {memory:,.0f} |", flush=True)


if __name__ == "__main__":
    tables = {"kernels": kernels, "programs": programs}
    if not set(sys.argv[1:]) <= set(tables):
        sys.exit(__doc__)
    for table in sys.argv[1:] or tables:
        tables[table]()
        print()
