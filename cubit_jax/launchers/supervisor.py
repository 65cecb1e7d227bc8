"""Runs a job's workers until they finish, passing on a request to stop and restarting them after a failure."""

import math
import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from subprocess import PIPE, Popen, TimeoutExpired
from tempfile import TemporaryFile

from cubit_jax.util.errors import BUG, FINAL, PASSING
from cubit_jax.util.progress import say
from cubit_jax.util.signals import STOPS, caught_signals

FINISHED, INTERRUPTED, STOPPED = 0, 130, 143
ORDERLY = {FINISHED, INTERRUPTED, STOPPED}
SIGNALS = *STOPS, signal.SIGUSR1  # Each asks for a stop. Slurm sends the last as a warning.
LINGER = 10  # Seconds that a failed worker's peers get to exit: one of them may be about to name the cause.
PAUSES = 0, 30, 60, 120, 240, 480, 600  # Seconds before each restart of a series of failures. The last repeats.
HEALTHY = 3600  # A start that lasted this many seconds begins a new series.
# Leads the workers' process group, and kills it when the launcher's end of the pipe closes, even by `kill -9`.
GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0"]

Commands = Sequence[Sequence[str]]


def supervise(
    commands: Callable[[], Commands], restarts: int, grace: float, *, relayed: bool = False, resume: bool = False
) -> int:
    """Runs `commands()` side by side, up to `restarts + 1` times, and returns the job's exit code.

    Any failure may come from an outage: the peers of a worker that meets one die with other codes. So the pause
    before a restart grows with each failure, and five restarts outlast seven minutes.
    If `relayed`, a command is srun or gcloud, with launch/worker.sh around each worker at its far end.
    If `resume`, workers that someone else stopped are restarted too.
    """
    with caught_signals(SIGNALS) as signals:
        failures = 0
        for attempt in range(1, restarts + 2):
            began = time.monotonic()
            codes = _attempt(commands, grace, relayed, signals)
            if set(codes) == {FINISHED}:
                return FINISHED
            if final := set(codes) & set(FINAL):
                return min(final)
            if signals or (set(codes) <= ORDERLY and not resume):
                how = "Stopped" if set(codes) <= ORDERLY else "Stopped, perhaps without saving"
                return _stopped(how, signals)
            ending = f"The workers ended with codes {sorted(set(codes))}."
            if attempt > restarts:
                break
            if set(codes) <= ORDERLY or time.monotonic() - began > HEALTHY:
                failures = 0
            pause = PAUSES[min(failures, len(PAUSES) - 1)]
            failures += 1
            say(f"{ending} Restart {attempt} of {restarts}{f', in {pause:g} s' if pause else ''}.")
            _sleep(pause, signals)
            if signals:
                return _stopped("Stopped", signals)
    say(f"{ending} No restarts are left.")
    return PASSING if PASSING in codes else BUG


def _stopped(how: str, signals: list[int]) -> int:
    say(f"{how}. The next start resumes from the last checkpoint.")
    return INTERRUPTED if signal.SIGINT in signals else STOPPED


def _sleep(seconds: float, signals: list[int]) -> None:
    """A signal cuts it short."""
    deadline = time.monotonic() + seconds
    while not signals and time.monotonic() < deadline:
        time.sleep(0.05)


def _attempt(commands: Callable[[], Commands], grace: float, relayed: bool, signals: list[int]) -> list[int]:
    """The exit codes of one start. Nothing that it started is running when it returns."""
    with ExitStack() as stack:
        reports = stack.enter_context(TemporaryFile())
        # In a group of their own, the workers get a terminal's Ctrl-C only from here.
        guard = stack.enter_context(Popen(GUARD, stdin=PIPE, process_group=0))
        stdout = reports if relayed else None
        children = [Popen(command, stdin=PIPE, stdout=stdout, process_group=guard.pid) for command in commands()]

        def codes() -> list[int]:
            reported = re.findall(rb"cubit-exit (\d+)\n", os.pread(reports.fileno(), 1 << 20, 0))
            return [*map(int, reported), *(child.returncode for child in children if child.poll() is not None)]

        deadline, asked = math.inf, False
        while any(child.poll() is None for child in children) and time.monotonic() < deadline:
            if signals.count(signal.SIGINT) > 1:
                break
            if signals and not asked:
                asked = True
                for child in children:
                    (child.stdin.close if relayed and child.stdin else child.terminate)()
                hint = " Ctrl-C again kills them." if signal.SIGINT in signals else ""
                say(f"Stopping: the workers have {grace:g} s to save.{hint}")
            ended = set(codes())
            if ended or asked:
                deadline = min(deadline, time.monotonic() + (grace if ended <= ORDERLY else LINGER))
            time.sleep(0.05)
        if relayed:  # A killed srun would leave its tasks holding the nodes.
            for child in children:
                child.terminate()
                with suppress(TimeoutExpired):
                    child.wait(LINGER)
        os.killpg(guard.pid, signal.SIGKILL)
        for child in children:
            stack.enter_context(child).wait()
        return codes()
