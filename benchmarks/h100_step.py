"""Estimated times of training steps, from their programs compiled for H100s. See standin.py for what it needs.

python benchmarks/h100_step.py [--hlo FOLDER] [--costliest N] ["GPUS PRESET key=value ..." ...]
"""

import argparse
import re
from collections import Counter
from pathlib import Path

from hlo_cost import Cost, costs
from standin import h100_devices
from timing import header, row

from cubit_jax.config.schema import load_config
from cubit_jax.parallel.mesh import make_mesh
from cubit_jax.train.memory import used_by
from cubit_jax.train.plan import plan
from cubit_jax.train.step import Trainer

CASES = [
    "1 125m model.mixer=attention data.batch_size=32",
    "1 125m data.batch_size=32",
    "1 125m data.batch_size=4 data.seq_len=8192",
    "1 125m data.batch_size=32 model.implementation=mosaic_gpu",
    "8 1.3b model.mixer=attention data.seq_len=2048",
]


def estimate(case: str, hlo: Path | None) -> list[Cost]:
    """Prints the case's row."""
    gpus, preset, *overrides = case.split()
    config = load_config(preset, ["model.vocab_size=50257", *overrides])
    trainer = Trainer(config, make_mesh(config, h100_devices(int(gpus))), eot=0)
    program = trainer.compile()
    text = program.as_text()
    if hlo:
        hlo.mkdir(parents=True, exist_ok=True)
        (hlo / (re.sub(r"[^\w.=]+", "-", case) + ".hlo")).write_text(text)
    found = costs(text)
    seconds, launches = sum(cost.seconds for cost in found), sum(cost.launches for cost in found)
    memory = plan(config, int(gpus), "h100", 0.35).memory, used_by(program, trainer.mesh)
    figures = f"{1e3 * seconds:,.1f}", f"{launches:,.0f}", *(f"{size / 1e9:.1f}" for size in memory)
    row(f"`{case}`", trainer.implementation, trainer.strategy, *figures)
    return found


def show_costliest(case: str, found: list[Cost], count: int) -> None:
    """The total of each sort of work, then the costliest operations, summed over layers."""
    seconds, launches = Counter(), Counter()
    for cost in found:
        for key in (cost.sort, "all"), (cost.sort, "/".join(cost.source.split("/")[-3:])):
            seconds[key] += cost.seconds
            launches[key] += cost.launches
    ranked = [key for key, _ in seconds.most_common()]
    header(case, ["sort", "operation", "ms", "launches"])
    for key in [key for key in ranked if key[1] == "all"] + [key for key in ranked if key[1] != "all"][:count]:
        row(*key, f"{1e3 * seconds[key]:.1f}", f"{launches[key]:,.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="each is a number of GPUs, a preset and overrides")
    parser.add_argument("--hlo", type=Path, metavar="FOLDER", help="write each compiled program here")
    parser.add_argument("--costliest", type=int, default=8, metavar="N", help="operations to list for each (8)")
    args = parser.parse_args()
    columns = ["GPUs and config", "implementation", "strategy", "ms", "launches", "planned GB", "XLA's GB"]
    header("Estimates for H100s, in bfloat16 with packed documents", columns)
    for case, found in [(case, estimate(case, args.hlo)) for case in args.cases]:
        show_costliest(case, found, args.costliest)
