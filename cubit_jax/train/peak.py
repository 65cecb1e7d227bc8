"""The FLOP rate that a run's utilisation is measured against."""

import time

import jax
import jax.numpy as jnp

from cubit_jax.ops.devices import target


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
    device = target()
    if device.platform == "cpu":  # A process's CPU devices share its cores.
        return measured_flops(dtype) * jax.process_count()
    return (device.datasheet.flops if device.datasheet else measured_flops(dtype, 8192)) * jax.device_count()
