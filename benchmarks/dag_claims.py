"""The paper's claims 1, 3 and 4, as Markdown tables. Nothing here is timed.

    python benchmarks/dag_claims.py [--networks FOLDER] [exactness depth recovery]

FOLDER holds edge lists NAME.csv, and real data as NAME_measurements.csv beside NAME_measurements_truth.csv.
"""

import argparse
import itertools
from pathlib import Path

import jax
import numpy as np
from dag_cases import random_graph, random_state, score, simulate

from cubit_jax.dag.depth import blocks_needed
from cubit_jax.dag.executor import Executor, decode, encode, stack
from cubit_jax.dag.solver import fit, follow
from cubit_jax.dag.table import edge_matrix, read_edges, read_table
from cubit_jax.dag.update import Controls, State, update

LITERAL = 20  # Larger cases run on the solver alone.


def row(*cells, header=False):
    print("\n" * header + "| " + " | ".join(map(str, cells)) + " |" + header * ("\n" + "|---" * len(cells) + "|"))


def batch(items):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *items)


def relative(got, expected):
    return np.linalg.norm(got - expected, axis=(-2, -1)) / np.linalg.norm(expected, axis=(-2, -1))


def trajectory(p, seed):
    """The controller's accepted updates, as (before, after)."""
    rng = np.random.default_rng(seed)
    covariance = np.cov(simulate(random_graph(p, p, rng), 1000, rng).T)
    return ((a, b) for a, b in itertools.pairwise(follow(covariance, 1 - np.eye(p), 0.05)) if b.updates > a.updates)


def execute(state, controls, schedule, dtype=np.float64):
    start, schedule = jax.tree.map(lambda x: np.asarray(x, dtype), (encode(state, controls), schedule))
    return np.asarray(jax.vmap(decode)(stack(Executor(len(state.mask)), start, schedule)).weights)


@jax.enable_x64()
def exactness(args):
    row("p", "One block, worst of 200 states", "200 blocks, worst of 5 trajectories", header=True)
    both = jax.jit(jax.vmap(lambda block, *case: (decode(block(encode(*case))), update(*case)), (None, 0, 0)))
    for p in 2, 5, 10, 20:
        rng = np.random.default_rng(p)
        got, expected = both(Executor(p), *batch([random_state(p, rng) for _ in range(200)]))
        moved = np.any(expected.weights, (1, 2))
        errors = []
        for seed in range(5):
            before, after = batch(list(itertools.islice(trajectory(p, seed), 200)))
            first = jax.tree.map(lambda x: x[0], before)
            errors.append(relative(execute(first.state, first.controls, before.controls), after.state.weights).max())
        row(p, f"{relative(got.weights[moved], expected.weights[moved]).max():.0e}", f"{max(errors):.0e}")


@jax.enable_x64()
def depth(args):
    rng = np.random.default_rng(0)
    covariance = np.cov((rng.normal(size=(200, 5)) + 0.4 * rng.normal(size=(200, 1))).T)
    state, controls = State(covariance, 1 - np.eye(5), np.zeros((5, 5)), 0.01), Controls(0.01, 0.4, 0.02, 0.0)
    schedule = batch([controls] * 10_000)
    state = state._replace(weights=execute(state, controls, schedule)[2])
    exact = execute(state, controls, schedule)
    distance = np.linalg.norm(exact - exact[-1], axis=(1, 2))
    row("Accuracy", "Blocks promised", "Blocks used", header=True)
    for accuracy in 1e-3, 1e-6, 1e-12:
        row(accuracy, blocks_needed(state, controls, accuracy).blocks, 1 + np.argmax(distance <= accuracy))
    errors, depths = relative(execute(state, controls, schedule, np.float32), exact), [1, 10, 100, 1000, 10_000]
    row("Depth", *depths, header=True)
    row("Worst float32 error so far", *(f"{errors[:depth].max():.1e}" for depth in depths))

    stages = {}  # Each stage of real trajectories at its start, with the step 1 / λmax(S) or any half of it.
    for seed in range(10):
        for rho, steps in itertools.groupby(trajectory(5, seed), lambda step: float(step[0].controls.rho)):
            state = next(steps)[0].state
            gammas = 0.5 ** np.arange(20) / np.linalg.eigvalsh(state.covariance)[-1]
            holds = (blocks_needed(state, Controls(rho, g, 0.05 * g, 0), 1e-6).blocks is not None for g in gammas)
            stages.setdefault(rho, []).append(any(holds))
    row("ρ", *(f"{rho:.0e}" for rho in stages), header=True)
    row("Stages certified", *(f"{sum(held)}/{len(held)}" for held in stages.values()))


def recovery(args):
    rng = np.random.default_rng(0)
    graphs = {f"random {p}": random_graph(p, 2 * p, rng) for p in (10, 20)}
    files = sorted(args.networks.glob("*.csv")) if args.networks else []
    for path in (path for path in files if "_measurements" not in path.name):
        edges = read_edges(path)
        graphs[path.stem] = edge_matrix(edges, sorted({name for edge in edges for name in edge}))
    cases = {name: (truth, simulate(truth, 1000, np.random.default_rng(0))) for name, truth in graphs.items()}
    for path in (path for path in files if path.stem.endswith("_measurements")):
        names, data = read_table(path, 500)
        cases[path.stem] = edge_matrix(read_edges(path.with_stem(f"{path.stem}_truth")), names), data
    row("Graph", "p", "Edges", "Solver", "Transformer", "SHD between them", header=True)
    for name, (truth, data) in cases.items():
        found = [fit(data, transformer=literal) for literal in (False, True)[: 1 + (len(truth) <= LITERAL)]]
        cells = ["{} / {:.2f} / {:.2f}".format(*score(weights, truth)) for weights in found]
        row(name, len(truth), truth.sum(), *cells, *([score(*found).shd] if found[1:] else ["not run", ""]))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (exactness, depth, recovery)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--networks", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args)
