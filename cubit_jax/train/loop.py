"""The training loop."""

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from os import PathLike
from typing import NamedTuple

import jax
import numpy as np

from cubit_jax.parallel import cluster
from cubit_jax.parallel.scoring import validation_loss
from cubit_jax.run.checkpoint import Saver
from cubit_jax.run.divergence import diverged, not_finite
from cubit_jax.train.feed import Feed
from cubit_jax.train.guards import Guards
from cubit_jax.train.report import Report
from cubit_jax.train.start import Start, parts
from cubit_jax.train.step import State, Trainer
from cubit_jax.util.errors import PassingError

_NO_DATA = 255  # A request to stop. The others are the numbers of signals.

OnStep = Callable[[int, dict[str, float]], object]


class Outcome(NamedTuple):
    step: int
    signal: int  # The one that stopped the run early, or 0.


def take_steps(
    trainer: Trainer, begin: Start, feed: Feed, report: Report, saver: Saver, guards: Guards, on_step: OnStep | None
) -> Outcome:
    config, saving, state = trainer.config.train, trainer.config.checkpoint, begin.state
    signals, beat, confirm = guards.signals, guards.beat, guards.confirm
    validation = {name: stream for name, stream in begin.run.validation().items() if len(stream) > 1}
    before_decay = trainer.config.optimizer.last_undecayed(config.steps)
    if begin.branches:  # From here on it needs nothing of its trunk.
        beat(f"saving step {begin.step}")
        confirm()
        saver.save(begin.step, parts(state), {"seconds": begin.seconds, "cursors": np.asarray(begin.cursors).tolist()})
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
            if on_step:
                beat(None)
                on_step(step, {name: value.item() for name, value in jax.device_get(metrics).items()})
                report.resume_clock()
            if how := not_finite(step, config.steps, int(metrics["skipped"])):
                raise diverged(f"{how}. None of them changed the weights")
            if validation and (last or step % config.validate_every == 0):
                report.validation(step, _validate(trainer, feed, state, validation, beat))
            due = any(n and step % n == 0 for n in (saving.every, saving.milestones)) or step == before_decay
            if last or stop or overdue or due:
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
