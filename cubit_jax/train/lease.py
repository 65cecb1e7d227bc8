"""Keeps a second job out of a run folder, with no file lock: object storage has none.

The holder rewrites lease.json every few seconds. A newcomer watches it, so no clocks need agree.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import psutil
from etils import epath

from cubit_jax.errors import UserError
from cubit_jax.paths import is_remote
from cubit_jax.progress import say
from cubit_jax.train.cluster import abort
from cubit_jax.train.files import write_whole

RENEW, EXPIRE = 3.0, 30.0


def _read(path: epath.Path) -> dict[str, Any] | None:
    try:
        return json.loads(path.read_text())
    except (FileNotFoundError, ValueError):
        return None


def _machine() -> str:
    """Equal for two processes only if they see the same process ids."""
    namespace = os.readlink(link) if os.path.exists(link := "/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {namespace}"


def _alive(lease: dict[str, Any]) -> bool | None:
    """Whether the holder runs, or None if that cannot be seen from here."""
    if lease["machine"] != _machine():
        return None
    try:
        process = psutil.Process(lease["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() == lease["started"]
    except psutil.NoSuchProcess:
        return False


def _wait_until_free(path: epath.Path) -> None:
    first, deadline = _read(path), time.monotonic() + EXPIRE
    if first and _alive(first) is None:
        say(f"Waiting up to {EXPIRE:.0f} s to see whether another job still uses {path.parent}")
    while (lease := _read(path)) and (alive := _alive(lease)) is not False:
        expired = time.monotonic() > deadline
        if lease != first or (expired and alive):
            holder = f"process {lease['pid']} on {lease['machine'].split()[0]}"
            raise UserError(f"{path.parent} is in use by {holder}. Stop that job, or choose another --run-dir")
        if expired:
            return
        time.sleep(0.25)


@contextmanager
def lease(folder: epath.Path) -> Iterator[None]:
    path, done, beats = folder / "lease.json", threading.Event(), count()
    mine = {
        "id": uuid.uuid4().hex,
        "machine": _machine(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
    }

    def write() -> None:
        write_whole(path, json.dumps(mine | {"beat": next(beats)}))

    def taken() -> bool:
        return (_read(path) or mine)["id"] != mine["id"]

    def renew() -> None:
        while not done.wait(RENEW):
            with suppress(OSError):  # A full disk or a dropped connection: try again next time.
                if taken():
                    abort(f"another job has taken over {folder}", 2)
                write()

    folder.mkdir(parents=True, exist_ok=True)
    _wait_until_free(path)
    write()
    time.sleep(1 if is_remote(folder) else 0.1)  # Of two jobs that start at once, the later writer wins.
    if taken():
        raise UserError(f"{folder} is in use by a job that has just started. Choose another --run-dir")
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if not taken():
            path.unlink(missing_ok=True)
