"""The device mesh, and how a batch lies on it.

data     splits the batch. It is outermost, so it is the axis that crosses the slow network.
fsdp     splits the batch, and the weights until a layer needs them.
context  splits time, which the mixer trades for heads, and the weights as fsdp does.
tensor   splits heads and the MLP's width.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from cubit_jax.config.schema import Config
from cubit_jax.ops.partition import BATCH_AXES
from cubit_jax.util.errors import UserError

AXES = ("data", "fsdp", "context", "tensor")
Shape = tuple[int, int, int, int]
AnyMesh = Mesh | AbstractMesh


def axes_size(mesh: AnyMesh, axes: Any) -> int:
    return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))


def row_sharding(mesh: AnyMesh) -> NamedSharding:
    return NamedSharding(mesh, P(BATCH_AXES))


def row_shards(mesh: AnyMesh) -> int:
    return axes_size(mesh, BATCH_AXES)


def local_rows(mesh: Mesh, batch: int) -> list[int]:
    """The rows of a batch that this process's devices hold."""
    parts = row_sharding(mesh).addressable_devices_indices_map((batch,)).values()
    return sorted({row for part in parts if part for row in range(batch)[part[0]]})


def _misfit(config: Config, shape: Shape, devices: int) -> str | None:
    data, fsdp, context, tensor = shape
    micro_batches = config.train.accumulation or 1
    if math.prod(shape) != devices:
        return f"the mesh's axes must multiply to the {devices} devices"
    if config.data.batch_size % (data * fsdp * micro_batches):
        return (
            f"data.batch_size ({config.data.batch_size}) must be a multiple of "
            f"mesh.data x mesh.fsdp x train.accumulation ({data * fsdp * micro_batches})"
        )
    if config.model.key_heads % (context * tensor):
        return f"mesh.tensor x mesh.context must divide the {config.model.key_heads} key/value heads"
    if config.data.seq_len % context:
        return f"mesh.context must divide data.seq_len ({config.data.seq_len})"
    return None


def mesh_shape(config: Config, devices: int, islands: int = 1) -> Shape:
    """Fill in the unset axes: FSDP within each island of fast links, and data parallelism across them."""

    def complete(data: int | None, fsdp: int | None, context: int, tensor: int) -> Shape:
        rest = max(devices // (context * tensor), 1)
        data = data or (max(rest // fsdp, 1) if fsdp else math.gcd(rest, islands))
        return data, fsdp or max(rest // data, 1), context, tensor

    shape = complete(config.mesh.data, config.mesh.fsdp, config.mesh.context, config.mesh.tensor)
    if not (problem := _misfit(config, shape, devices)):
        return shape
    for tensor in range(1, devices + 1):
        if not _misfit(config, other := complete(None, None, 1, tensor), devices):
            fits = " ".join(f"mesh.{axis}={size}" for axis, size in zip(AXES, other, strict=True))
            raise UserError(f"{problem}. This would fit: {fits}")
    unit = devices * (config.train.accumulation or 1)
    batch = unit * math.ceil(config.data.batch_size / unit)
    raise UserError(f"{problem}. This would fit: data.batch_size={batch}, with the mesh's keys unset")


def make_mesh(config: Config, devices: Any = None) -> Mesh:
    def island(device: Any) -> int:
        return device.process_index if device.platform == "cpu" else getattr(device, "slice_index", 0)

    devices = sorted(jax.devices() if devices is None else devices, key=lambda d: (island(d), d.process_index, d.id))
    islands = len(set(map(island, devices)))
    shape = mesh_shape(config, len(devices), islands)
    if devices[0].platform != "tpu" or shape[0] % islands:
        return Mesh(np.reshape(devices, shape), AXES)
    inner = shape[0] // islands, *shape[1:]  # Follow each slice's torus.
    slices = np.reshape(devices, (islands, -1)).tolist()
    parts = [mesh_utils.create_device_mesh(inner, part, allow_split_physical_axes=True) for part in slices]
    return Mesh(np.concatenate(parts), AXES)


def imagined_mesh(config: Config, devices: int, islands: int, platform: str, kind: str) -> AbstractMesh:
    """A mesh of devices that are not here, to trace and lower for."""
    shape = mesh_shape(config, devices, islands)
    return AbstractMesh(shape, AXES, (AxisType.Auto,) * len(AXES), abstract_device=AbstractDevice(kind, 1, platform))
