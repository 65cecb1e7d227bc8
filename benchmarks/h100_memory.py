"""`cubit plan` beside XLA's analysis of the step compiled for eight H100s. See standin.py for what it needs.

python benchmarks/h100_memory.py ["PRESET key=value ..." ...]
"""

import sys

from standin import h100_devices

from cubit_jax.config import load_config
from cubit_jax.train.mesh import make_mesh
from cubit_jax.train.plan import plan
from cubit_jax.train.step import Trainer

CASES = [
    "125m",
    "350m data.seq_len=2048",
    "1.3b data.seq_len=8192",
    "1.3b data.seq_len=8192 mesh.tensor=2 mesh.context=2",
]

print("| Config | `cubit plan`, GB | XLA, GB |\n|---|---|---|")
for case in sys.argv[1:] or CASES:
    preset, *overrides = case.split()
    config = load_config(preset, ["model.vocab_size=50257", *overrides])
    analysis = Trainer(config, make_mesh(config, h100_devices()), eot=0).lower().compile().memory_analysis()
    compiled = analysis.argument_size_in_bytes + analysis.temp_size_in_bytes
    print(f"| `{case}` | {plan(config, 8, 'h100', 0.35).memory / 1e9:.1f} | {compiled / 1e9:.1f} |", flush=True)
