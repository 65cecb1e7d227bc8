"""What is checked on each kind of machine, most valuable first."""

from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any, Literal, get_args

from cubit_jax.ops.backends import Case
from cubit_jax.ops.common import Kind

Status = Literal["pass", "wrong", "crashed", "timed out"]

_MIXERS = "cubit", "attention", "deltaformer"
_TOKENS = 32_768
_HEADS = {64: 12, 128: 16}  # By head size, as in the 125M and 1.3B presets.
_FULL_SIZE = (64, 1024, True), (128, 2048, True), (64, 8192, True), (64, 1024, False)  # Head size, length, packed.


@dataclass(frozen=True)
class Part:
    """One process, and one row of the report."""

    name: str
    function: str  # MODULE.NAME. It is called with `wait_for_turn` and `arguments`, and returns a `Result`.
    arguments: dict[str, Any] = field(default_factory=dict)
    all_devices: bool = False
    patience: int = 1  # In time limits.


@dataclass(frozen=True)
class Result:
    status: Status
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)


def _kernel(name: str, case: Case, batch: int, heads: int, timed: bool = False, sharded: bool = False) -> Part:
    words = [name, case.kind, f"{batch}x{case.length}x{heads}x{case.dim}", "packed" if case.packed else "whole"]
    arguments = {"implementation": name, "case": asdict(case), "batch": batch, "heads": heads}
    arguments |= {"timed": timed, "sharded": sharded}
    return Part(
        " ".join(words + ["shard_map"] * sharded), "cubit_jax.check.kernels.compare", arguments, all_devices=sharded
    )


def _training(width: int, length: int) -> list[Part]:
    sizes = {"width": width, "length": length}
    return [Part(f"train {mixer}", "cubit_jax.check.steps.learn", {"mixer": mixer, **sizes}) for mixer in _MIXERS]


def _speed(preset: str, mixer: str, implementation: str) -> Part:
    arguments = {"preset": preset, "mixer": mixer, "implementation": implementation}
    return Part(
        f"step {preset} {mixer} {implementation}",
        "cubit_jax.check.steps.speed",
        arguments,
        all_devices=True,
        patience=3,
    )


def _on_cpu() -> list[Part]:
    """The short form. Here `flash` has a stand-in for its kernel, and `mosaic_gpu` is too slow."""
    parts = _training(width=64, length=64)
    parts += [_kernel("flash", Case(kind, "bfloat16", 64, 300, True), 2, 2) for kind in get_args(Kind)]
    parts += [_kernel("xla", Case("krr", "float32", 128, 300, False), 2, 2, sharded=True)]
    parts += [_kernel("xla", Case("krr", "float32", 64, 1024, True), 1, 4, timed=True)]
    return [*parts, _speed("demo", "cubit", "xla")]


def _on_accelerator(kernels: list[str]) -> list[Part]:
    """`kernels` are those of `flash` and `mosaic_gpu` that it can run."""
    kinds: tuple[Kind, ...] = "krr", "attention", "delta"
    parts = _training(width=256, length=512)
    for dim, packed, sharded in (64, True, False), (128, False, False), (128, True, True):
        for name, kind in product(kernels if sharded else [*kernels, "xla"], kinds):
            parts.append(_kernel(name, Case(kind, "bfloat16", dim, 700, packed), 4, 2, sharded=sharded))
    for (dim, length, packed), kind, name in product(_FULL_SIZE, kinds, kernels):
        case = Case(kind, "bfloat16", dim, length, packed)
        parts.append(_kernel(name, case, _TOKENS // length, _HEADS[dim], timed=True))
    parts.append(_kernel("xla", Case("krr", "bfloat16", 64, 1024, True), _TOKENS // 1024, _HEADS[64], timed=True))
    names = kernels or ["xla"]
    return [*parts, *(_speed("125m", "cubit", name) for name in names), _speed("125m", "attention", names[0])]


def for_mixer(name: str, overrides: list[str]) -> list[Part]:
    words = [*overrides, f"model.mixer={name}"]
    return [
        Part(f"{name} {test}", "cubit_jax.check.mixer.check", {"test": test, "overrides": words})
        for test in ("future", "documents", "decoding", "gradients", "sharding")
    ]


def plan(machine: dict[str, Any]) -> list[Part]:
    """`machine` is from `machine.describe`."""
    kernels = [name for name, need in machine["needs"].items() if need is None]
    parts = _on_cpu() if machine["platform"] == "cpu" else _on_accelerator(kernels)
    if machine["devices"] > 1:
        parts.append(Part("collectives", "cubit_jax.check.collectives.measure", all_devices=True))
    return parts
