"""One job of a run, from claiming its folder to saying why it ended."""

import signal
from contextlib import closing
from os import PathLike
from typing import Any

import jax
import optax
from etils import epath

from cubit_jax.config.schema import Config
from cubit_jax.data.corpus import Corpus, open_corpus
from cubit_jax.model.mixers import find_mixer
from cubit_jax.parallel import cluster
from cubit_jax.parallel.mesh import make_mesh
from cubit_jax.run import stops
from cubit_jax.run.checkpoint import Saver, agreed_steps
from cubit_jax.run.divergence import diverged, divergence
from cubit_jax.run.files import read_object, resolve
from cubit_jax.run.folder import Run, check_free_or_ours
from cubit_jax.run.metrics import log_ends
from cubit_jax.run.record import read_facts
from cubit_jax.train.branch import find_trunk
from cubit_jax.train.feed import Feed
from cubit_jax.train.guards import Guards
from cubit_jax.train.loop import OnStep, Outcome, take_steps
from cubit_jax.train.optimizer import Custom
from cubit_jax.train.report import Report
from cubit_jax.train.start import Start, start
from cubit_jax.train.step import Trainer
from cubit_jax.util.errors import MISTAKE, explain


def train(
    config: Config,
    run_dir: str | PathLike[str],
    optimizer: optax.GradientTransformation | None = None,
    schedule: optax.Schedule | None = None,
    on_step: OnStep | None = None,
    *,
    may_exit: bool = False,
) -> Outcome:
    """Train, or resume, until `train.steps` or a signal. docs/extending.md describes the arguments."""
    with cluster.job():
        folder, mesh = resolve(run_dir), make_mesh(config)
        check_free_or_ours(folder)
        for mixer in config.model.mixers:
            find_mixer(mixer, read_object(folder / "run.json").get("plugin"))
        with Guards(folder, config.train.stall_timeout, may_exit) as guards:
            begun = False
            try:
                cluster.gather(True)  # Nobody reads the folder until the leader holds it.
                corpus = open_corpus(config.data, jax.process_count(), _earlier_facts(config, folder))
                guards.beat("starting")
                sized = config.for_vocabulary(corpus.tokenizer.vocab_size)
                trainer = Trainer(sized, mesh, corpus.tokenizer.eot, Custom(optimizer, schedule))
                begin = start(folder, trainer, corpus, guards.confirm)
                begun = begin.step < config.train.steps
                outcome = _go_on(trainer, corpus, begin, guards, on_step) if begun else Outcome(begin.step, 0)
                _check_sound(begin.run)
            except Exception as error:
                code, message = explain(error)
                if begun or code != MISTAKE:  # A command that is refused leaves no trace.
                    guards.note_stop(message, begun)
                raise
            if not begun:
                cluster.say(f"{folder} is already at step {begin.step}. Raise train.steps to extend it.")
            elif cluster.is_leader():
                guards.note_stop(signal.Signals(outcome.signal).name if outcome.signal else "finished")
            return outcome


def _earlier_facts(config: Config, folder: epath.Path) -> dict[str, Any] | None:
    """The record of the run that this job goes on with, if it is not a new one."""
    if agreed_steps(folder):
        return read_facts(folder)
    return find_trunk(config, folder)[0].facts if config.train.branch_from else None


def _check_sound(run: Run) -> None:
    how = divergence(log_ends(run.folder), vars(run.config.train)) if cluster.is_leader() else None
    if how := cluster.from_leader(how):
        raise diverged(how)


def _go_on(trainer: Trainer, corpus: Corpus, begin: Start, guards: Guards, on_step: OnStep | None) -> Outcome:
    """When it returns or raises, its last checkpoint and its log are whole."""
    run, config = begin.run, trainer.config

    def on_saved(step: int, weights: str) -> None:
        if cluster.is_leader():
            guards.confirm()
            run.note_checkpoint(step, weights)

    if cluster.is_leader():
        stops.note_start(run.folder)
    before_decay = config.optimizer.last_undecayed(config.train.steps)
    assert isinstance(trainer.mesh, jax.sharding.Mesh)
    with (
        closing(Feed(corpus, config, trainer.mesh, begin.step, begin.cursors)) as feed,
        closing(Report(trainer, begin, corpus, guards.confirm)) as report,
        closing(Saver(run.folder, config.checkpoint.keep, run.facts["milestones"], on_saved, [before_decay])) as saver,
    ):
        return take_steps(trainer, begin, feed, report, saver, guards, on_step)
