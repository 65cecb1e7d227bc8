"""Compares a back end's values and gradients with float32, on a real device."""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from cubit_jax.ops import backends
from cubit_jax.ops.backends import Case
from cubit_jax.ops.common import Kind, Operands, wide
from cubit_jax.ops.devices import target

TOLERANCE = {"bfloat16": 2e-2, "float32": 1e-3}  # Of a norm-wise error, against float32 on the same device.
_QUICK_COMPILE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
Results = dict[str, Array]


def sample(case: Case, batch: int, heads: int, seed: int = 0) -> tuple[Operands, np.ndarray]:
    """Operands of the size that a new model has, and a cotangent.

    If packed, the first row is one document but for its ends, and the others have about four.
    """
    rng, shape = np.random.default_rng(seed), (batch, case.length, heads, case.dim)
    q, k, v, cotangent = rng.standard_normal((4, *shape), np.float32)
    q *= 4 / case.dim**0.5
    if case.kind == "krr":
        k, coef = q / np.linalg.norm(q, axis=-1, keepdims=True), rng.uniform(1e-3, 1e-1, (*shape[:3], 1))
    else:
        k, coef = k / 4, rng.uniform(-0.5, 1, (*shape[:3], 1))
    start = None
    if case.packed:
        time = np.arange(case.length, dtype=np.int32)
        begins = rng.random(shape[:2]) < 3 / case.length
        begins[0] = (time == 1) | (time == case.length - 3)
        start = np.maximum(np.maximum.accumulate(begins * time, axis=1), time + 1 - (case.window or case.length))
        start = start[..., None, None].repeat(heads, 2)
    arrays: Any = [x.astype(jnp.dtype(case.dtype)) for x in (q, k, v)] + [coef.astype(np.float32), start]
    return Operands(*arrays), cotangent.astype(jnp.dtype(case.dtype))


def results(name: str, kind: Kind, x: Operands, cotangent: Array, window: int | None = None) -> Results:
    """Back end `name`'s values, and every gradient."""
    out, pull = jax.vjp(lambda *four: backends.mix(name, kind, Operands._make((*four, x.start)), window), *x[:4])
    dq, dk, dv, dcoef = pull(cotangent)
    return {"values": out, "dq": dq, "dk": dk, "dv": dv} | ({} if kind == "attention" else {"dcoef": dcoef})


def reference(name: str, kind: Kind, x: Operands, cotangent: Array) -> Results:
    """`results` in float32."""
    q, k, v, cotangent = (a.astype(jnp.float32) for a in (x.q, x.k, x.v, cotangent))
    return results(name, kind, x._replace(q=q, k=k, v=v), cotangent)


@jax.jit
def _errors(got: Results, want: Results) -> Results:
    return jax.tree.map(lambda a, b: jnp.linalg.norm(wide(a) - b) / jnp.linalg.norm(wide(b)), got, want)


def worst_error(got: Results, want: Results) -> tuple[float, str]:
    """The largest norm-wise relative error, and whose it is. What is not finite has an infinite error."""
    errors = jax.device_get(_errors(got, want))
    return max((float(error) if np.isfinite(error) else np.inf, name) for name, error in errors.items())


def compiled(function: Any, name: str, kind: Kind, *arrays: Any) -> jax.stages.Compiled:
    """`results` or `reference`, without the tuning that takes most of a GPU's time to compile."""
    options = _QUICK_COMPILE if target().platform == "gpu" else None
    return jax.jit(partial(function, name, kind), compiler_options=options).lower(*arrays).compile()


def fault(name: str, case: Case, device: Any) -> str | None:
    """What is wrong with back end `name` on `device`, if anything is. Call it outside any trace.

    It tries a short case with the same heads and every sort of kernel call that `case` makes.
    """
    dtype = "bfloat16" if case.dtype == "bfloat16" else "float32"
    length, window = 512 if case.length <= 2048 else 2304, case.window and min(case.window, 200)
    return _fault(name, Case(case.kind, dtype, case.dim, 1024 if window else length, case.packed, window), device)


@cache
def _fault(name: str, case: Case, device: Any) -> str | None:
    arrays = sample(case, batch=2, heads=2)
    with jax.set_mesh(Mesh([device], ("trial",))):
        want = compiled(reference, "dense", case.kind, *arrays)(*arrays)
        try:
            error, whose = worst_error(
                compiled(partial(results, window=case.window), name, case.kind, *arrays)(*arrays), want
            )
        except Exception as exception:  # Kernels fail in many ways: in tracing, in compiling and on the device.
            first_line = str(exception).strip().partition("\n")[0]
            return f"it raised {type(exception).__name__}: {first_line:.300}"
    return f"it is {error:.1%} from float32, in {whose}" if error > TOLERANCE[case.dtype] else None
