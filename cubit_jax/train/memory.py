"""How much of a device's memory a step needs, worked out from shapes, and how much it may have."""

import math
import os
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from cubit_jax.model import LanguageModel, ModelConfig
from cubit_jax.ops.devices import Target, target
from cubit_jax.ops.flash import solve as flash_solve
from cubit_jax.ops.loss import CHUNK
from cubit_jax.parallel.cluster import gather
from cubit_jax.parallel.mesh import AnyMesh

_UNKNOWN = 16e9  # For a device that has no datasheet here, and does not say.


@dataclass(frozen=True)
class Memory:
    """Bytes a device."""

    state: int  # Weights and optimizer.
    gradients: int  # And whole weights, if they are gathered once a step.
    activations: int  # Kept for the backward pass.
    workspace: int  # An estimate: one layer's intermediates, or the loss's.

    @property
    def total(self) -> int:
        return self.state + self.gradients + self.activations + self.workspace


def is_limited(mesh: AnyMesh) -> bool:
    """Whether a step is fitted to the devices' memory. A CPU's is shared with the rest of the machine."""
    return target(mesh.abstract_mesh).platform != "cpu"


def available(mesh: AnyMesh) -> float:
    """The bytes that JAX may allocate on each device. Every host of a job finds the same number."""
    device = target(mesh.abstract_mesh)
    limits = []
    if device.datasheet:
        fraction = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
        limits.append(device.datasheet.memory * (float(fraction or 0.75) if device.platform == "gpu" else 1))
    if device.local and (reported := (device.local.memory_stats() or {}).get("bytes_limit")):
        limits.append(reported)
    return float(_of_every_host(min(limits, default=_UNKNOWN), mesh).min())


def used_by(compiled: jax.stages.Compiled, mesh: AnyMesh) -> float:
    """The bytes a device that XLA has laid out for a step, whose results take its arguments' place."""
    analysis: Any = compiled.memory_analysis()
    return float(_of_every_host(analysis.argument_size_in_bytes + analysis.temp_size_in_bytes, mesh).max())


def _of_every_host(value: float, mesh: AnyMesh) -> np.ndarray:
    return gather(np.float64(value)) if mesh.size > jax.local_device_count() else np.array([value])


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


@cache
def _saved_per_token(config: ModelConfig, dtype: Any) -> int:
    """What JAX saves for the backward pass, less the part that does not grow with the batch."""
    model, length = LanguageModel.abstract(replace(config, implementation="xla"), dtype), 256

    def saved(model: LanguageModel, tokens: jax.Array) -> Any:
        return jax.vjp(lambda model: model.hidden(tokens, model.segments(tokens, 0))[0], model)[1]

    one_cpu = AbstractMesh((1,), ("any",), (AxisType.Auto,), abstract_device=AbstractDevice("cpu", 1, "cpu"))
    with jax.sharding.use_abstract_mesh(one_cpu):  # There a back end needs no trial.
        trees = [jax.eval_shape(saved, model, jax.ShapeDtypeStruct((rows, length), "int32")) for rows in (1, 2)]
    one, two = (sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) for tree in trees)
    return (two - one) // length


def _inverses_per_token(model: LanguageModel, length: int, device: Target) -> int:
    """What the solves of all the layers save on an accelerator, beyond what `xla` does. `flash` saves the most."""
    if device.platform == "cpu" or model.dtype != "bfloat16":
        return 0
    solves = [call for call in model.calls() if call.kind != "attention"]
    inverse = 4 * flash_solve.block_size(length)
    return sum(x.heads * (inverse * math.ceil(x.value_dim / x.key_dim) + 2 * x.value_dim) for x in solves)


def needed(
    model: LanguageModel, state: Any, mesh: AnyMesh, length: int, tokens: int, remat: Any, gradient_copies: float
) -> Memory:
    """For micro-batches that give each device `tokens`. `gradient_copies` counts shards of the weights' size."""
    config, inverses = model.config, _inverses_per_token(model, length, target(mesh.abstract_mesh))
    kept = _saved_per_token(replace(config, remat=remat), model.dtype) + (remat != "full") * inverses
    kept += (mesh.shape["tensor"] - 1) * model.dtype.itemsize * config.width * config.layers  # Residuals stay whole.
    alone = [replace(config, mixer=name, window=None, layers=1, remat="none") for name in config.mixers]
    solves = sum(call.kind != "attention" for call in model.calls())
    layer = max(_saved_per_token(one, model.dtype) for one in alone) + 3 * inverses // min(solves or 1, config.layers)
    loss = (config.vocab_size or 0) * (10 * config.width + 6 * min(tokens, CHUNK["accelerator"]))
    return Memory(_bytes(state), int(_bytes(state.params) * gradient_copies), kept * tokens, max(layer * tokens, loss))
