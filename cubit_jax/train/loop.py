"""The training loop."""

import os
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from os import PathLike
from typing import NamedTuple, NoReturn

import jax
import numpy as np
from etils import epath

from cubit_jax.config import Config
from cubit_jax.data.corpus import Corpus, open_corpus
from cubit_jax.errors import MISTAKE, PassingError, UserError, explain
from cubit_jax.train import cluster, stops
from cubit_jax.train.checkpoint import Saver, agreed_steps
from cubit_jax.train.divergence import divergence, not_finite
from cubit_jax.train.feed import Feed
from cubit_jax.train.files import resolve
from cubit_jax.train.lease import Lease
from cubit_jax.train.mesh import make_mesh
from cubit_jax.train.metrics import log_ends
from cubit_jax.train.record import read_facts
from cubit_jax.train.report import Report
from cubit_jax.train.run import Run, check_free_or_ours
from cubit_jax.train.scoring import validation_loss
from cubit_jax.train.start import Start, parts, start
from cubit_jax.train.step import State, Trainer

_NO_DATA = 255  # A request to stop. The others are the numbers of signals.


class Outcome(NamedTuple):
    step: int
    signal: int  # The one that stopped the run early, or 0.


class _Guards(NamedTuple):
    signals: cluster.Signals
    beat: Callable[[str | None], None]  # The watchdog's.
    confirm: Callable[[], None]  # The lease's, which comes before each write.


def train(config: Config, run_dir: str | PathLike[str]) -> Outcome:
    """Train, or resume, until `train.steps` or a signal."""
    folder, mesh = resolve(run_dir), make_mesh(config)
    check_free_or_ours(folder)
    with ExitStack() as stack:
        watchdog = stack.enter_context(cluster.Watchdog(config.train.stall_timeout, partial(_stalled, folder)))
        lease = Lease(folder, on_lost=partial(cluster.abort, code=MISTAKE))
        confirm = stack.enter_context(lease).confirm if cluster.is_leader() else lambda: None
        guards = _Guards(stack.enter_context(closing(cluster.Signals())), watchdog.beat, confirm)
        stack.callback(guards.beat, "closing")
        begun = False
        try:
            cluster.gather(True)  # Nobody reads the folder until the leader holds it.
            facts = read_facts(folder) if agreed_steps(folder) else None
            corpus = open_corpus(config.data, jax.process_count(), facts)
            guards.beat("starting")
            trainer = Trainer(config.for_vocabulary(corpus.tokenizer.vocab_size), mesh, corpus.tokenizer.eot)
            begin = start(folder, trainer, corpus, confirm)
            if begin.step >= config.train.steps:
                _check_sound(begin.run)
                cluster.say(f"{folder} is already at step {begin.step}. Raise train.steps to extend it.")
                return Outcome(begin.step, 0)
            begun = True
            outcome = _job(trainer, corpus, begin, guards)
            _check_sound(begin.run)
        except Exception as error:
            code, message = explain(error)
            if begun or code != MISTAKE:  # A command that is refused leaves no trace.
                _note_stop(folder, message, begun or not cluster.is_leader())
            raise
        if cluster.is_leader():
            _note_stop(folder, signal.Signals(outcome.signal).name if outcome.signal else "finished")
        return outcome


def _note_stop(folder: epath.Path, why: str, begun: bool = True) -> None:
    stops.note_stop(folder, why if cluster.is_leader() else f"process {jax.process_index()}: {why}", begun)


def _stalled(folder: epath.Path, message: str) -> NoReturn:
    _note_stop(folder, message)
    cluster.abort(message)


def _diverged(how: str) -> UserError:
    return UserError(f"the run diverged: {how}.\nLower optimizer.learning_rate, or raise model.ridge in a new run")


def _check_sound(run: Run) -> None:
    how = divergence(log_ends(run.folder), vars(run.config.train)) if cluster.is_leader() else None
    if how := cluster.from_leader(how):
        raise _diverged(how)


def _job(trainer: Trainer, corpus: Corpus, begin: Start, guards: _Guards) -> Outcome:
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
        return _steps(trainer, begin, feed, report, saver, guards)


def _steps(trainer: Trainer, begin: Start, feed: Feed, report: Report, saver: Saver, guards: _Guards) -> Outcome:
    config, saving, state = trainer.config.train, trainer.config.checkpoint, begin.state
    signals, beat, confirm = guards
    validation = {name: stream for name, stream in begin.run.validation().items() if len(stream) > 1}
    beat("compiling")
    advance = trainer.compile()
    beat("reading the first batches")
    # One batch is kept in hand. A host that gets no more data can then take another step, and tell the others in it.
    batches = deque(next(feed) for _ in range(min(2, config.steps - begin.step)))
    no_data: Exception | None = None
    signals.catch()  # Until now there was nothing to save.
    report.resume_clock()
    saved_at = time.monotonic()
    with ExitStack() as profiling:
        for step in range(begin.step + 1, config.steps + 1):
            beat(f"taking step {step}")
            if config.profile and step == config.profile[0]:
                profiling.enter_context(_trace(begin.run.folder / "profile"))
            overdue = saving.minutes is not None and time.monotonic() - saved_at > 60 * saving.minutes
            batch, last, stop = batches.popleft(), step == config.steps, _NO_DATA if no_data else signals.received
            state, metrics, agreed = advance(state, batch.tokens, feed.from_each_device(stop, overdue))
            if step + 2 <= config.steps and not stop:
                try:
                    batches.append(signals.unless_stopped(partial(next, feed)))  # While the devices work.
                except Exception as error:
                    no_data = error
            stop, overdue = np.asarray(agreed).tolist()
            stop = stop or (signals.received if jax.process_count() == 1 else 0)
            if config.profile and step == config.profile[1]:
                profiling.close()
            report.step(step, metrics)
            saver.poll()
            if how := not_finite(step, config.steps, int(metrics["skipped"])):
                raise _diverged(f"{how}. None of them changed the weights")
            if validation and (last or step % config.validate_every == 0):
                report.validation(step, _validate(trainer, feed, state, validation, beat))
            if last or stop or overdue or any(n and step % n == 0 for n in (saving.every, saving.milestones)):
                beat(f"saving step {step}")
                confirm()
                report.sync()  # A checkpoint must never be ahead of the log.
                saver.save(step, parts(state), {"seconds": report.seconds, "cursors": feed.cursors(batch).tolist()})
                saved_at = time.monotonic()
            if stop == _NO_DATA:
                cluster.say(f"The data has failed, so the run is saved at step {step}.")
                raise no_data or PassingError("another process could not read its data")
            if stop and not last:
                return Outcome(step, stop)
    return Outcome(config.steps, 0)


def _trace(folder: PathLike[str]) -> AbstractContextManager:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Tracing Python can crash a process in which a save's threads come and go.
    return jax.profiler.trace(os.fspath(folder), profiler_options=options)


def _validate(
    trainer: Trainer, feed: Feed, state: State, streams: dict[str, np.ndarray], beat: Callable[[str], None]
) -> dict[str, float]:
    data, model, losses = trainer.config.data, trainer.model.with_params(state.params), {}
    windows = trainer.config.train.validation_batches * data.batch_size
    for name, stream in streams.items():
        beat("validating")
        losses[name] = validation_loss(model, feed.mesh, trainer.eot, stream, data.seq_len, windows)
    return losses
