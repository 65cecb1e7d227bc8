"""Starts JAX, alone or as one process of several."""

import os
from typing import Any

import jax

from cubit_jax.errors import UserError
from cubit_jax.paths import cache_folder

HEARTBEAT_TIMEOUT = 60


def join() -> None:
    """Join the job that the environment describes, if any. Nothing is probed for otherwise."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    env = os.environ
    options: dict[str, Any] = {"cluster_detection_method": "deactivate"}
    if address := env.get("CUBIT_COORDINATOR"):
        try:
            options |= {"num_processes": int(env["CUBIT_PROCESSES"]), "process_id": int(env["CUBIT_PROCESS_ID"])}
            if devices := env.get("CUBIT_LOCAL_DEVICES"):
                options["local_device_ids"] = [int(device) for device in devices.split(",")]
        except (KeyError, ValueError):
            raise UserError("CUBIT_COORDINATOR needs whole numbers in CUBIT_PROCESSES and CUBIT_PROCESS_ID") from None
        if address.startswith(("127.", "localhost:")):
            options["coordinator_bind_address"] = address
    elif env.get("CUBIT_CLUSTER") == "tpu":
        options = {}
    else:
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from `Signals`.
    jax.distributed.initialize(address, heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT, **options)
    # Collectives hang unless every process has the very same program, down to its record of source lines.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if jax.process_count() > 1 and jax.default_backend() == "cpu":  # There, only process 0 would find it in the cache.
        jax.config.update("jax_enable_compilation_cache", False)
