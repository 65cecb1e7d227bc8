"""Where a job starts from: its seed, another run's weights or checkpoint, or its own last checkpoint."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from cubit_jax.data.corpus import Corpus
from cubit_jax.data.tokenizer import load_tokenizer
from cubit_jax.model import from_attention
from cubit_jax.model.language_model import Params
from cubit_jax.parallel.cluster import gather, is_leader, say
from cubit_jax.run import checkpoint, set_aside, weights
from cubit_jax.run.files import is_run
from cubit_jax.run.folder import Run
from cubit_jax.train import branch
from cubit_jax.train.fingerprints import custom_fingerprints
from cubit_jax.train.optimizer import schedule
from cubit_jax.train.step import State, Trainer
from cubit_jax.util.errors import DamageError, UserError


class Start(NamedTuple):
    run: Run
    state: State
    step: int = 0
    seconds: float = 0.0
    cursors: np.ndarray | None = None
    branches: bool = False  # Whether the state is a trunk's, and not yet saved in this run.


def parts(state: State) -> checkpoint.Parts:
    """A state as it is stored, with the weights apart so that they can be read alone."""
    return {"params": state.params, "optimizer": state._replace(params={})}


def start(folder: epath.Path, trainer: Trainer, corpus: Corpus, confirm: Callable[[], None]) -> Start:
    """`confirm` is the lease's."""
    if checkpoint.agreed_steps(folder):
        return _resume(Run.open(folder), trainer, corpus, confirm)
    if is_leader() and is_run(folder):
        Run.open(folder).check_starts_afresh()
    if trainer.config.train.branch_from:
        return _branch(folder, trainer, corpus, confirm)
    state = trainer.initial_state(_borrowed_weights(trainer, corpus))
    if is_leader():
        ran, validation = _ran(folder, trainer, corpus), corpus.validation()
        confirm()
        size, custom = trainer.model.parameter_count(), custom_fingerprints(trainer)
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


def _check_goes_on(old: Run, trainer: Trainer, corpus: Corpus, verb: str) -> dict[str, str]:
    """Returns the fingerprints of the caller's optimizer and schedule."""
    custom = custom_fingerprints(trainer)
    old.check_resumes(trainer.config, corpus.tokenizer, corpus.fingerprint, custom, verb)
    if "optimizer.name" in custom and _state_layout(custom) != _state_layout(old.facts["custom"]):
        raise UserError(f"cannot {verb} {old.folder}: its optimizer kept another state than the one that was given")
    return custom


def _from_checkpoint(run: Run, found: checkpoint.Checkpoint) -> Start:
    state = found.parts["optimizer"]._replace(params=found.parts["params"])
    return Start(run, state, found.step, found.notes["seconds"], np.array(found.notes["cursors"], np.int64))


def _branch(folder: epath.Path, trainer: Trainer, corpus: Corpus, confirm: Callable[[], None]) -> Start:
    trunk, step = branch.find_trunk(trainer.config, folder)
    custom = _check_goes_on(trunk, trainer, corpus, "branch from")
    found = checkpoint.read(trunk.folder, step, parts(trainer.shapes))
    old = branch.as_at(trunk, folder, step, found.weights)
    run = old.changed(trainer.config, step, _ran(folder, trainer, corpus), custom)
    say(f"Branching from {trunk.folder} at step {step}")
    _announce(old, run, step)
    if is_leader():
        confirm()
        run.save()
        corpus.tokenizer.save(folder)
        run.save_validation(corpus.validation())
        branch.copy_log(trunk, folder, step)
    gather(True)
    return _from_checkpoint(run, found)._replace(branches=True)


def _resume(old: Run, trainer: Trainer, corpus: Corpus, confirm: Callable[[], None]) -> Start:
    config, folder, custom = trainer.config, old.folder, _check_goes_on(old, trainer, corpus, "resume")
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
        say(f"Resuming from step {step}")
        _announce(old, run, step)
    if is_leader():
        confirm()
        set_aside.checkpoints(folder, damaged)
        if run is not old:
            set_aside.later_work(old, step)
            run.save()
        _mend(run, corpus, run.config.data.validation_tokens != old.config.data.validation_tokens)
    gather(True)
    return _from_checkpoint(run, found)


def _state_layout(custom: dict[str, str]) -> str:
    return custom["optimizer.name"].partition("-")[0]


def _announce(old: Run, new: Run, step: int) -> None:
    for change in new.facts["changes"][len(old.facts["changes"]) :]:
        say(f"Changed: {change['change']}")
    steps, earlier = new.config.train.steps, old.config.train.steps
    if steps == earlier or new.facts["custom"] or old.continues_exactly(new.config, step):
        return
    before, after = schedule(old.config.optimizer, earlier)(step), schedule(new.config.optimizer, steps)(step + 1)
    say(
        f"The learning rate follows the schedule of a {steps}-step run from here, so it "
        f"moves from {before:.3g} to {after:.3g}. The result will differ from such a run's."
    )
    if 0 < (held := old.config.optimizer.last_undecayed(earlier)) < step:
        say(f"For exactly that run, branch from step {held}, before the decay, with train.branch_from.")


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
    wanted = trainer.config.flat()
    differing = {key: x for key, x in other.config.flat().items() if key.startswith("model.") and x != wanted[key]}
    keys = " ".join(f"{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in differing.items())
    params, converts = other.model.params(), from_attention.applies(theirs, ours)
    if converts and ours.layers == theirs.layers:
        params = jax.jit(partial(from_attention.converted, config=ours))(params)
    shapes = [jax.tree.map(np.shape, tree) for tree in (trainer.model.params(), params)]
    moved = not converts and any(a.mixer != b.mixer for a, b in zip(ours.each_layer, theirs.each_layer, strict=False))
    if shapes[0] != shapes[1] or ours.heads != theirs.heads or (moved and len(ours.mixers) > 1):
        raise UserError(f"train.init_from: {source} is another model. It has {keys}")
    say(f"Starting from the weights of {source} at step {other.step}" + (keys and f". Unlike this run, it had {keys}"))
    if converts:
        say(f"Its attention layers become Cubit's, with a ridge of {from_attention.starting_ridge(ours):g}.")
    return params
