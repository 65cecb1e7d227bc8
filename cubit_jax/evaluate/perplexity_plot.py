"""One model's perplexity by length, beside its loss by position."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from cubit_jax.evaluate.perplexity import Perplexity


def plot(results: Sequence[Perplexity], trained_length: int, path: Path) -> None:
    results = sorted(results, key=lambda result: result.length)
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    lengths = [result.length for result in results]
    errors = [result.perplexity * (result.standard_error or 0) for result in results]
    left.errorbar(lengths, [result.perplexity for result in results], errors, color="black", marker="o", capsize=3)
    left.set(title="Perplexity by length", xlabel="Window length (tokens)", ylabel="Perplexity ± standard error")
    for result in reversed(results):
        positions, losses = zip(*((part["last"], part["loss"]) for part in result.by_position), strict=True)
        right.plot(positions, losses, marker=".", label=f"length {result.length:,}")
    right.set(title="Loss by position", xlabel="Position in the window", ylabel="Loss (nats a token)")
    for axes in (left, right):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.grid(alpha=0.3)
        if lengths[0] <= trained_length <= lengths[-1]:
            axes.axvline(trained_length, color="grey", linestyle=":", label="training length")
    left.set_xticks(lengths, [f"{length:,}" for length in lengths])
    right.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)
