"""The collectives that FSDP uses, among this machine's devices: their results, and their bandwidth."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from cubit_jax.check.parts import Result
from cubit_jax.check.timing import seconds
from cubit_jax.ops.partition import on_cpu


def measure(wait_for_turn: Callable[[], None]) -> Result:
    """Bus bandwidth, as NCCL's own tests define it: the bytes that each device sends, a second."""
    mesh = Mesh(jax.local_devices(), ("all",))
    count, shard = mesh.size, (2**20 if on_cpu() else 2**26) // mesh.size
    ranks = np.arange(count, dtype=np.float32)
    # Each device starts with its rank in every element. Then: the function, its input's size, the sum that it leaves.
    cases = {
        "all-gather": (partial(lax.all_gather, axis_name="all", tiled=True), shard, count * ranks.sum()),
        "reduce-scatter": (partial(lax.psum_scatter, axis_name="all", tiled=True), count * shard, count * ranks.sum()),
        "all-reduce": (partial(lax.psum, axis_name="all"), count * shard, count**2 * ranks.sum()),
    }
    wait_for_turn()
    rates = {}
    for name, (function, size, expected) in cases.items():
        x = jax.jit(partial(jnp.repeat, ranks, size), out_shardings=NamedSharding(mesh, P("all")))()
        program = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("all"), out_specs=P("all"), check_vma=False))
        if not np.allclose(program(x).reshape(-1, shard).sum(0), expected):
            return Result("wrong", f"{name} gave wrong values")
        sent = 4 * shard * (count - 1) * (2 if name == "all-reduce" else 1)
        rates[name] = sent / seconds(partial(program, x))
    return Result("pass", ", ".join(f"{name} {rate / 1e9:.1f} GB/s" for name, rate in rates.items()), rates)
