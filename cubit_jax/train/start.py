"""Where a job starts from: its seed, another run's weights, or its own last checkpoint."""

from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from cubit_jax.data.corpus import Corpus
from cubit_jax.errors import UserError
from cubit_jax.model.language_model import Params
from cubit_jax.train import checkpoint, weights
from cubit_jax.train.cluster import gather, is_leader, say
from cubit_jax.train.optimizer import schedule
from cubit_jax.train.run import Run
from cubit_jax.train.step import State, Trainer


class Start(NamedTuple):
    run: Run
    state: State
    step: int = 0
    seconds: float = 0.0
    cursors: np.ndarray | None = None


def parts(state: State) -> checkpoint.Parts:
    """A state as it is stored, with the weights apart so that they can be read alone."""
    return {"params": state.params, "optimizer": state._replace(params={})}


def start(folder: epath.Path, trainer: Trainer, corpus: Corpus) -> Start:
    config = trainer.config
    if not checkpoint.saved_steps(folder):
        state = trainer.initial_state(_borrowed_weights(trainer, corpus))
        if is_leader():
            Run.create(folder, config, corpus.tokenizer, corpus.fingerprint, corpus.validation())
        gather(True)
        return Start(Run.open(folder), state)
    run = Run.open(folder)
    run.check_resumes(config, corpus.tokenizer, corpus.fingerprint)
    step, saved, notes = checkpoint.read_latest(folder, parts(trainer.shapes), set_aside=True)
    if step < config.train.steps:
        say(f"Resuming from step {step}")
        for text in run.differences(config).values():
            say(f"Changed: {text}")
        if (steps := run.config.train.steps) != config.train.steps:
            old, new = schedule(run.config.optimizer, steps)(step), trainer.rate(step + 1)
            say(
                f"The learning rate follows the schedule of a {config.train.steps}-step run from here, so it "
                f"moves from {old:.3g} to {new:.3g}. The result will differ from such a run's."
            )
        run = run.changed(config, step)
        if is_leader():
            run.save()
    state = saved["optimizer"]._replace(params=saved["params"])
    return Start(run, state, step, notes["seconds"], np.array(notes["cursors"], np.int64))


def _borrowed_weights(trainer: Trainer, corpus: Corpus) -> Params | None:
    if not (source := trainer.config.train.init_from):
        return None
    assert isinstance(trainer.mesh, jax.sharding.Mesh)
    other = weights.load(source, mesh=trainer.mesh)
    if other.tokenizer.fingerprint != corpus.tokenizer.fingerprint:
        raise UserError(f"train.init_from: {source} has another tokenizer. Set data.tokenizer={source}")
    ours, theirs = trainer.config.model, other.config.model
    keys = " ".join(f"model.{key}={value}" for key, value in vars(theirs).items() if value != getattr(ours, key))
    shapes = [jax.tree.map(np.shape, model.params()) for model in (trainer.model, other.model)]
    if shapes[0] != shapes[1] or ours.heads != theirs.heads:
        raise UserError(f"train.init_from: {source} is another model. It has {keys}")
    say(f"Starting from the weights of {source} at step {other.step}" + (keys and f". Unlike this run, it had {keys}"))
    return other.model.params()
