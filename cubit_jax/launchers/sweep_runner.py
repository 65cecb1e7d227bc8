"""Trains, resumes and evaluates a sweep's runs, each command in a process of its own."""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from etils import epath

from cubit_jax.launchers.sweep import Planned
from cubit_jax.run.files import write_whole
from cubit_jax.util.progress import say
from cubit_jax.util.signals import STOPS, caught_signals


@dataclass(frozen=True)
class Options:
    launch: Sequence[str] = ()  # A launcher and its options.
    train: bool = True
    evaluate: bool = True
    jobs: int = 1


class _Stopped(Exception):
    """A signal ended a run's process, or reached the sweep."""


def core_shares(cores: Sequence[int], jobs: int) -> list[Sequence[int]]:
    """Neighbouring cores for each job. Jobs share a core only if there are too few."""
    edges = [job * len(cores) // jobs for job in range(jobs + 1)]
    return [cores[edges[job] : max(edges[job + 1], edges[job] + 1)] for job in range(jobs)]


class Runner:
    def __init__(self, options: Options) -> None:
        self.signal = 0
        """The one that stopped the sweep, or 0."""
        self._options, self._children, self._starting = options, set[subprocess.Popen](), threading.RLock()

    def advance_all(self, runs: Sequence[Planned]) -> list[str]:
        """Takes each run as far as it can go now, and returns its state."""
        futures: dict[epath.Path, Future[str]] = {}
        shares = queue.SimpleQueue[Sequence[int]]()
        if hasattr(os, "sched_getaffinity"):
            for share in core_shares(sorted(os.sched_getaffinity(0)), self._options.jobs):
                shares.put(share)

        def take_cores() -> None:
            if not shares.empty():  # They are this thread's, and so those of the processes that it starts.
                os.sched_setaffinity(0, shares.get())

        def advance(number: int, run: Planned) -> str:
            wait([futures[trial] for trial in run.trials if trial in futures])  # They come earlier in `runs`.
            if self.signal or run.held_back() or run.state() == "done":
                return run.state()
            say(f"Run {number} of {len(runs)}: {run.folder.name}")
            try:
                return self._advance(run)
            except _Stopped:
                return run.state()

        pool = ThreadPoolExecutor(self._options.jobs, initializer=take_cores)
        with caught_signals(STOPS, lambda: self._stop(received[0])) as received, pool:
            for number, run in enumerate(runs, 1):
                futures[run.folder] = pool.submit(advance, number, run)
            return [future.result() for future in futures.values()]

    def _stop(self, signal: int) -> None:
        """Asks the children, which save before they end."""
        with self._starting:
            self.signal = self.signal or signal
            for child in self._children:
                child.terminate()

    def _advance(self, run: Planned) -> str:
        launch = self._options.launch
        if self._options.train and not run.trained():
            command = ["launch", launch[0], *run.words] if launch else ["train", *run.words]
            if launch[:1] == ["slurm"]:  # A job's name is its run's, so a second submission waits for the first.
                command.append("--sbatch=--dependency=singleton")
            if code := self._cubit(run, *command, *launch[1:], f"--run-dir={run.folder}"):
                return run.held_back() or f"failed in training (exit code {code})"
            if launch and not run.reached_last_step():
                return f"passed to {launch[0]}"
        elif not run.trained():
            return run.state()
        if self._options.evaluate and run.evaluation and not run.evaluated():
            if code := self._cubit(run, "eval", str(run.folder), *run.evaluation.options()):
                return f"failed in evaluation (exit code {code})"
            run.mark.parent.mkdir(exist_ok=True)
            write_whole(run.mark, run.evaluation.note())
        return "done" if run.evaluated() else "trained"

    def _cubit(self, run: Planned, *words: str) -> int:
        """Side by side, commands share a GPU's memory, and each line that they print names its run."""
        command = [sys.executable, "-m", "cubit_jax", *words]
        with self._starting:
            if self.signal:
                raise _Stopped
            if self._options.jobs == 1:
                child = subprocess.Popen(command, stdout=2)
            else:
                env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
                child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env)
            self._children.add(child)
        with child:
            for line in child.stdout or ():
                say(f"{run.folder.name}: {line.decode(errors='replace').rstrip()}")
        with self._starting:
            self._children.remove(child)
        for number in STOPS:
            if child.returncode in (128 + number, -number) and not self.signal:
                self._stop(number)
        if self.signal:
            raise _Stopped
        return child.returncode
