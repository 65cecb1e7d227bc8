"""The paper's claim 5: small models trained on the update at p = 5, beside the constructed block.

    python benchmarks/dag_learned.py [--steps 1200]

The mixers are causal, so a model reads the tokens twice and answers from the second copy. The five variables take
random places among ten channels, so that every input and output used at p = 10 has been trained.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from dag_cases import random_state
from flax import nnx

from cubit_jax.dag.executor import Executor, decode, encode
from cubit_jax.dag.update import update
from cubit_jax.model import Block, ModelConfig

SLOTS, WIDTH, REPEATS, BATCH = 10, 64, 4, 32


class Learner(nnx.Module):
    def __init__(self, mixer, rngs):
        self.embed = nnx.Linear(4 * SLOTS + 6, WIDTH, rngs=rngs)
        self.block = Block(ModelConfig(mixer=mixer, width=WIDTH, heads=4, layers=REPEATS), rngs=rngs)
        self.read = nnx.Linear(WIDTH, SLOTS + 1, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, state, controls, places):
        """The changes in W and α. `places` is [batch, p, SLOTS], one-hot."""
        count, p, _ = places.shape
        rows = [places, state.covariance @ places, state.mask @ places, 3 * state.weights @ places]
        rho, gamma, shrink, gate = controls
        control = jnp.stack([jnp.ones(count), state.alpha, rho, 10 * gamma, 40 * shrink, gate], -1)  # All of order 1.
        x = self.embed(jax.vmap(jax.scipy.linalg.block_diag)(jnp.concatenate(rows, -1), control[:, None]))
        x = jax.lax.scan(lambda x, _: (self.block(x), None), jnp.tile(x, (1, 2, 1)), length=REPEATS)[0]
        out = self.read(x[:, p + 1 :]) / 10
        return state.mask * (out[:, :p, :SLOTS] @ places.mT), out[:, p, SLOTS]


def sample(p, count, rng):
    cases = [random_state(p, rng) for _ in range(count)]
    state, controls = jax.tree.map(lambda *leaves: np.array(leaves, np.float32), *cases)
    return state, controls, np.eye(SLOTS, dtype=np.float32)[rng.random((count, SLOTS)).argsort(1)[:, :p]]


def errors(predict, state, controls, places):
    """The errors in W' and α', each relative to the true change: changing nothing scores 1."""
    new = jax.vmap(update)(state, controls)
    changes = new.weights - state.weights, new.alpha - state.alpha
    guesses = predict(state, controls, places)
    return [jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in zip(guesses, changes, strict=True)]


def constructed(state, controls, places):
    block = Executor(places.shape[1])
    new = jax.vmap(lambda *case: decode(block(encode(*case))))(state, controls)
    return new.weights - state.weights, new.alpha - state.alpha


def train(mixer, steps):
    model, rng = Learner(mixer, nnx.Rngs(0)), np.random.default_rng(0)
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 20, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule))

    def loss(model, batch):
        weights, alpha = errors(model, *batch)
        return weights + alpha / 5

    @jax.jit
    def step(model, moments, batch):
        updates, moments = optimizer.update(jax.grad(loss)(model, batch), moments)
        return optax.apply_updates(model, updates), moments

    moments = optimizer.init(model)
    for _ in range(steps):
        model, moments = step(model, moments, sample(5, BATCH, rng))
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1200)
    steps = parser.parse_args().steps
    tests = [sample(p, 500, np.random.default_rng(p)) for p in (5, 10)]
    print("| Model | W, p = 5 | α, p = 5 | W, p = 10 | α, p = 10 |\n" + "|---" * 5 + "|")
    for name in "constructed", "attention", "cubit":
        model = jax.tree_util.Partial(constructed) if name == "constructed" else train(name, steps)
        cells = [f"{error:.2g}" for test in tests for error in jax.jit(errors)(model, *test)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
