"""One back end on one case: its values and gradients against float32, again and again, and its time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from cubit_jax.check.parts import Result
from cubit_jax.check.timing import seconds
from cubit_jax.ops import trial
from cubit_jax.ops.backends import Case, unmet_need
from cubit_jax.ops.common import Kind, Operands
from cubit_jax.ops.devices import target

_REPEATS = 20
_VENDOR = {"gpu": "cuDNN's attention", "tpu": "splash attention"}


def _in_shard_map(name: str, kind: Kind, x: Operands, cotangent: jax.Array) -> trial.Results:
    """As in a caller's own `shard_map`. Splash cannot be in one that is checked."""
    checked = target().platform != "tpu"
    function = partial(trial.results, name, kind)
    return jax.shard_map(function, in_specs=P("data"), out_specs=P("data"), check_vma=checked)(x, cotangent)


@jax.jit
def _others(x: Operands, cotangent: jax.Array) -> tuple[Operands, jax.Array]:
    return x._replace(q=x.q[:, ::-1], k=x.k[:, ::-1], v=cotangent), x.v


def _attention(x: Operands, cotangent: jax.Array) -> Any:
    """The yardstick: the vendor's causal attention on whole rows, forward and backward."""
    return trial.results("flash", "attention", x._replace(start=None), cotangent)


def compare(
    wait_for_turn: Callable[[], None],
    implementation: str,
    case: Any,
    batch: int,
    heads: int,
    timed: bool,
    sharded: bool,
) -> Result:
    case = Case(**case)
    mesh = Mesh(jax.local_devices()[: 2 if sharded else 1], ("data",))
    sharding, arrays = NamedSharding(mesh, P("data")), trial.sample(case, batch, heads)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)
    vendor = _VENDOR.get(target().platform) if timed and not unmet_need("flash", case, target()) else None
    with jax.set_mesh(mesh):
        function = _in_shard_map if sharded else trial.results
        # What is timed is compiled as a run would compile it.
        program = jax.jit(partial(function, implementation, case.kind)).lower(*shapes).compile()
        exact = "xla" if batch * case.length > 8192 else "dense"
        reference = trial.compiled(trial.reference, exact, case.kind, *shapes)
        yardstick = jax.jit(_attention).lower(*shapes).compile() if vendor else None
        if timed or sharded:
            wait_for_turn()
        arrays = jax.device_put(arrays, sharding)
        first, tolerance = program(*arrays), trial.TOLERANCE[case.dtype]
        error, whose = trial.worst_error(first, reference(*arrays))
        if error > tolerance:
            return Result("wrong", f"{error:.1%} from float32, in {whose}")
        others = jax.device_put(_others(*arrays), sharding)
        for repeat in range(_REPEATS):
            program(*others)  # Other values pass through the same memory, so that a stale read shows.
            change, whose = trial.worst_error(program(*arrays), first)
            if change > (0 if implementation == "mosaic_gpu" else tolerance):  # The others may sum in any order.
                return Result("wrong", f"repeat {repeat + 1} changed {whose} by {change:.1e}: a race")
    detail, figures = f"error {error:.1e}", {"error": error}
    if timed:
        figures["seconds"] = seconds(partial(program, *arrays))
        detail += f", {1e3 * figures['seconds']:.2f} ms"
    if yardstick:
        figures["attention_seconds"] = seconds(partial(yardstick, *arrays))
        detail += f", {figures['seconds'] / figures['attention_seconds']:.2f} x {vendor}"
    return Result("pass", detail, figures)
