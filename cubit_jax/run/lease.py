"""Keeps a second job out of a run folder, with no file lock: object storage has none.

The holder rewrites lease.json every few seconds. A newcomer watches it, so no clocks need agree.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import psutil
from etils import epath

from cubit_jax.run.files import read_object, write_whole
from cubit_jax.util.errors import UserError
from cubit_jax.util.paths import is_remote
from cubit_jax.util.progress import say

NAME = "lease.json"
RENEW, EXPIRE = 3.0, 30.0
_CLOCK_SKEW = 60


def read_lease(folder: epath.Path) -> dict[str, Any] | None:
    lease = read_object(folder / NAME)
    return lease if {"id", "machine", "pid"} <= lease.keys() else None


def _machine() -> str:
    """Equal for two processes only if they see the same process ids."""
    namespace = os.readlink(link) if os.path.exists(link := "/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {namespace}"


def _inode(folder: epath.Path) -> list[int] | str:
    """On one machine, this tells a folder from a copy of it."""
    if is_remote(folder):
        return str(folder)
    status = os.stat(folder)
    return [status.st_dev, status.st_ino]


def _alive(lease: dict[str, Any], folder: epath.Path) -> bool | None:
    """Whether the holder runs, and in this very folder. None if that cannot be seen from here."""
    if lease["machine"] != _machine():
        return None
    if lease.get("folder") not in (None, _inode(folder)):
        return None  # A copy, or the same folder through another mount.
    try:
        process = psutil.Process(lease["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() == lease["started"]
    except psutil.NoSuchProcess:
        return False


def is_held(folder: epath.Path) -> bool:
    """A quick answer, for a report. Where the holder cannot be seen, it relies on the clocks."""
    if not (lease := read_lease(folder)):
        return False
    if (alive := _alive(lease, folder)) is not None:
        return alive
    with suppress(FileNotFoundError):
        return time.time() - (lease.get("time") or (folder / NAME).stat().mtime) < EXPIRE + _CLOCK_SKEW
    return False


def _wait_until_free(folder: epath.Path) -> None:
    first, deadline = read_lease(folder), time.monotonic() + EXPIRE
    if first and _alive(first, folder) is None:
        say(f"Waiting up to {EXPIRE:.0f} s to see whether another job still uses {folder}")
    while (lease := read_lease(folder)) and (alive := _alive(lease, folder)) is not False:
        expired = time.monotonic() > deadline
        if lease != first or (expired and alive):
            holder = f"process {lease['pid']} on {lease['machine'].split()[0]}"
            raise UserError(f"{folder} is in use by {holder}. Stop that job, or choose another --run-dir")
        if expired:
            return
        time.sleep(0.25)


class Lease:
    """Holds `folder` while it is entered. `on_lost` gets a message, on any thread, and must stop the job."""

    def __init__(self, folder: epath.Path, on_lost: Callable[[str], None]) -> None:
        self._folder, self._on_lost, self._id = folder, on_lost, uuid.uuid4().hex
        self._beats, self._done = count(), threading.Event()
        self._thread = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "Lease":
        self._folder.mkdir(parents=True, exist_ok=True)
        _wait_until_free(self._folder)
        self._write()
        time.sleep(1 if is_remote(self._folder) else 0.1)  # Of two jobs that start at once, the later writer wins.
        if not self._is_ours():
            raise UserError(f"{self._folder} is in use by a job that has just started. Choose another --run-dir")
        self._thread.start()
        return self

    def confirm(self) -> None:
        """It calls `on_lost` unless the folder is still this job's, and raises if it cannot tell."""
        if not self._is_ours():
            self._done.set()
            self._on_lost(f"another job has taken over {self._folder}")

    def _is_ours(self) -> bool:
        if lease := read_lease(self._folder):
            return lease["id"] == self._id
        # Someone has deleted the file. If the lease had expired by then, that may be a job that came and went.
        return time.time() - self._renewed < EXPIRE

    def _write(self) -> None:
        now = time.time()
        holder = {"machine": _machine(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        lease = {"id": self._id, **holder, "folder": _inode(self._folder), "beat": next(self._beats), "time": now}
        write_whole(self._folder / NAME, json.dumps(lease))
        self._renewed = now

    def _renew(self) -> None:
        failing = False
        while not self._done.wait(RENEW):
            try:
                self.confirm()
                if not self._done.is_set():
                    self._write()
                failing = False
            except Exception as error:  # A bucket's client has errors of its own.
                if not failing:
                    say(f"Could not renew {self._folder / NAME}, and will keep trying: {error}")
                failing = True

    def __exit__(self, *_: Any) -> None:
        self._done.set()
        self._thread.join(RENEW)
        with suppress(Exception):  # A lease that is left behind only expires.
            if not self._thread.is_alive() and self._is_ours():
                (self._folder / NAME).unlink(missing_ok=True)
