"""Time for one new token, from the cache and by recomputing the context.

python benchmarks/decode.py
"""

import argparse
import statistics
import time
from dataclasses import replace

import jax
import numpy as np

from cubit_jax.config.schema import load_config
from cubit_jax.model import LanguageModel
from cubit_jax.model.decoding import Decoder
from cubit_jax.ops.devices import compute_dtype


@jax.jit
def recompute(model, tokens):
    """The cheapest way without a cache: logits for the last token only."""
    return model.logits(model.hidden(tokens)[0][:, -1])


def milliseconds(clock, repeats, function, *args):
    """The median, after one call that compiles."""
    times = []
    for _ in range(repeats + 1):
        began = clock()
        jax.block_until_ready(function(*args))
        times.append(1000 * (clock() - began))
    return statistics.median(times[1:])


def random_model(config, dtype):
    model, rng = LanguageModel.abstract(config, dtype), np.random.default_rng(0)
    params = jax.tree.map(lambda x: (rng.random(x.shape, np.float32) - 0.5) / 15, model.params())
    return model.with_params(jax.device_put(params))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes to the 125m preset")
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    args = parser.parse_args()
    config = load_config("125m", ["model.vocab_size=50257", *args.overrides])
    clock = time.process_time if args.cpu_time else time.perf_counter
    tokens = np.random.default_rng(0).integers(0, config.model.vocab_size, (1, args.context))
    dtype = compute_dtype(config.train.dtype)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {dtype}, context {args.context}\n")
    print("| Mixer | Cached, ms | Recomputed, ms | Speed-up | Cached / attention |\n|---|---|---|---|---|")
    attention = None
    for mixer in ("attention", "cubit", "deltaformer"):
        model = random_model(replace(config.model, mixer=mixer), dtype)
        cached = milliseconds(clock, 31, Decoder(model, tokens).step, [1])
        whole, attention = milliseconds(clock, 3, recompute, model, tokens), attention or cached
        print(
            f"| {mixer} | {cached:.1f} | {whole:.0f} | {whole / cached:.0f}x | {cached / attention:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
