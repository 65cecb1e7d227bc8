"""Stand-in H100s, for compiling on a machine that has none. Needs `jax[cuda13]==0.11.2` and JAX_PLATFORMS=cpu.

What is compiled for them can be inspected (`as_text`, `memory_analysis`) but not run.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

KIB = 1024
_DEVICE = {
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * KIB * KIB,
    "shared_memory_per_core": 228 * KIB,
    "shared_memory_per_block_optin": 227 * KIB,
    "shared_memory_per_block": 48 * KIB,
    "registers_per_core_limit": 64 * KIB,
    "registers_per_block_limit": 64 * KIB,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{axis}": limit for axis, limit in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "dnn_version": '"9.29.0"',
}


def h100_devices(count: int = 8) -> np.ndarray:
    """Up to eight devices of one host, to build a `Mesh` from."""
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {fields} }}"
    )
    host = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x8")
    return np.array(host.devices[:count])


def compile_for_h100(function: Callable[..., Any], *args: Any) -> jax.stages.Compiled:
    """Compile for one H100. `args` need only have shapes and types."""
    mesh = Mesh(h100_devices(1), ("data",))
    whole = NamedSharding(mesh, PartitionSpec())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function).lower(*args).compile()
