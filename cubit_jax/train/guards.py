"""What watches over a job: its lease on the folder, the watchdog, and signals."""

from contextlib import ExitStack, closing
from typing import Any

import jax
from etils import epath

from cubit_jax.parallel import cluster
from cubit_jax.run import stops
from cubit_jax.run.lease import Lease
from cubit_jax.train.stopping import Signals
from cubit_jax.train.watchdog import Watchdog
from cubit_jax.util.errors import PassingError, UserError, explain


class Guards:
    """A guard that trips ends the process, if it `may_exit` or has peers. If not, the next call raises."""

    def __init__(self, folder: epath.Path, stall_timeout: float, may_exit: bool) -> None:
        self._folder, self._may_exit = folder, may_exit or jax.process_count() > 1
        self._watchdog, self._lease = Watchdog(stall_timeout, self._stalled), Lease(folder, self._lost)
        self._tripped: Exception | None = None
        self.signals = Signals()

    def __enter__(self) -> "Guards":
        with ExitStack() as stack:
            stack.enter_context(self._watchdog)
            if cluster.is_leader():
                stack.enter_context(self._lease)
            stack.enter_context(closing(self.signals))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: Any) -> None:
        self._watchdog.beat("closing")
        self._stack.close()

    def beat(self, activity: str | None) -> None:
        """Says what the job is about to do. None is for work that may take any time."""
        self._raise_if_tripped()
        self._watchdog.beat(activity)

    def confirm(self) -> None:
        """It comes before each write, and returns only if the folder is still this job's."""
        if cluster.is_leader():
            self._lease.confirm()
        self._raise_if_tripped()

    def note_stop(self, why: str, begun: bool = True) -> None:
        if isinstance(self._tripped, UserError):  # The folder is another job's now.
            return
        if cluster.is_leader():
            stops.note_stop(self._folder, why, begun)
        else:
            stops.note_stop(self._folder, f"process {jax.process_index()}: {why}")

    def _stalled(self, message: str) -> None:
        self.note_stop(message)
        self._watchdog.beat(None)
        self._trip(PassingError(message))

    def _lost(self, message: str) -> None:
        self._trip(UserError(message))

    def _trip(self, error: Exception) -> None:
        if self._may_exit:
            cluster.abort(str(error), explain(error).code)
        self._tripped = error

    def _raise_if_tripped(self) -> None:
        if self._tripped:
            raise self._tripped
