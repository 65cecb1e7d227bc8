"""The one place that chooses a back end. On an accelerator it takes none that has not just passed a trial there."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import get_args

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh

from cubit_jax.config.model import Implementation
from cubit_jax.ops import trial, verdict
from cubit_jax.ops.backends import Case, unmet_need
from cubit_jax.ops.devices import Target, target

_log = logging.getLogger("cubit_jax")


def choose(implementation: Implementation, case: Case, mesh: AbstractMesh) -> str:
    """The back end for `case` on the devices of `mesh`. Raises `ValueError` if the one named cannot serve.

    Every process of a mesh that spans several must call it, as every process traces that mesh's programs.
    """
    if implementation not in get_args(Implementation):
        raise ValueError(f"implementation must be one of {get_args(Implementation)}, not {implementation!r}")
    device = target(mesh)
    if implementation != "auto" and (need := unmet_need(implementation, case, device)):
        raise ValueError(f"implementation {implementation!r} needs {need}. 'auto' works everywhere.")
    if device.platform == "cpu" or implementation == "dense":
        return "xla" if implementation == "auto" else implementation
    if device.local is None:  # The program is for another machine, and nothing here can try it.
        return _candidates(implementation, case, device)[0]
    with ThreadPoolExecutor(1) as thread:  # A new thread is outside the caller's trace and mesh.
        hosts = jax.process_count() > 1 and mesh.size > jax.local_device_count()
        return thread.submit(_first_sound, implementation, case, device, hosts).result()


def _candidates(implementation: Implementation, case: Case, device: Target) -> list[str]:
    """Fastest first, but for `mosaic_gpu`, which `auto` takes only on the word of `cubit check`."""
    if implementation == "auto":
        names = ["flash", "xla"]
    elif implementation == "mosaic_gpu" and case.kind == "attention" and not case.packed:
        names = ["flash", "mosaic_gpu"]  # With no tiles to skip, this is what cuDNN is tuned for.
    else:
        names = [implementation]
    return [name for name in names if not unmet_need(name, case, device)]


@cache
def _first_sound(implementation: Implementation, case: Case, device: Target, hosts: bool) -> str:
    def everywhere(true_here: bool) -> bool:
        return bool(multihost_utils.process_allgather(np.array(true_here)).all()) if hosts else true_here

    names = _candidates(implementation, case, device)
    found = verdict.load(device.local) if implementation == "auto" else None
    if everywhere(bool(found and found.prefers_mosaic_gpu(case) and not unmet_need("mosaic_gpu", case, device))):
        names.insert(0, "mosaic_gpu")
    for name in names:
        if found and found.outcomes.get(name) == "wrong":
            fault: str | None = "`cubit check` found it wrong"
        else:
            fault = trial.fault(name, case, device.local)
        if everywhere(fault is None):
            return name
        problem = f"implementation {name!r} is unsound for {case.kind} on {device.kind}: "
        problem += fault or "it failed on another host"
        if name != names[-1]:
            _log.warning(f"{problem}. Taking {names[names.index(name) + 1]!r} instead.")
    remedy = "'dense' is the reference" if implementation == "auto" else "'auto' takes the fastest that is sound"
    raise ValueError(f"{problem}. {remedy}, and `cubit check` reports on them all.")


def describe(implementation: Implementation, cases: Sequence[Case], mesh: AbstractMesh) -> str:
    """What is chosen for a mixer's operations, as "flash" or "mosaic_gpu (attention: flash)"."""
    if not cases:
        return implementation
    first, *rest = (choose(implementation, case, mesh) for case in cases)
    others = [f" ({case.kind}: {name})" for case, name in zip(cases[1:], rest, strict=True) if name != first]
    return first + "".join(dict.fromkeys(others))


def advice(implementation: Implementation, cases: Sequence[Case], mesh: AbstractMesh) -> str | None:
    """A line for a run that `mosaic_gpu` might speed up, if `cubit check` has not been run to say."""
    device = target(mesh)
    if implementation != "auto" or device.platform != "gpu" or all(unmet_need("mosaic_gpu", x, device) for x in cases):
        return None
    if device.local is None or verdict.load(device.local):
        return None
    return "Run `cubit check` once on this GPU: if mosaic_gpu passes, runs use it, for steps estimated 25% shorter."
