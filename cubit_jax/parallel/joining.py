"""Starts JAX, alone or as one process of several."""

import os
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

import jax

from cubit_jax.parallel.accelerator import start_devices
from cubit_jax.util.errors import BUG, PassingError, UserError, explain
from cubit_jax.util.paths import cache_folder
from cubit_jax.util.progress import say

HEARTBEAT_TIMEOUT = 60
JOIN_TIMEOUT = 1800  # Kubernetes may wait ten minutes to replace a pod, which then needs a node and the image.
LONGEST_JOIN = 3600  # JAX's coordinator gives up after this, and has no setting for it.
REMINDER = 60  # Seconds between the lines that say what a process is waiting for.


def join() -> None:
    """Join the job that the environment describes, if any. Nothing is probed for otherwise."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    options = _options()
    if options is None:
        start_devices()
        return
    timeout = _timeout()
    # gRPC would reach the peers through https_proxy. It reads this variable first, which downloads ignore.
    os.environ.setdefault("grpc_proxy", "")
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from `Signals`.
    # Collectives hang unless every process has the very same program, down to its record of source lines.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    with _exit_on_error():
        _connect(options, timeout)
        start_devices()
    if not _may_cache():
        jax.config.update("jax_enable_compilation_cache", False)


def _options() -> dict[str, Any] | None:
    """For `jax.distributed.initialize`, or None for a process on its own."""
    env = os.environ
    if not (address := env.get("CUBIT_COORDINATOR")):
        return {} if env.get("CUBIT_CLUSTER") == "tpu" else None
    if not address.rpartition(":")[2].isdecimal():
        raise UserError(f"CUBIT_COORDINATOR={address} has no port. Give process 0's HOST:PORT.")
    options: dict[str, Any] = {"coordinator_address": address, "cluster_detection_method": "deactivate"}
    try:
        options |= {"num_processes": int(env["CUBIT_PROCESSES"]), "process_id": int(env["CUBIT_PROCESS_ID"])}
        if devices := env.get("CUBIT_LOCAL_DEVICES"):
            options["local_device_ids"] = [int(device) for device in devices.split(",")]
    except (KeyError, ValueError):
        raise UserError("CUBIT_COORDINATOR needs whole numbers in CUBIT_PROCESSES and CUBIT_PROCESS_ID") from None
    if not 0 <= options["process_id"] < options["num_processes"]:
        raise UserError("CUBIT_PROCESS_ID counts from 0, and must be less than CUBIT_PROCESSES")
    if address.startswith(("127.", "localhost:")):
        options["coordinator_bind_address"] = address
    return options


def _timeout() -> int:
    text = os.environ.get("CUBIT_JOIN_TIMEOUT") or str(JOIN_TIMEOUT)
    if not text.isdecimal() or not 0 < int(text) <= LONGEST_JOIN:
        raise UserError(f"CUBIT_JOIN_TIMEOUT={text} must be a number of seconds from 1 to {LONGEST_JOIN}")
    return int(text)


def _connect(options: dict[str, Any], timeout: int) -> None:
    """Waits for every process. JAX's own wait is silent, ignores Ctrl-C and ends in an abort, so it gets a thread."""
    joined: Future[None] = Future()

    def initialize() -> None:
        try:
            jax.distributed.initialize(
                **options, heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT, initialization_timeout=timeout + 60
            )
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=initialize, daemon=True).start()
    peers = "the slice's VMs"
    if options:
        peers = f"all {options['num_processes']} processes at {options['coordinator_address']}"
    deadline = time.monotonic() + timeout
    while not wait([joined], min(REMINDER, max(deadline - time.monotonic(), 0))).done:
        if (left := deadline - time.monotonic()) <= 0:
            raise PassingError(
                f"waited {timeout} s for {peers}, and some did not join. Check that each has started and can reach "
                "process 0's port, or raise CUBIT_JOIN_TIMEOUT."
            )
        say(f"Waiting for {peers}, for up to {left:.0f} s more.")
    if not options and isinstance(joined.exception(), ValueError):
        raise UserError(
            f"JAX finds no TPU slice here ({joined.exception()}). Run on a TPU VM, with the `tpu` extra installed."
        )
    joined.result()


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """An orderly exit would wait for the other processes, which may never come."""
    try:
        yield
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        code, message = explain(error)
        try:
            if code == BUG:
                traceback.print_exc()
            say(f"cubit: {message}")
        finally:
            os._exit(code)


def _may_cache() -> bool:
    """Whether it is safe for some processes to find a compiled program in their cache, while others do not.

    Only process 0 writes the cache. On GPUs the processes that compile divide the autotuning among them all, and
    would wait for ever for the share of one that did not. On CPUs the others' keys differ, so they never find it.
    """
    return jax.process_count() == 1 or jax.default_backend() == "tpu" or "JAX_ENABLE_COMPILATION_CACHE" in os.environ
