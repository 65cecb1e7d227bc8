"""The cost of hybrids, windows and each mixer, on a CPU. The cases of a table take turns, so that they share the noise.

python benchmarks/architectures.py [PART ...]
"""

import argparse
import statistics
from functools import partial

import jax
import numpy as np
from step import once, stepper
from timing import header, row

from cubit_jax import ops

SIZES = (8, 128, 2, 8, 256, 257), (8, 384, 6, 1, 2048, 257)  # Layers, width, heads, batch, length, vocabulary.
HYBRID = "cubit", "attention", "attention", "attention"


def in_turns(calls, turns=7):
    times = [[once(call) for call in calls] for _ in range(turns + 1)][1:]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def mixers():
    names = "attention", "cubit", "deltaformer", "local_linear", HYBRID
    header(
        "Milliseconds a step", ["layers, width, heads", "batch x length", *names[:4], "hybrid", "hybrid / its parts"]
    )
    for size in SIZES:
        times = in_turns([stepper(*size, mixer=name)[0] for name in names])
        ratio = times[4] / (0.75 * times[0] + 0.25 * times[1])
        row(str(size[:3])[1:-1], f"{size[3]} x {size[4]}", *(f"{1e3 * x:,.0f}" for x in times), f"{ratio:.2f}")


def depth():
    header("Seconds to trace and compile a hybrid's step", ["layers", "seconds"])
    for layers in 8, 16, 64:
        row(layers, f"{once(partial(stepper, layers, *SIZES[0][1:], mixer=HYBRID)):.1f}")


def window():
    header(
        "Forward and backward, 4 heads of 64 at length 8192, ms", ["operation", "whole", "window of 512", "speed-up"]
    )
    arrays = jax.device_put(list(0.5 * np.random.default_rng(0).standard_normal((3, 1, 8192, 4, 64), np.float32)))
    operations = {
        "attention": ops.attention,
        "krr_solve": lambda r, _, v, window: ops.krr_solve(r, v, 1.0, 1e-3, window=window),
        "delta_solve": lambda q, k, v, window: ops.delta_solve(q, k, v, v[..., 0] / 4, window=window),
    }

    def call(operation, size):
        gradients = jax.jit(jax.grad(lambda arrays: (operation(*arrays, window=size) * arrays[0]).sum()))
        return lambda: jax.block_until_ready(gradients(arrays))

    for name, operation in operations.items():
        whole, cut = in_turns([call(operation, None), call(operation, 512)])
        row(name, f"{1e3 * whole:.0f}", f"{1e3 * cut:.0f}", f"{whole / cut:.1f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (mixers, depth, window)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    for name in parser.parse_args().parts or parts:
        parts[name]()
