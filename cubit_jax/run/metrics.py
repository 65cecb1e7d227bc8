"""metrics.jsonl and TensorBoard events. Both are written by the caller's thread, so a failure is raised there."""

import json
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from cubit_jax.run.files import write_whole
from cubit_jax.util.errors import PassingError
from cubit_jax.util.paths import is_remote
from cubit_jax.util.progress import say

NAME = "metrics.jsonl"
_FLUSH_EVERY, _UPLOAD_EVERY = 10, 60  # Seconds.
_END_BYTES = 4096

Line = dict[str, Any]


def _parse(text: bytes) -> Line | None:
    """None for a line that a kill has torn, or that someone else added."""
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None


def _content(folder: epath.Path) -> bytes:
    return (folder / NAME).read_bytes() if (folder / NAME).exists() else b""


def read_metrics(folder: epath.Path) -> list[Line]:
    return list(filter(None, map(_parse, _content(folder).splitlines())))


class Ends(NamedTuple):
    first: Line
    last: Line  # With the validation loss at its step, if there is one.

    @property
    def step(self) -> int:
        return self.last.get("step", 0)


def log_ends(folder: epath.Path) -> Ends:
    """The first and last training lines, without reading those between. They are empty if there are none."""
    if not (folder / NAME).exists():
        return Ends({}, {})
    with (folder / NAME).open("rb") as file:
        first = next((line for line in map(_parse, file) if line and "loss" in line), {})
        size, span = file.seek(0, os.SEEK_END), _END_BYTES
        while first:
            file.seek(max(size - span, 0))
            lines = list(filter(None, map(_parse, file.read().splitlines())))
            if steps := [line["step"] for line in lines if "loss" in line]:
                return Ends(first, {key: x for line in lines if line["step"] == steps[-1] for key, x in line.items()})
            span *= 16
    return Ends({}, {})


class Metrics:
    """Continues a log from `step`, dropping what a killed job logged after its last checkpoint.

    Object storage cannot append, so a remote log is written locally and uploaded whole, each time after `confirm`.
    """

    def __init__(self, folder: epath.Path, step: int, confirm: Callable[[], None]) -> None:
        from tensorboardX import RecordWriter

        self._folder, self._confirm, self._stack = folder, confirm, ExitStack()
        self._flushed, self._remote = time.monotonic(), is_remote(folder)
        self._local = Path(self._stack.enter_context(tempfile.TemporaryDirectory()) if self._remote else folder)
        texts = [text for text in _content(folder).splitlines(keepends=True) if text.endswith(b"\n")]
        with self._explained():
            kept = b"".join(text for text in texts if not (line := _parse(text)) or line["step"] <= step)
            write_whole(epath.Path(self._local / NAME), kept)
            self._file = self._stack.enter_context((self._local / NAME).open("a", buffering=1, encoding="utf-8"))
            events = self._local / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
            events.parent.mkdir(exist_ok=True)
            self._board = self._stack.enter_context(closing(RecordWriter(str(events))))
            self._event(step + 1, file_version="brain.Event:2")
            self._event(step + 1, session_log={"status": "START"})  # TensorBoard hides what it had from this step on.

    def _event(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._board.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def log(self, step: int, values: dict[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        scalars = [{"tag": name, "simple_value": value} for name, value in finite.items() if value is not None]
        with self._explained():
            self._file.write(f"{json.dumps({'step': step} | finite)}\n")
            self._event(step, summary={"value": scalars})
        if time.monotonic() - self._flushed > (_UPLOAD_EVERY if self._remote else _FLUSH_EVERY):
            try:
                self.sync()
            except PassingError as error:
                if not self._remote:
                    raise
                say(f"{error}. Training goes on, and the next upload will have these lines.")

    def sync(self) -> None:
        """Make everything logged so far durable."""
        self._flushed = time.monotonic()
        with self._explained():
            os.fsync(self._file.fileno())
            self._board.flush()
            if self._remote:
                self._confirm()
                for path in (self._local / NAME, *self._local.glob("tensorboard/*")):
                    write_whole(self._folder / path.relative_to(self._local), path.read_bytes())

    def close(self) -> None:
        try:
            self.sync()
        finally:
            with self._explained():
                self._stack.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except PassingError:
            raise
        except Exception as error:  # A bucket's client has errors of its own.
            raise PassingError(f"could not write the log in {self._folder}: {error}") from error
