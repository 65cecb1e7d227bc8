"""Runs each part in a process of its own, under a time limit. Parts compile side by side, and are timed alone."""

import asyncio
import json
import os
import re
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from subprocess import PIPE

from cubit_jax.check.parts import Part, Result

_GRACE = 10  # Seconds for a process to end itself, or to die.


class _Turns:
    """Any number of parts share the machine, or one has it alone.

    Those that want it alone wait until the rest have finished or are waiting too, and then all go before a new one.
    """

    def __init__(self) -> None:
        self._changed = asyncio.Condition()
        self._sharing, self._queued, self._taken = 0, 0, False

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        async with self._changed:
            await self._changed.wait_for(lambda: self._sharing or not self._queued)
            self._sharing += 1
        try:
            yield
        finally:
            async with self._changed:
                self._sharing -= 1
                self._changed.notify_all()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._changed:
            self._queued += 1
            await self._changed.wait_for(lambda: not self._sharing and not self._taken)
            self._taken = True
        try:
            yield
        finally:
            async with self._changed:
                self._queued, self._taken = self._queued - 1, False
                self._changed.notify_all()


class _Worker:
    def __init__(self, part: Part, limit: float, log: int) -> None:
        self._part, self._limit, self._log = part, limit, log
        self.process: asyncio.subprocess.Process | None = None

    async def start(self) -> bytes:
        command = sys.executable, "-m", "cubit_jax.check.worker", json.dumps(asdict(self._part)), str(self._limit)
        env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # The parts share a GPU's memory.
        self.process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=self._log, env=env
        )
        return await self._answer()

    async def resume(self) -> bytes:
        assert self.process and self.process.stdin
        self.process.stdin.write(b"go\n")
        return await self._answer()

    async def _answer(self) -> bytes:
        """Its next line, or nothing if it has died. Unless that line is "ready", the process is over."""
        assert self.process and self.process.stdout
        line = await asyncio.wait_for(self.process.stdout.readline(), self._limit + _GRACE)
        if line != b"ready\n":
            with suppress(TimeoutError):
                await asyncio.wait_for(self.process.wait(), _GRACE)
        return line

    async def kill(self) -> None:
        if self.process and self.process.returncode is None:
            with suppress(ProcessLookupError, TimeoutError):  # One that is stuck in a driver may not die.
                self.process.kill()
                await asyncio.wait_for(self.process.wait(), _GRACE)


def _failure(log: str, code: int | None, timed_out: bool, phase: str, limit: float) -> Result:
    figures = {"log": log[-4000:]}
    if timed_out or re.search(r"^Timeout \(", log, re.MULTILINE):
        return Result("timed out", f"still {phase} after {limit:g} s", figures)
    if code and code < 0:
        return Result("crashed", f"while {phase}: {signal.strsignal(-code)}", figures)
    errors = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", log, re.MULTILINE)
    return Result("crashed", f"while {phase}: {errors[-1] if errors else f'exit code {code}':.300}", figures)


async def _run(part: Part, limit: float, turns: _Turns) -> Result:
    with tempfile.TemporaryFile() as log:
        worker, phase, timed_out = _Worker(part, limit, log.fileno()), "compiling or running", False
        try:
            async with turns.shared():
                answer = await worker.start()
            if answer == b"ready\n":
                phase = "running"
                async with turns.alone():
                    answer = await worker.resume()
        except TimeoutError:
            answer, timed_out = b"", True
        finally:
            await worker.kill()
        if answer.endswith(b"\n"):
            return Result(**json.loads(answer))
        log.seek(0)
        code = worker.process.returncode if worker.process else None
        return _failure(log.read().decode(errors="replace"), code, timed_out, phase, limit)


def run_parts(parts: Sequence[Part], jobs: int, limit: float, finished: Callable[[Part, Result], None]) -> None:
    """Start `parts` in order, `jobs` at a time. `limit` is in seconds, for a part's compiling and for its turn."""

    async def run_all() -> None:
        turns, waiting = _Turns(), iter(parts)

        async def take_parts() -> None:
            for part in waiting:
                finished(part, await _run(part, limit * part.patience, turns))

        await asyncio.gather(*(take_parts() for _ in range(jobs)))

    asyncio.run(run_all())
