"""Copies the log to Weights & Biases. Its client has its own process, so it cannot stop or hold up a run."""

import json
import os
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from etils import epath

from cubit_jax.run.files import write_whole
from cubit_jax.util.paths import cache_folder, is_remote
from cubit_jax.util.progress import say

PATIENCE = 30  # Seconds that the end of a job waits for the last lines to be sent.


class Tracker:
    """`project` is PROJECT or ENTITY/PROJECT. No method raises."""

    def __init__(self, folder: epath.Path, project: str, settings: dict[str, Any]) -> None:
        self._writer, self._child = ThreadPoolExecutor(1), None
        entity, _, project = project.rpartition("/")
        try:
            if not (kept := folder / "wandb" / "id").exists():
                kept.parent.mkdir(exist_ok=True)
                write_whole(kept, uuid.uuid4().hex[:16])
            run = {"entity": entity or None, "project": project, "name": folder.name, "id": kept.read_text().strip()}
            files = cache_folder() if is_remote(folder) else folder
            env = {"WANDB_ERROR_REPORTING": "false", "WANDB_DIR": str(files)} | os.environ
            command = [sys.executable, "-P", "-m", __name__]  # With -P, a folder named wandb is not the client.
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, env=env, start_new_session=True)
            self._send(run | {"config": settings})
        except Exception as error:  # A bucket's client has errors of its own.
            _give_up(error)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._send({"step": step, "data": values})

    def _send(self, message: dict[str, Any]) -> None:
        if self._child and self._child.poll() not in (None, 0):
            _give_up(f"its process ended with code {self._child.returncode}")
            self._close_pipe()
            self._child = None
        if self._child and (pipe := self._child.stdin):  # These fail only if the process has ended.
            self._writer.submit(pipe.write, f"{json.dumps(message)}\n".encode())
            self._writer.submit(pipe.flush)

    def _close_pipe(self) -> None:
        """After what is queued. Left to the collector, a broken pipe would print a traceback."""
        if self._child and self._child.stdin:
            self._writer.submit(self._child.stdin.close)

    def close(self) -> None:
        if self._child:
            self._close_pipe()
            try:
                self._child.wait(PATIENCE)
            except subprocess.TimeoutExpired:
                say(f"Weights & Biases did not finish in {PATIENCE} s. `wandb sync` sends what is left.")
                with suppress(ProcessLookupError):
                    os.killpg(self._child.pid, signal.SIGKILL)
                self._child.wait()
        self._writer.shutdown(wait=False)  # The process has ended, so what is queued fails at once.


def _give_up(cause: object) -> None:
    say(f"Weights & Biases is not logging this run: {cause}. Training goes on.")


def _relay() -> None:
    try:
        import wandb
    except ImportError:
        return _give_up("it needs the `wandb` extra, or `pip install wandb`")
    try:
        settings = wandb.Settings(console="off", quiet=True, save_code=False, disable_git=True, x_disable_meta=True)
        with wandb.init(**json.loads(input()), resume="allow", allow_val_change=True, settings=settings) as run:
            for line in sys.stdin:
                run.log(**json.loads(line))
    except Exception as error:
        _give_up(error)


if __name__ == "__main__":
    _relay()
