"""One job of a run, from claiming its folder to saying why it ended."""

import signal
from contextlib import closing
from os import PathLike

import jax
import optax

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
        find_mixer(config.model.mixer, read_object(folder / "run.json").get("plugin"))
        with Guards(folder, config.train.stall_timeout, may_exit) as guards:
            begun = False
            try:
                cluster.gather(True)  # Nobody reads the folder until the leader holds it.
                facts = read_facts(folder) if agreed_steps(folder) else None
                corpus = open_corpus(config.data, jax.process_count(), facts)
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
    assert isinstance(trainer.mesh, jax.sharding.Mesh)
    with (
        closing(Feed(corpus, config, trainer.mesh, begin.step, begin.cursors)) as feed,
        closing(Report(trainer, begin, corpus, guards.confirm)) as report,
        closing(Saver(run.folder, config.checkpoint.keep, run.facts["milestones"], on_saved)) as saver,
    ):
        return take_steps(trainer, begin, feed, report, saver, guards, on_step)
