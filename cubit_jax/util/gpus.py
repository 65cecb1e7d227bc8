"""This machine's NVIDIA GPUs, without asking JAX, which would take their memory."""

import os
import shutil
import subprocess


def _visible() -> int | None:
    """How many GPUs CUDA_VISIBLE_DEVICES names, if it is set. Slurm writes NoDevFiles for none."""
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return sum(name.strip() not in ("", "-1", "NoDevFiles") for name in names.split(","))


def hidden_gpus() -> bool:
    return _visible() == 0


def count_gpus() -> int:
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not shutil.which("nvidia-smi"):
        return 0
    if (visible := _visible()) is not None:
        return visible
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())
