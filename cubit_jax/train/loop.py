"""The training loop."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from os import PathLike
from typing import NamedTuple

import jax
import numpy as np

from cubit_jax.config import Config
from cubit_jax.data.corpus import open_corpus
from cubit_jax.errors import UserError
from cubit_jax.train import cluster
from cubit_jax.train.checkpoint import Saver
from cubit_jax.train.feed import Feed
from cubit_jax.train.files import resolve
from cubit_jax.train.lease import lease
from cubit_jax.train.mesh import make_mesh
from cubit_jax.train.report import Report
from cubit_jax.train.run import check_free_or_ours
from cubit_jax.train.scoring import validation_loss
from cubit_jax.train.start import Start, parts, start
from cubit_jax.train.step import State, Trainer

MOST_SKIPPED = 10


class Outcome(NamedTuple):
    step: int
    signal: int  # The one that stopped the run early, or 0.


def train(config: Config, run_dir: str | PathLike[str]) -> Outcome:
    """Train, or resume, until `train.steps` or a signal."""
    folder, mesh = resolve(run_dir), make_mesh(config)
    check_free_or_ours(folder)
    with ExitStack() as stack:
        if cluster.is_leader():
            stack.enter_context(lease(folder))
        corpus = open_corpus(config.data, jax.process_count())
        trainer = Trainer(config.for_vocabulary(corpus.tokenizer.vocab_size), mesh, corpus.tokenizer.eot)
        signals = stack.enter_context(closing(cluster.Signals()))
        watchdog = stack.enter_context(cluster.Watchdog(config.train.stall_timeout))
        cluster.gather(True)  # Nobody reads the folder until the leader holds it.
        begin = start(folder, trainer, corpus)
        if begin.step >= config.train.steps:
            cluster.say(f"{folder} is already at step {begin.step}. Raise train.steps to extend it.")
            return Outcome(begin.step, 0)
        feed = stack.enter_context(closing(Feed(corpus, config, mesh, begin.step, begin.cursors)))
        report = stack.enter_context(closing(Report(folder, trainer, corpus.tokens, begin.step, begin.seconds)))
        saver = stack.enter_context(closing(Saver(folder, config.checkpoint.keep, begin.run.facts["milestones"])))
        return _run(trainer, begin, feed, report, saver, signals, watchdog.beat)


def _run(
    trainer: Trainer,
    begin: Start,
    feed: Feed,
    report: Report,
    saver: Saver,
    signals: cluster.Signals,
    beat: Callable[[str], None],
) -> Outcome:
    config, saving, state = trainer.config.train, trainer.config.checkpoint, begin.state
    validation = {name: stream for name, stream in begin.run.validation().items() if len(stream) > 1}
    beat("compiling")
    advance, batch, saved_at = trainer.compile(), next(feed), time.monotonic()
    signals.catch()  # Until now there was nothing to save.
    report.resume_clock()
    with ExitStack() as profiling:
        for step in range(begin.step + 1, config.steps + 1):
            beat(f"taking step {step}")
            if config.profile and step == config.profile[0]:
                profiling.enter_context(_trace(begin.run.folder / "profile"))
            overdue = saving.minutes is not None and time.monotonic() - saved_at > 60 * saving.minutes
            state, metrics, agreed = advance(state, batch.tokens, feed.from_each_device(signals.received, overdue))
            used, last = batch, step == config.steps
            batch = batch if last else next(feed)  # While the devices work.
            stop, overdue = np.asarray(agreed).tolist()
            stop = stop or (signals.received if jax.process_count() == 1 else 0)
            if config.profile and step == config.profile[1]:
                profiling.close()
            report.step(step, metrics)
            skipped = int(metrics["skipped"])
            if skipped >= (2 if last else MOST_SKIPPED):
                raise UserError(
                    f"the loss or its gradient was not finite for the last {skipped} steps, up to step {step}. None of "
                    "them changed the weights. Lower optimizer.learning_rate, or raise model.ridge in a new run"
                )
            if validation and (last or step % config.validate_every == 0):
                report.validation(step, _validate(trainer, feed, state, validation, beat))
            if last or stop or overdue or any(n and step % n == 0 for n in (saving.every, saving.milestones)):
                beat(f"saving step {step}")
                report.sync()  # A checkpoint must never be ahead of the log.
                saver.save(step, parts(state), {"seconds": report.seconds, "cursors": feed.cursors(used).tolist()})
                saved_at = time.monotonic()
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
