"""The kind of device that code is being traced for, which need not be on this machine, and its maker's figures."""

from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh


class Datasheet(NamedTuple):
    reported: str  # Part of the `device_kind` that JAX gives.
    flops: float  # Dense bfloat16, a second.
    memory: float  # Bytes.


DATASHEETS = {
    "a100": Datasheet("A100", 312e12, 80e9),
    "h100-pcie": Datasheet("H100 PCIe", 756e12, 80e9),
    "h100": Datasheet("H100 80GB", 989e12, 80e9),
    "h200": Datasheet("H200", 989e12, 141e9),
    "b200": Datasheet("B200", 2250e12, 180e9),
    "tpu-v4": Datasheet("TPU v4", 275e12, 32e9),
    "tpu-v5e": Datasheet("TPU v5 lite", 197e12, 16e9),
    "tpu-v5p": Datasheet("TPU v5", 459e12, 95e9),
    "tpu-v6e": Datasheet("TPU v6", 918e12, 32e9),
}
_CAPABILITIES = {"A100": 8.0, "H100": 9.0, "H200": 9.0, "B200": 10.0}  # For GPUs that are not here to ask.


class Target(NamedTuple):
    platform: str  # "cpu", "gpu" or "tpu".
    kind: str

    @property
    def local(self) -> Any:
        """One of this process's devices of this kind, or None if the program is for another machine."""
        return next((device for device in jax.local_devices() if device.device_kind == self.kind), None)

    @property
    def datasheet(self) -> Datasheet | None:
        return next((sheet for sheet in DATASHEETS.values() if sheet.reported in self.kind), None)

    @property
    def capability(self) -> float:
        """An NVIDIA GPU's compute capability. It is 0 for any other device."""
        if self.platform == "gpu" and self.local and "cuda" in self.local.client.platform_version.lower():
            return float(self.local.compute_capability)
        return next((capability for name, capability in _CAPABILITIES.items() if name in self.kind), 0)


def target(mesh: AbstractMesh | None = None) -> Target:
    """The devices of `mesh`, or else of the surrounding mesh, or else JAX's default device."""
    device: Any = (jax.sharding.get_abstract_mesh() if mesh is None else mesh).abstract_device
    device = device or jax.config.values["jax_default_device"]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return Target("gpu" if device.platform == "cuda" else device.platform, device.device_kind)


def compute_dtype(setting: str) -> str:
    """What `train.dtype` comes to on the devices that are being traced for."""
    if setting != "auto":
        return setting
    return "float32" if target().platform == "cpu" else "bfloat16"
