"""metrics.jsonl and TensorBoard events."""

import json
import math
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from etils import epath

from cubit_jax.paths import is_remote
from cubit_jax.train.files import write_whole

NAME = "metrics.jsonl"
_UPLOAD_EVERY = 60


def read_metrics(folder: epath.Path) -> list[dict[str, Any]]:
    """The whole lines. A kill can tear the last."""
    lines = []
    for line in (folder / NAME).read_bytes().splitlines() if (folder / NAME).exists() else ():
        with suppress(ValueError):
            lines.append(json.loads(line))
    return lines


class Metrics:
    """Continues a log from `step`, dropping what a killed job logged after its last checkpoint.

    Object storage cannot append, so a remote log is written locally and uploaded whole.
    """

    def __init__(self, folder: epath.Path, step: int) -> None:
        from tensorboardX import SummaryWriter

        self._folder, self._uploaded = folder, time.monotonic()
        self._staging = tempfile.TemporaryDirectory() if is_remote(folder) else None
        self._local = Path(self._staging.name if self._staging else folder)
        kept = "".join(f"{json.dumps(line)}\n" for line in read_metrics(folder) if line["step"] <= step)
        write_whole(epath.Path(self._local / NAME), kept)
        self._file = (self._local / NAME).open("a", buffering=1)
        self._board = SummaryWriter(str(self._local / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def log(self, step: int, values: dict[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._file.write(f"{json.dumps({'step': step} | finite)}\n")
        for name, value in finite.items():
            if value is not None:
                self._board.add_scalar(name, value, step)
        if self._staging and time.monotonic() - self._uploaded > _UPLOAD_EVERY:
            self.sync()

    def sync(self) -> None:
        """Make everything logged so far durable."""
        os.fsync(self._file.fileno())
        self._board.flush()
        if self._staging:
            self._upload()

    def _upload(self) -> None:
        for path in (self._local / NAME, *self._local.glob("tensorboard/*")):
            write_whole(self._folder / path.relative_to(self._local), path.read_bytes())
        self._uploaded = time.monotonic()

    def close(self) -> None:
        self._board.close()
        self._file.close()
        if self._staging:
            self._upload()
            self._staging.cleanup()
