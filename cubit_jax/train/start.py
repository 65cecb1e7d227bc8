"""Where a job starts from: its seed, another run's weights, or its own last checkpoint."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from cubit_jax.data.corpus import Corpus
from cubit_jax.data.tokenizer import load_tokenizer
from cubit_jax.model.language_model import Params
from cubit_jax.parallel.cluster import gather, is_leader, say
from cubit_jax.run import checkpoint, set_aside, weights
from cubit_jax.run.files import is_run
from cubit_jax.run.folder import Run
from cubit_jax.train.optimizer import schedule
from cubit_jax.train.step import State, Trainer
from cubit_jax.util.errors import DamageError, UserError


class Start(NamedTuple):
    run: Run
    state: State
    step: int = 0
    seconds: float = 0.0
    cursors: np.ndarray | None = None


def parts(state: State) -> checkpoint.Parts:
    """A state as it is stored, with the weights apart so that they can be read alone."""
    return {"params": state.params, "optimizer": state._replace(params={})}


def start(folder: epath.Path, trainer: Trainer, corpus: Corpus, confirm: Callable[[], None]) -> Start:
    """`confirm` is the lease's."""
    if checkpoint.agreed_steps(folder):
        return _resume(Run.open(folder), trainer, corpus, confirm)
    if is_leader() and is_run(folder):
        Run.open(folder).check_starts_afresh()
    state = trainer.initial_state(_borrowed_weights(trainer, corpus))
    if is_leader():
        ran, validation = _ran(folder, trainer, corpus), corpus.validation()
        confirm()
        size, custom = trainer.model.parameter_count(), trainer.custom_fingerprints()
        Run.create(folder, trainer.config, corpus.tokenizer, size, corpus.facts, validation, ran, custom)
    gather(True)
    return Start(Run.open(folder), state)


def _ran(folder: epath.Path, trainer: Trainer, corpus: Corpus) -> dict[str, str]:
    """What the automatic settings came to."""
    ran = {"model.implementation": trainer.implementation.split()[0], "train.dtype": trainer.model.dtype.name}
    if "tokenizer" not in trainer.config.data.model_fields_set:
        is_bytes = corpus.tokenizer.fingerprint == load_tokenizer("bytes").fingerprint
        ran["data.tokenizer"] = "bytes" if is_bytes else str(folder)
    return ran


def _resume(old: Run, trainer: Trainer, corpus: Corpus, confirm: Callable[[], None]) -> Start:
    config, folder = trainer.config, old.folder
    custom = trainer.custom_fingerprints()
    old.check_resumes(config, corpus.tokenizer, corpus.fingerprint, custom)
    if "optimizer.name" in custom and _state_layout(custom) != _state_layout(old.facts["custom"]):
        raise UserError(f"cannot resume {folder}: its optimizer kept another state than the one that was given")
    found, damaged = checkpoint.read_latest(folder, parts(trainer.shapes))
    step, steps = found.step, old.config.train.steps
    if config.train.steps <= step and config.train.steps != steps:
        raise UserError(
            f"{folder} has already reached step {step:,} of {steps:,}, so train.steps cannot be lowered to "
            f"{config.train.steps:,}. For a shorter run, choose a new --run-dir"
        )
    run = old
    if step < config.train.steps:
        run = old.changed(config, step, _ran(folder, trainer, corpus), custom)
        run.facts["checkpoint"] = {"step": step, "weights": found.weights}
        _announce(old, run, step)
    if is_leader():
        confirm()
        set_aside.checkpoints(folder, damaged)
        if run is not old:
            set_aside.later_work(old, step)
            run.save()
        _mend(run, corpus, run.config.data.validation_tokens != old.config.data.validation_tokens)
    gather(True)
    state = found.parts["optimizer"]._replace(params=found.parts["params"])
    return Start(run, state, step, found.notes["seconds"], np.array(found.notes["cursors"], np.int64))


def _state_layout(custom: dict[str, str]) -> str:
    return custom["optimizer.name"].partition("-")[0]


def _announce(old: Run, new: Run, step: int) -> None:
    say(f"Resuming from step {step}")
    for change in new.facts["changes"][len(old.facts["changes"]) :]:
        say(f"Changed: {change['change']}")
    if (steps := new.config.train.steps) != old.config.train.steps and not new.facts["custom"]:
        before = schedule(old.config.optimizer, old.config.train.steps)(step)
        after = schedule(new.config.optimizer, steps)(step + 1)
        say(
            f"The learning rate follows the schedule of a {steps}-step run from here, so it "
            f"moves from {before:.3g} to {after:.3g}. The result will differ from such a run's."
        )


def _mend(run: Run, corpus: Corpus, other_validation: bool) -> None:
    """The corpus and the tokenizer are known to be the run's own, so its copies of them can be made again."""
    try:
        run.tokenizer()
        run.validation()
    except DamageError:
        say("The run's tokenizer or validation tokens were missing or damaged, and are written again.")
        corpus.tokenizer.save(run.folder)
        other_validation = True
    if other_validation:
        run.save_validation(corpus.validation())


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
