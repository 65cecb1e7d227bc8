"""How a step spends memory and compile time to be fast. No choice here changes its result beyond rounding."""

from dataclasses import dataclass, replace
from typing import Any

from cubit_jax.config.schema import Config
from cubit_jax.model import LanguageModel
from cubit_jax.ops.devices import target
from cubit_jax.ops.flash.solve import block_size
from cubit_jax.parallel.mesh import AnyMesh, row_shards
from cubit_jax.train import memory

_USABLE = 0.9  # Of the memory. The rest allows for the estimate's error, and for fragmentation.
_CPU_TOKENS = 4096  # More at once only fall out of the cache.
_FEWEST_TOKENS, _MOST_TOKENS = 4096, 2**18  # A micro-batch that keeps an accelerator busy, and one past all gain.
_UNROLL_FROM_STEPS = 2000  # A shorter run saves less time than it spends compiling.
_UNROLL_TO_BLOCKS = 400  # Of a solve, over all layers. Each adds launches to compile.


@dataclass(frozen=True)
class Strategy:
    remat: Any
    micro_batches: int
    unroll: bool  # The layers are compiled one by one, which spares copying what they save into a stack and out.
    gather_once: bool = False  # FSDP gathers the weights and reduces the gradients once, not for each micro-batch.

    def __str__(self) -> str:
        extras = ", layers unrolled" * self.unroll + ", weights gathered once a step" * self.gather_once
        return f"{self.micro_batches} micro-batch(es), remat {self.remat}{extras}"


def _tokens(config: Config, mesh: AnyMesh, micro_batches: int) -> int:
    """Those of one micro-batch that a device computes on."""
    rows = config.data.batch_size // row_shards(mesh) // micro_batches
    return rows * config.data.seq_len // mesh.shape["context"]


def footprint(config: Config, model: LanguageModel, state: Any, mesh: AnyMesh, strategy: Strategy) -> memory.Memory:
    copies: float = min(strategy.micro_batches, 2)
    if strategy.gather_once:
        copies = (copies + model.dtype.itemsize / 4) * mesh.shape["fsdp"]
    tokens = _tokens(config, mesh, strategy.micro_batches) // mesh.shape["tensor"]
    return memory.needed(model, state, mesh, config.data.seq_len, tokens, strategy.remat, copies)


def _unrolls(config: Config, model: LanguageModel, platform: str) -> bool:
    if config.model.unroll is not None:
        return config.model.unroll
    length, solves = config.data.seq_len, sum(call.kind != "attention" for call in model.calls())
    blocks = max(solves * length / block_size(length), config.model.layers)
    return platform == "gpu" and config.train.steps >= _UNROLL_FROM_STEPS and blocks <= _UNROLL_TO_BLOCKS


def choose(config: Config, model: LanguageModel, state: Any, mesh: AnyMesh, usable: float = _USABLE) -> Strategy:
    """Fill in what the config leaves open: the least recomputation that fits, in the fewest micro-batches."""
    platform, rows = target(mesh.abstract_mesh).platform, config.data.batch_size // row_shards(mesh)
    unroll, free_remat = _unrolls(config, model, platform), config.model.remat == "auto"
    remats = ["keep_products", "keep_sweeps", "full"] if free_remat else [config.model.remat]
    most = _CPU_TOKENS if platform == "cpu" else _MOST_TOKENS
    counts = [n for n in range(1, rows + 1) if rows % n == 0 and (_tokens(config, mesh, n) <= most or n == rows)]
    counts = [config.train.accumulation] if config.train.accumulation else counts
    if platform == "cpu":
        return Strategy(remats[0], counts[0], unroll)

    budget = usable * memory.available(mesh)

    def fits(strategy: Strategy) -> bool:
        return footprint(config, model, state, mesh, strategy).total <= budget

    busy = [n for n in counts if _tokens(config, mesh, n) >= _FEWEST_TOKENS]
    options = [Strategy(remat, n, unroll) for group in (busy, counts) for remat in remats for n in group]
    best = next(filter(fits, options), options[-1])
    if best.micro_batches > 1 and mesh.shape["fsdp"] > 1 and fits(gathered := replace(best, gather_once=True)):
        best = gathered
    # In a scan, stacking everything that a layer computes would cost more than recomputing it.
    if free_remat and unroll and fits(whole := replace(best, remat="none")):
        best = whole
    return best


def corrected(
    config: Config, model: LanguageModel, state: Any, mesh: AnyMesh, tried: Strategy, used: float
) -> Strategy:
    """`tried`, if the `used` bytes that XLA gave it fit. If not, choose again, allowing for the estimate's error."""
    if used <= memory.available(mesh):
        return tried
    estimate = footprint(config, model, state, mesh, tried).total
    return choose(config, model, state, mesh, _USABLE * min(estimate / used, 1))
