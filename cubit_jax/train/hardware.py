"""Makers' figures for accelerators, and a measured one for any other device."""

import time
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Device(NamedTuple):
    reported: str  # Part of the `device_kind` that JAX gives.
    flops: float  # Dense bfloat16, a second.
    memory: float  # Bytes.


DEVICES = {
    "a100": Device("A100", 312e12, 80e9),
    "h100-pcie": Device("H100 PCIe", 756e12, 80e9),
    "h100": Device("H100 80GB", 989e12, 80e9),
    "h200": Device("H200", 989e12, 141e9),
    "b200": Device("B200", 2250e12, 180e9),
    "tpu-v4": Device("TPU v4", 275e12, 32e9),
    "tpu-v5e": Device("TPU v5 lite", 197e12, 16e9),
    "tpu-v5p": Device("TPU v5", 459e12, 95e9),
    "tpu-v6e": Device("TPU v6", 918e12, 32e9),
}


def measured_flops(dtype: str, size: int = 1024) -> float:
    """The best rate of a square matrix product on one local device."""
    x = jnp.ones((size, size), dtype)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        (x @ x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def peak_flops(dtype: str) -> float:
    """Of all the job's devices together."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":  # A process's CPU devices share its cores.
        return measured_flops(dtype) * jax.process_count()
    listed = next((known.flops for known in DEVICES.values() if known.reported in device.device_kind), None)
    return (listed or measured_flops(dtype, 8192)) * jax.device_count()
