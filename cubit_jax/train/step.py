"""The training state, and the one compiled program that advances it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from cubit_jax import ops
from cubit_jax.config import Config
from cubit_jax.errors import UserError
from cubit_jax.model.language_model import LanguageModel, Params
from cubit_jax.ops import choice
from cubit_jax.ops.backends import Case
from cubit_jax.ops.partition import on_cpu
from cubit_jax.train.mesh import AXES, AnyMesh, place, row_sharding, row_shards, safe_tokens
from cubit_jax.train.optimizer import optimizer, schedule


class State(NamedTuple):
    params: Params
    optimizer: Any
    step: Array  # Steps taken.
    skipped: Array  # How many of the latest steps, in a row, were not finite.


def compute_dtype(config: Config) -> str:
    return config.train.dtype if config.train.dtype != "auto" else "float32" if on_cpu() else "bfloat16"


def micro_batches(config: Config, mesh: AnyMesh) -> int:
    """`train.accumulation`, or the fewest micro-batches that keep a device to a safe number of tokens."""
    rows = config.data.batch_size // row_shards(mesh)
    tokens, most = rows * config.data.seq_len // mesh.shape["context"], safe_tokens()
    fewest = next((n for n in range(1, rows) if rows % n == 0 and tokens <= n * most), rows)
    return config.train.accumulation or fewest


class Trainer:
    """The programs for one config on one mesh, which need not have real devices."""

    def __init__(self, config: Config, mesh: AnyMesh, eot: int) -> None:
        self.config, self.mesh, self.eot = config, mesh, eot
        self.optimizer, self.rate = optimizer(config.optimizer), schedule(config.optimizer, config.train.steps)
        with self._tracing():
            self.model = LanguageModel.abstract(config.model, compute_dtype(config))
            self.micro_batches = micro_batches(config, mesh)
            # On a CPU, LLVM's higher levels take half as long again to compile, and the step runs no faster.
            self._jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1} if on_cpu() else None)
        heads = self.model.dtype.name, config.model.head_dim, config.data.seq_len, config.model.mask_documents
        self.cases = [Case(kind, *heads) for kind in self.model.blocks.mixer.kinds]
        try:
            self.implementation = choice.describe(config.model.implementation, self.cases, mesh.abstract_mesh)
        except ValueError as error:
            raise UserError(f"model.implementation: {error}") from None
        self.shapes: State = place(jax.eval_shape(self._start, self.model.params()), mesh)
        self.shardings: State = jax.tree.map(lambda x: x.sharding, self.shapes)
        self.per_device = NamedSharding(mesh, P(AXES))

    def _tracing(self) -> Any:
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)

    def _start(self, params: Params) -> State:
        return State(params, self.optimizer.init(params), jnp.int32(0), jnp.int32(0))

    def initial_state(self, params: Params | None = None) -> State:
        """Made already sharded, from the seed or from given weights."""

        def fresh(seed: Array) -> State:
            return self._start(LanguageModel(self.config.model, rngs=nnx.Rngs(jax.random.key(seed))).params())

        if params is None:
            return self._jit(fresh, out_shardings=self.shardings)(np.uint32(self.config.train.seed))
        return self._jit(self._start, out_shardings=self.shardings, donate_argnums=0)(params)

    def loss(self, params: Params, tokens: Array) -> tuple[Array, Array]:
        """These rows' share of the whole batch's mean loss, and the largest |U|."""
        model, inputs = self.model.with_params(params), tokens[:, :-1]
        hidden, largest = model.hidden(inputs, model.segments(inputs, self.eot))
        total = ops.cross_entropy(hidden, model.table, tokens[:, 1:])
        return total / (self.config.data.batch_size * self.config.data.seq_len), largest

    def gradients(self, params: Params, tokens: Array) -> tuple[Array, Array, Params]:
        """The loss, the largest |U| and the gradients, over all micro-batches."""

        def one(tokens: Array) -> tuple[Array, Array, Params]:
            (loss, largest), grads = jax.value_and_grad(self.loss, has_aux=True)(params, tokens)
            return loss, largest, jax.lax.with_sharding_constraint(grads, self.shardings.params)

        def add(total: Params, tokens: Array) -> tuple[Params, Array]:
            loss, largest, grads = one(tokens)
            return optax.tree.add(total, grads), jnp.stack([loss, largest])

        if self.micro_batches == 1:
            return one(tokens)
        parts = tokens.reshape(-1, self.micro_batches, tokens.shape[1]).swapaxes(0, 1)  # No row changes device.
        grads, each = jax.lax.scan(add, optax.tree.zeros_like(params), parts)
        return each[:, 0].sum(), each[:, 1].max(), grads

    def _step(self, state: State, tokens: Array, requests: Array) -> tuple[State, dict[str, Array], Array]:
        loss, largest, grads = self.gradients(state.params, tokens)
        norm, rate = optax.tree.norm(grads), self.rate(state.step + 1)
        updates, moments = self.optimizer.update(grads, state.optimizer, state.params)
        new = optax.tree.add_scale(state.params, rate, updates), moments
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        params, moments = jax.tree.map(partial(jnp.where, finite), new, state[:2])
        skipped = jnp.where(finite, 0, state.skipped + 1)
        metrics = {"loss": loss, "grad_norm": norm, "learning_rate": rate, "skipped": skipped, "u_max": largest}
        for name, values in self.model.with_params(params).blocks.mixer.health().items():
            metrics |= {f"{name}_min": values.min(), f"{name}_max": values.max()}
        return State(params, moments, state.step + 1, skipped), metrics, requests.max(0)

    def lower(self, platform: str | None = None) -> jax.stages.Lowered:
        """The step: (state, tokens, requests) -> (state, metrics, the greatest of each request).

        `requests` has two integers a device. It is how hosts agree to stop or save, at no extra cost.
        """
        data, everywhere = self.config.data, NamedSharding(self.mesh, P())
        tokens = jax.ShapeDtypeStruct((data.batch_size, data.seq_len + 1), "int32", sharding=row_sharding(self.mesh))
        requests = jax.ShapeDtypeStruct((self.mesh.size, 2), "int32", sharding=self.per_device)
        step = self._jit(self._step, donate_argnums=0, out_shardings=(self.shardings, everywhere, everywhere))
        with self._tracing():
            traced = step.trace(self.shapes, tokens, requests)
            return traced.lower(lowering_platforms=(platform,) if platform else None)
