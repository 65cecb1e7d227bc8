"""The solve, forward plus backward, beside PyTorch's ways to do it.

python benchmarks/solve.py [--python PYTHON_WITH_TORCH] [--plot docs/solve.png]
"""

import argparse
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import jax.numpy as jnp
import numpy as np
from timing import PyTorch, header, queued_seconds, row, seconds

from cubit_jax import ops

GPU = jax.default_backend() == "gpu"
Shape = tuple[int, int, int, int]  # Batch, heads, length, head size.


def documents(shape: Shape, mean: float) -> jax.Array:
    """Segment ids for documents of random length, as many as give that `mean`."""
    tokens = shape[0] * shape[2]
    starts = np.random.default_rng(0).permutation(tokens) + 1 < tokens / mean
    return jnp.asarray(starts.reshape(shape[0], -1).cumsum(1, np.int32))


@cache
def operands(shape: Shape) -> list[jax.Array]:
    (batch, heads, length, dim), rng = shape, np.random.default_rng(0)
    pool = 0.55 * rng.standard_normal((4, 1, length, heads, dim), "f")
    return [jnp.asarray(x, "bfloat16" if GPU else "float32").repeat(batch, 0) for x in pool]


def compiled(shape: Shape, implementation: Any = "auto", document: float | None = None, delta: bool = False) -> Any:
    """The program and its arguments. `document` is the mean length of packed documents."""
    (q, k, v, g), heads = operands(shape), shape[1]
    segments = documents(shape, document) if document else None
    inputs = (q, k, v, jnp.full(q.shape[:3], 0.5)) if delta else (q, v, jnp.ones(heads), jnp.full(heads, 1e-3))

    def both(inputs: Any, g: Any, segments: Any) -> Any:
        solve = partial(
            ops.delta_solve if delta else ops.krr_solve, segment_ids=segments, implementation=implementation
        )
        u, pull = jax.vjp(solve, *inputs)
        return u, pull(g)

    return jax.jit(both).lower(inputs, g, segments).compile(), (inputs, g, segments)


def timed(program: Any, inputs: Any) -> float:
    if GPU:
        return queued_seconds(partial(program, *inputs), jax.block_until_ready)
    return seconds(lambda: jax.block_until_ready(program(*inputs)))


def ours(*args: Any, **options: Any) -> float:
    return timed(*compiled(*args, **options))


def megabytes(program: Any) -> float:
    """Inputs, outputs and temporaries, as the compiler lays them out."""
    memory = program.memory_analysis()
    return (memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes) / 1e6


def ms(*times: float | None) -> list[str | None]:
    return [time and f"{1e3 * time:,.{2 if time < 0.01 else 1}f}" for time in times]


def on_gpu(torch: PyTorch) -> None:
    shapes = [(32768 // n, heads, n, dim) for heads, dim in ((12, 64), (16, 128)) for n in (1024, 4096, 16384)]
    shapes += [(1, 12, 8192, 64), (5, 7, 3072, 128)]  # Few heads, and a size that nothing was tuned on.

    def table(title: str, columns: list[str], shapes: list[Shape], *options: Any) -> Iterator[tuple[Any, ...]]:
        with ThreadPoolExecutor() as pool:
            programs = list(pool.map(lambda shape: compiled(shape, *options), shapes))
        header(f"{title}, milliseconds", ["batch x heads x length x size", *columns])
        return ((" x ".join(map(str, shape)), shape, *program) for shape, program in zip(shapes, programs, strict=True))

    columns = ["cubit-jax", "packed", "three-pass", "cuDNN", "three-pass / ours", "ours / cuDNN", "MB"]
    for name, shape, program, inputs in table("Cubit", columns, shapes, "mosaic_gpu", np.inf):
        time, packed = timed(program, inputs), timed(program, (*inputs[:2], documents(shape, 1024)))
        passes, flash = torch("three_pass", shape), torch("flash", shape)
        ratios = f"{passes / time:.1f}", f"{time / flash:.2f}"
        row(name, *ms(time, packed, passes, flash), *ratios, f"{megabytes(program):,.0f}")
    for implementation, some in ("flash", shapes), ("xla", shapes[:2]):
        for name, _, *program in table("Cubit without the Hopper kernels", [implementation], some, implementation):
            row(name, *ms(timed(*program)))
    columns = ["cubit-jax", "fla-core", "fla-core / ours"]
    for name, shape, *program in table("DeltaFormer", columns, shapes[:6], "mosaic_gpu", None, True):
        time, theirs = timed(*program), torch("fla_deltaformer", shape)
        row(name, *ms(time, theirs), theirs and f"{theirs / time:.1f}")


def on_cpu(torch: PyTorch, plot: str | None) -> None:
    columns = "cubit-jax", "three-pass", "flash attention", "dense"
    header("Milliseconds", ["heads x length", *columns, "three-pass / ours", "ours / flash", "dense / ours"])
    curves: dict[str, dict[int, float]] = {name: {} for name in columns}
    cases = [(4, 2**n) for n in range(7, 15)] + [(12, n) for n in (128, 512, 1024, 2048, 4096)] + [(7, 3200)]
    for heads, length in cases:
        shape = 1, heads, length, 64
        time, passes, flash = ours(shape), torch("three_pass", shape), torch("flash", shape)
        dense = ours(shape, "dense") if length <= 2048 else None
        ratios = [top and f"{top / bottom:.2f}" for top, bottom in ((passes, time), (time, flash), (dense, time))]
        row(f"{heads} x {length}", *ms(time, passes, flash, dense), *ratios)
        for name, value in zip(columns, (time, passes, flash, dense), strict=True):
            curves[name] |= {length: value} if heads == 4 and value else {}
    header("4 heads at length 8192, packed", ["mean document", "milliseconds", "speed-up"])
    for document in (2048, 512, 128):
        time = ours((1, 4, 8192, 64), document=document)
        row(document, *ms(time), f"{curves['cubit-jax'][8192] / time:.1f}")
    header("Megabytes, 4 heads", ["length", "cubit-jax", "dense"])
    memory = {
        name: {2**n: megabytes(compiled((1, 4, 2**n, 64), name)[0]) for n in (9, 11, 13, 15)}
        for name in ("xla", "dense")
    }
    for length in memory["xla"]:
        row(length, *(f"{curve[length]:,.0f}" for curve in memory.values()))
    if plot:
        draw({"seconds": curves, "megabytes": {"cubit-jax": memory["xla"], "dense": memory["dense"]}}, plot)


def draw(panels: dict[str, dict[str, dict[int, float]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    colours = {name: f"C{i}" for i, name in enumerate(panels["seconds"])}
    for axes, (unit, curves) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name, curve in curves.items():
            axes.loglog(list(curve), list(curve.values()), "o-", markersize=4, label=name, color=colours[name])
        axes.set_xticks(list(curves["cubit-jax"]), map(str, curves["cubit-jax"]))
        axes.set_xticks([], minor=True)
        axes.set(xlabel="length", ylabel=unit)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.suptitle("The solve, forward plus backward: 4 heads of 64, float32, CPU")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="an interpreter that has PyTorch (default: this one)")
    parser.add_argument("--plot", help="where to draw time and memory against length, on a CPU")
    args = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    on_gpu(PyTorch(args.python)) if GPU else on_cpu(PyTorch(args.python), args.plot)
