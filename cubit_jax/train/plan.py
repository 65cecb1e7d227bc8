"""What a run will need, worked out from its shapes with no hardware."""

import math
from dataclasses import dataclass

from cubit_jax.config.presets import nearest
from cubit_jax.config.schema import Config
from cubit_jax.data.corpus import corpus_tokenizer
from cubit_jax.ops.devices import DATASHEETS
from cubit_jax.parallel.mesh import imagined_mesh
from cubit_jax.train.memory import available
from cubit_jax.train.step import Trainer
from cubit_jax.train.strategy import footprint
from cubit_jax.util.errors import UserError


@dataclass(frozen=True)
class Plan:
    """Memory is in bytes a device."""

    parameters: int
    flops_per_token: int
    tokens: int
    mesh: dict[str, int]
    implementation: str
    micro_batches: int
    remat: str
    unroll: bool
    gather_once: bool
    state: int  # Weights and optimizer.
    gradients: int
    activations: int  # Kept for the backward pass.
    workspace: int  # An estimate: one layer's intermediates, or the loss's.
    memory: int
    capacity: float
    available: float  # What JAX may allocate of it.
    peak_flops: float
    utilisation: float
    tokens_per_second: float
    hours: float


def plan(config: Config, devices: int, kind: str, utilisation: float) -> Plan:
    if kind not in DATASHEETS:
        raise UserError(f"unknown device {kind}; {nearest(kind, DATASHEETS)}")
    if not 0 < utilisation <= 1:
        raise UserError(f"the utilisation is a fraction of the peak, such as 0.35, not {utilisation}")
    device, tpu = DATASHEETS[kind], kind.startswith("tpu")
    mesh = imagined_mesh(
        config, devices, 1 if tpu else math.ceil(devices / 8), "tpu" if tpu else "gpu", device.reported
    )
    config = config.for_vocabulary(config.model.vocab_size or corpus_tokenizer(config.data).vocab_size)
    trainer, length = Trainer(config, mesh, eot=0), config.data.seq_len
    model, step_tokens = trainer.model, config.data.batch_size * length
    needed = footprint(config, model, trainer.shapes, mesh, trainer.strategy)
    flops, tokens = model.flops_per_token(length), step_tokens * config.train.steps
    rate = utilisation * device.flops * devices / flops
    return Plan(
        parameters=model.parameter_count(),
        flops_per_token=flops,
        tokens=tokens,
        mesh=dict(mesh.shape),
        implementation=trainer.implementation,
        **vars(trainer.strategy),
        **vars(needed),
        memory=needed.total,
        capacity=device.memory,
        available=available(mesh),
        peak_flops=device.flops,
        utilisation=utilisation,
        tokens_per_second=rate,
        hours=tokens / rate / 3600,
    )
