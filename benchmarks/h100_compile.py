"""Compile the Hopper kernels for an H100, with no GPU, and print what the compiler reports. Fails on a spill.

Needs `jax[cuda13]==0.11.2`. Run it as `python benchmarks/h100_compile.py`.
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


def compile_op(kind: str, dim: int, length: int) -> jax.stages.Compiled:
    """Forward and backward, in bfloat16, with packed documents."""
    x = jax.ShapeDtypeStruct((TOKENS // length, length, HEADS[dim], dim), "bfloat16")
    head, token = (jax.ShapeDtypeStruct(shape, "float32") for shape in (x.shape[2:3], x.shape[:3]))
    args = {"krr": (x, x, head, head), "delta": (x, x, x, token), "attention": (x, x, x)}[kind]

    def both(segments: jax.Array, cotangent: jax.Array, *args: jax.Array) -> Any:
        out, pull = jax.vjp(partial(OPS[kind], segment_ids=segments, implementation="mosaic_gpu"), *args)
        return out, pull(cotangent)

    return compile_for_h100(both, jax.ShapeDtypeStruct(x.shape[:2], "int32"), x, *args)


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def main() -> None:
    """Each kernel's worst figures over the shortest and the longest length."""
    print("| Kernel | Head size | Registers | Spilled bytes | Shared memory, KiB | Programs a multiprocessor |")
    print("|---|---|---|---|---|---|")
    faults = []
    for kind, dim in ((kind, dim) for kind in OPS for dim in HEADS):
        worst: dict[str, tuple[int, ...]] = {}
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MOSAIC_GPU_DUMP_TO"] = folder
            for length in (1024, 16_384):
                compile_op(kind, dim, length)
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


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(__doc__)
    main()
