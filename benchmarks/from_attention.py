"""What it costs a trained attention model to become a Cubit, by the ridge that it starts with.

python benchmarks/from_attention.py RUN SOURCE [SOURCE ...] [--ridges 1,3,10]

RUN is an attention run, such as `cubit import HuggingFaceTB/SmolLM2-135M` makes. Windows are spread over the first
million tokens of each source.
"""

import argparse
from dataclasses import replace

from timing import header, row

import cubit_jax
from cubit_jax.data.corpus import read_tokens
from cubit_jax.model import from_attention
from cubit_jax.parallel.scoring import validation_loss

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--ridges", default="1,3,10,30")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--windows", type=int, default=4)
    args = parser.parse_args()
    old, tokenizer, config, mesh, *_ = cubit_jax.load(args.run)
    streams = [read_tokens(source, tokenizer, config.data, 2**20 + 1) for source in args.sources]

    def losses(model):
        return [validation_loss(model, mesh, tokenizer.eot, x, args.length, args.windows) for x in streams]

    header("Loss", ["ridge", *args.sources])
    before = losses(old)
    row("attention", *(f"{loss:.4f}" for loss in before))
    cubit = from_attention.as_cubit(old.config)
    for ridge in map(float, args.ridges.split(",")):
        params = from_attention.converted(old.params(), replace(cubit, ridge=ridge))
        after = losses(old.abstract(cubit, old.dtype, old.hooks).with_params(params))
        row(ridge, *(f"{new - loss:+.4f}" for new, loss in zip(after, before, strict=True)))
