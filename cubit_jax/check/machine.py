"""Names the devices, the driver and the versions."""

import os
import platform
import shutil
import subprocess
from collections.abc import Callable
from importlib import metadata

import jax

from cubit_jax import __version__
from cubit_jax.check.parts import Result
from cubit_jax.ops import verdict
from cubit_jax.ops.backends import Case, unmet_need
from cubit_jax.ops.devices import target


def _nvidia() -> list[str]:
    """The first GPU's driver version and compute mode, if there is such a GPU."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=driver_version,compute_mode", "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return [] if answer.returncode else answer.stdout.partition("\n")[0].split(", ")


def describe(wait_for_turn: Callable[[], None]) -> Result:
    device, key, nvidia = target(), verdict.key(jax.local_devices()[0]), _nvidia()
    versions = {"cubit-jax": __version__, "python": platform.python_version(), "flax": metadata.version("flax")}
    versions |= {name: value for name, value in key.items() if name != "device"}
    versions |= {"nvidia driver": nvidia[0]} if nvidia else {}
    usual = Case("krr", "bfloat16", 64, 1024, True)
    needs = {name: unmet_need(name, usual, device) for name in ("flash", "mosaic_gpu")}
    figures = {
        "platform": device.platform,
        "kind": device.kind,
        "devices": jax.local_device_count(),
        "shareable": device.platform != "tpu" and "Exclusive_Process" not in nvidia,  # Among processes.
        "versions": versions,
        "needs": needs,
        "key": key,
    }
    lines = [f"{figures['devices']} x {device.kind}, on {platform.platform()}"]
    lines += [", ".join(f"{name} {version}" for name, version in versions.items())]
    lines += [f"{name} is left out: it needs {need}" for name, need in needs.items() if need]
    if nvidia and device.platform == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        lines += ["JAX cannot use this machine's NVIDIA GPU. Install the cuda extra, which needs driver 580 or later"]
        return Result("wrong", "\n".join(lines), figures)
    return Result("pass", "\n".join(lines), figures)
