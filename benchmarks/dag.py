"""The causal solver beside NOTEARS (from gcastle) and DAGMA, on the same data.

    python benchmarks/dag.py --python VENV/bin/python      # VENV has gcastle, torch and dagma

Each fit is a fresh process pinned to one core. Its CPU time leaves out imports and includes compilation.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

METHODS = "solver", "notears", "dagma", "notears-0.05"  # At their defaults; the last has the solver's l1.
FIRST_SEED = 2000  # The step sizes and stages were tuned on lower seeds.


def load(method):
    if method == "solver":
        from cubit_jax.dag.solver import fit

        return fit
    if method == "dagma":
        from dagma.linear import DagmaLinear

        return DagmaLinear(loss_type="l2").fit
    from castle.algorithms import Notears

    def notears(data):
        model = Notears(lambda1=0.05) if method == "notears-0.05" else Notears()
        model.learn(data)
        return np.array(model.causal_matrix)

    return notears


def work(method, folder):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    learn, data = load(method), np.load(folder / "data.npy")
    began = time.process_time()
    found = learn(data)
    np.savez(folder / "result.npz", found=found, seconds=time.process_time() - began)


def measure(python, method, data):
    env = os.environ | dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    env |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/data.npy", data)
        child = subprocess.run([python, __file__, "--work", method, folder], env=env, capture_output=True, text=True)
        if child.returncode:
            sys.exit(f"{method} failed:\n{child.stderr[-2000:]}")
        with np.load(f"{folder}/result.npz") as result:
            return result["found"], float(result["seconds"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has the baselines")
    parser.add_argument("--sizes", type=int, nargs="+", default=[20, 50, 100])
    parser.add_argument("--graphs", type=int, nargs="+", default=[5, 2, 1], help="how many of each size")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS[:3])
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        return work(args.work[0], Path(args.work[1]))
    from dag_cases import random_graph, score, simulate

    print("| p | Method | Mean SHD | SHD of each graph | Precision | Recall | CPU seconds a fit |\n" + "|---" * 7 + "|")
    for p, graphs in zip(args.sizes, args.graphs, strict=False):
        rngs = [np.random.default_rng([p, FIRST_SEED + index]) for index in range(graphs)]
        cases = [(truth := random_graph(p, 2 * p, rng), simulate(truth, 1000, rng)) for rng in rngs]
        for method in args.methods:
            rows = []
            for truth, data in cases:
                found, seconds = measure(sys.executable if method == "solver" else args.python, method, data)
                rows.append((*score(found, truth), seconds))
            shd, precision, recall, seconds = np.mean(rows, 0)
            each = ", ".join(str(row[0]) for row in rows)
            print(
                f"| {p} | {method} | {shd:.1f} | {each} | {precision:.2f} | {recall:.2f} | {seconds:.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
