"""Starts JAX's devices. JAX falls back to the CPU with a mere warning, which here is refused unless it was meant."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path

import jax

from cubit_jax.util.errors import PassingError, UserError
from cubit_jax.util.gpus import count_gpus, hidden_gpus

DEVICE_FILES = Path("/dev")
_PASSING = "DEADLINE_EXCEEDED", "UNAVAILABLE", "RESOURCE_EXHAUSTED", "ABORTED"  # A lost peer, or a device in use.
_REMEDIES = {
    "gpu": "In a checkout, pip install '.[cuda]' if nvidia-smi shows driver 580 or later, or '.[cuda12]' from 525. "
    "LD_LIBRARY_PATH must hold no other CUDA toolkit, and a container needs the driver's libraries.",
    "tpu": "In a checkout, pip install '.[tpu]', and end any other process that holds the chips.",
}
_MEAN_IT = "To use the CPU on purpose, set JAX_PLATFORMS=cpu."


def start_devices() -> None:
    with _complaints() as complaints:
        try:
            platform = jax.default_backend()
        except (RuntimeError, AssertionError) as error:  # The latter, when JAX_PLATFORMS=cuda finds no GPU.
            cause = " ".join([*complaints, str(error)]).strip() or "no device of JAX_PLATFORMS is here"
            if any(status in cause for status in _PASSING):
                raise PassingError(f"JAX cannot start its devices: {cause}") from None
            remedy = _REMEDIES["tpu" if "'tpu'" in cause else "gpu"]
            raise UserError(f"JAX cannot start its devices: {cause}\n{remedy} {_MEAN_IT}") from None
    if platform != "cpu" or (jax.config.values["jax_platforms"] or "").startswith("cpu"):
        return
    if expected := _expected(complaints):
        kind, reason = expected
        cause = _cause(kind, complaints)
        raise UserError(f"{reason}, but JAX came up on the CPU: {cause}\n{_REMEDIES[kind]} {_MEAN_IT}")


def _expected(complaints: list[str]) -> tuple[str, str] | None:
    """The kind of accelerator that this process should have, and the evidence."""
    if os.environ.get("CUBIT_CLUSTER") == "tpu":
        return "tpu", "this job is for a TPU"
    if os.environ.get("CUBIT_ACCELERATOR") == "gpu" or os.environ.get("CUBIT_LOCAL_DEVICES"):
        return "gpu", "this job is for GPUs"
    # The files are there even when nvidia-smi is absent or broken. Slurm denies a job those of others' GPUs.
    files = [path for path in DEVICE_FILES.glob("nvidia[0-9]*") if os.access(path, os.R_OK | os.W_OK)]
    if not hidden_gpus() and (files or count_gpus()):
        return "gpu", "this machine has an NVIDIA GPU"
    if any("TPU may be present" in complaint for complaint in complaints):
        return "tpu", "this machine has a TPU"
    return None


def _cause(kind: str, complaints: list[str]) -> str:
    if kind == "gpu" and hidden_gpus():
        return "CUDA_VISIBLE_DEVICES hides every GPU."
    if complaints:
        return " ".join(complaints)
    if kind == "gpu" and not any("cuda" in plugin.name for plugin in entry_points(group="jax_plugins")):
        return "its CUDA plug-in is not installed."
    return f"it finds no {kind.upper()}."


@contextmanager
def _complaints() -> Iterator[list[str]]:
    """What JAX logs as it starts: the only place where it says why a plug-in failed."""
    found: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.exc_info:
            found.append(f"its plug-in failed with: {record.exc_info[1]}")
        elif record.levelno >= logging.WARNING and not found:  # After a failure, it claims that none is installed.
            found.append(record.getMessage())
        return not record.exc_info  # A refusal quotes it, without the traceback.

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(note)
    try:
        yield found
    finally:
        logger.removeFilter(note)
