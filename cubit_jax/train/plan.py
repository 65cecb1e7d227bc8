"""What a run will need, worked out from its shapes with no hardware."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax

from cubit_jax.config import Config
from cubit_jax.data import corpus_tokenizer
from cubit_jax.errors import UserError
from cubit_jax.model import LanguageModel
from cubit_jax.ops.devices import DATASHEETS
from cubit_jax.ops.loss import CHUNK
from cubit_jax.presets import nearest
from cubit_jax.train.mesh import imagined_mesh
from cubit_jax.train.step import Trainer


@dataclass(frozen=True)
class Plan:
    """Memory is in bytes a device."""

    parameters: int
    flops_per_token: int
    tokens: int
    mesh: dict[str, int]
    micro_batches: int
    state: int  # Weights and optimizer.
    gradients: int
    activations: int  # Kept for the backward pass.
    workspace: int  # An estimate: one layer's intermediates, or the loss's.
    memory: int
    capacity: float
    peak_flops: float
    utilisation: float
    tokens_per_second: float
    hours: float


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _kept_per_token(model: LanguageModel, length: int, **changes: Any) -> int:
    """What JAX saves for the backward pass, less the part that does not grow with the batch."""
    model = LanguageModel.abstract(replace(model.config, implementation="xla", **changes), model.dtype)

    def saved(model: LanguageModel, tokens: jax.Array) -> Any:
        return jax.vjp(lambda model: model.hidden(tokens, model.segments(tokens, 0))[0], model)[1]

    trees = (jax.eval_shape(saved, model, jax.ShapeDtypeStruct((rows, length), "int32")) for rows in (1, 2))
    one, two = (sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) for tree in trees)
    return (two - one) // length


def plan(config: Config, devices: int, kind: str, utilisation: float) -> Plan:
    if kind not in DATASHEETS:
        raise UserError(f"unknown device {kind}; {nearest(kind, DATASHEETS)}")
    if not 0 < utilisation <= 1:
        raise UserError(f"the utilisation is a fraction of the peak, such as 0.35, not {utilisation}")
    device, tpu = DATASHEETS[kind], kind.startswith("tpu")
    mesh = imagined_mesh(
        config, devices, 1 if tpu else math.ceil(devices / 8), "tpu" if tpu else "cuda", device.reported
    )
    config = config.for_vocabulary(config.model.vocab_size or corpus_tokenizer(config.data).vocab_size)
    trainer, length = Trainer(config, mesh, eot=0), config.data.seq_len
    model, step_tokens = trainer.model, config.data.batch_size * length
    held = step_tokens // trainer.micro_batches // devices  # Tokens whose activations one device holds.
    whole_width = 2 * model.dtype.itemsize * config.model.width  # Tensor parallelism does not split the residuals.
    kept = _kept_per_token(model, length) + (mesh.shape["tensor"] - 1) * whole_width * config.model.layers // 2
    layer = _kept_per_token(model, length, layers=1, remat="none") * held
    loss = (config.model.vocab_size or 0) * (10 * config.model.width + 6 * min(held, CHUNK["accelerator"]))
    memory = {
        "state": _bytes(trainer.shapes),
        "gradients": _bytes(trainer.shapes.params) * min(trainer.micro_batches, 2),
        "activations": kept * held,
        "workspace": max(layer, loss),
    }
    flops, tokens = model.flops_per_token(length), step_tokens * config.train.steps
    rate = utilisation * device.flops * devices / flops
    return Plan(
        parameters=model.parameter_count(),
        flops_per_token=flops,
        tokens=tokens,
        mesh=dict(mesh.shape),
        micro_batches=trainer.micro_batches,
        **memory,
        memory=sum(memory.values()),
        capacity=device.memory,
        peak_flops=device.flops,
        utilisation=utilisation,
        tokens_per_second=rate,
        hours=tokens / rate / 3600,
    )
