"""Whole training steps on a CPU, the loop's overhead and start-up. `cubit check` times steps on an accelerator.

python benchmarks/step.py [--python PYTHON_WITH_TORCH] [PART ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from timing import PyTorch, header, row, seconds

from cubit_jax.convert import configs
from cubit_jax.train.peak import measured_flops

GPT2 = 50257


def stepper(layers: int, width: int, heads: int, batch: int, length: int, vocab: int = GPT2, **more: Any) -> Any:
    """A function that takes one step on one device, and the model."""
    from cubit_jax.config.schema import validate
    from cubit_jax.parallel.mesh import make_mesh, row_sharding
    from cubit_jax.train.step import Trainer

    document = more.pop("document", None)
    model = {"layers": layers, "width": width, "heads": heads, "vocab_size": vocab, "mask_documents": bool(document)}
    config = validate({"model": model | more, "data": {"batch_size": batch, "seq_len": length}})
    trainer, rng = Trainer(config, make_mesh(config, jax.devices()[:1]), eot=0), np.random.default_rng(0)
    tokens = rng.integers(1, vocab, (batch, length + 1), np.int32)
    tokens *= rng.random(tokens.shape) > 1 / (document or np.inf)
    inputs = jax.device_put((tokens, np.zeros((1, 2), np.int32)), (row_sharding(trainer.mesh), trainer.per_device))
    advance, held = trainer.lower().compile(), []

    def step() -> Any:
        held.append(jax.block_until_ready(advance(held.pop() if held else trainer.initial_state(), *inputs))[0])
        return held[0]

    return step, trainer.model


def matmul_rate() -> float:
    return max(measured_flops("float32", size) for size in (1024, 2048, 4096))


def pytorch(args: argparse.Namespace) -> None:
    columns = ["mixer", "layers, width, heads", "batch x length", "vocabulary", "cubit-jax", "eager", "compiled"]
    header("Milliseconds a step, beside PyTorch", [*columns, "faster PyTorch / ours", "share of the matmul rate"])
    theirs, peak = PyTorch(args.python), matmul_rate()
    for shape in (2, 128, 2, 8, 256, 257), (4, 256, 4, 8, 512, GPT2), (4, 512, 8, 1, 4096, 257):
        for mixer in "cubit", "attention":
            step, model = stepper(*shape, mixer=mixer)
            batch, length, vocab = shape[3:]
            keys = configs.theirs(model.config, length)
            times = [seconds(step), *(theirs("step", compiled, keys, batch) for compiled in (False, True))]
            share = batch * length * model.flops_per_token(length) / times[0] / peak
            case = mixer, ", ".join(map(str, shape[:3])), f"{batch} x {length}", vocab
            row(*case, *(f"{1e3 * time:,.0f}" for time in times), f"{min(times[1:]) / times[0]:.2f}", f"{share:.0%}")


def preset(_: argparse.Namespace) -> None:
    header("125M, 2 sequences of 1024", ["mixer", "seconds a step", "GFLOP/s", "matrix product, GFLOP/s", "share"])
    for mixer in "cubit", "attention":
        step, model = stepper(12, 768, 12, 2, 1024, mixer=mixer, document=10**9)
        time, peak = seconds(step), matmul_rate()
        rate = 2048 * model.flops_per_token(1024) / time
        row(mixer, f"{time:.2f}", f"{rate / 1e9:.0f}", f"{peak / 1e9:.0f}", f"{rate / peak:.0%}")


def checkpoint(_: argparse.Namespace) -> None:
    from etils import epath

    from cubit_jax.run.checkpoint import Saver, read
    from cubit_jax.train.start import parts

    header("A 125M checkpoint with its optimizer, seconds", ["step", "training held up", "restore"])
    step = stepper(12, 768, 12, 1, 64)[0]
    with tempfile.TemporaryDirectory() as folder:
        for number in 1, 2, 3:
            saver, state = Saver(epath.Path(folder), keep=1), parts(step())
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state)
            held = once(saver.save, number, state, {})
            saver.close()
            row(number, f"{held:.2f}", f"{once(read, epath.Path(folder), number, shapes):.1f}")


def once(function: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def demo(folder: str, name: str, *overrides: str) -> tuple[float, list[dict[str, Any]]]:
    """Seconds to the first step's line, and the log."""
    command = [sys.executable, "-m", "cubit_jax", "train", "demo", *overrides, "--run-dir", f"{folder}/{name}"]
    start, env = time.perf_counter(), os.environ | {"CUBIT_CACHE": folder}
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        first = [time.perf_counter() - start for line in process.stderr if line.startswith("step 1/")]
    return first[0], [json.loads(line) for line in Path(folder, name, "metrics.jsonl").read_text().splitlines()]


def loop(_: argparse.Namespace) -> None:
    header("The demo preset", ["first step cold, s", "warm, s", "bare step, ms", "in the loop, ms", "overhead"])
    step = stepper(2, 128, 2, 8, 256, 257, document=20_000)[0]
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = (demo(folder, name, "train.steps=2")[0] for name in ("cold", "warm"))
        before = once(lambda: [step() and None for _ in range(200)])
        at = {line["step"]: line["seconds"] for line in demo(folder, "whole")[1]}
        bare, looped = (before + once(lambda: [step() and None for _ in range(200)])) / 400, (at[400] - at[20]) / 380
    row(f"{cold:.1f}", f"{warm:.1f}", f"{1e3 * bare:.1f}", f"{1e3 * looped:.1f}", f"{looped / bare - 1:+.1%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (pytorch, preset, checkpoint, loop)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--python", help="an interpreter that has PyTorch and transformers (default: this one)")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments)
