"""The training state, and the one compiled program that advances it."""

from dataclasses import replace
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
from cubit_jax.config.schema import Config
from cubit_jax.model.language_model import LanguageModel, Params, unmarked
from cubit_jax.ops import choice
from cubit_jax.ops.api import cutting
from cubit_jax.ops.backends import Case
from cubit_jax.ops.devices import compute_dtype, target
from cubit_jax.parallel.cluster import say
from cubit_jax.parallel.mesh import AXES, AnyMesh, row_sharding
from cubit_jax.parallel.sharding import SHARDED, place_like, place_weights
from cubit_jax.train import accumulate, memory, strategy
from cubit_jax.train.optimizer import Custom, optimizer, schedule
from cubit_jax.util.errors import UserError

_O1 = 19  # XLA's level that overlaps collectives with compute.


class State(NamedTuple):
    params: Params
    optimizer: Any
    step: Array  # Steps taken.
    skipped: Array  # How many of the latest steps, in a row, were not finite.


def compiler_options(platform: str) -> dict[str, Any]:
    if platform == "cpu":  # LLVM's higher levels take half as long again to compile, and the step runs no faster.
        return {"xla_backend_optimization_level": 1, "xla_cpu_prefer_vector_width": 512}
    if platform == "gpu" and jax.config.values["jax_optimization_level"] == "UNKNOWN":
        return {"optimization_level": _O1}
    return {}


class Trainer:
    """The programs for one config on one mesh, which need not have real devices."""

    def __init__(self, config: Config, mesh: AnyMesh, eot: int, custom: Custom | None = None) -> None:
        self.config, self.mesh, self.eot, self.custom = config, mesh, eot, custom or Custom()
        with self._tracing():
            self.model = LanguageModel.abstract(config.model, compute_dtype(config.train.dtype), SHARDED)
        self.optimizer = self.custom.optimizer or optimizer(config.optimizer, self.model.roles())
        self.rate = self.custom.schedule  # A caller's optimizer has a rate of its own, unless a schedule comes with it.
        if not (self.custom.optimizer or self.custom.schedule):
            self.rate = schedule(config.optimizer, config.train.steps)
        self._jit = partial(jax.jit, compiler_options=compiler_options(target(mesh.abstract_mesh).platform))
        length, packed = config.data.seq_len, config.model.mask_documents
        self.cases = []
        for call in dict.fromkeys(self.model.calls()):
            window = cutting(call.window, length)
            self.cases.append(Case(call.kind, call.dtype, call.key_dim, length, packed or bool(window), window))
        try:
            self.implementation = choice.describe(config.model.implementation, self.cases, mesh.abstract_mesh)
        except ValueError as error:
            raise UserError(f"model.implementation: {error}") from None
        self.shapes: State = place_like(
            jax.eval_shape(self._start, self.model.params()), place_weights(self.model, mesh), mesh
        )
        self.shardings: State = jax.tree.map(lambda x: x.sharding, self.shapes)
        self.per_device = NamedSharding(mesh, P(AXES))
        self.strategy = strategy.choose(config, self.model, self.shapes, mesh)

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
        tuned = replace(self.config.model, remat=self.strategy.remat, unroll=self.strategy.unroll)
        model = LanguageModel.abstract(tuned, self.model.dtype, SHARDED).with_params(params)
        inputs = unmarked(tokens[:, :-1])
        hidden, largest = model.hidden(inputs, model.segments(inputs, self.eot))
        total = ops.cross_entropy(hidden, model.table, tokens[:, 1:])
        return total / (self.config.data.batch_size * self.config.data.seq_len), largest

    def gradients(self, params: Params, tokens: Array) -> tuple[Array, Array, Params]:
        """The loss, the largest |U| and the gradients, over all micro-batches."""
        specs = jax.tree.map(lambda sharding: sharding.spec, self.shardings.params)
        loss, largest, grads = accumulate.gradients(self.loss, params, tokens, specs, self.strategy, self.model)
        loss, grads = optax.tree.scale(self._per_answer(tokens), (loss, grads))
        return loss, largest, grads

    def _per_answer(self, tokens: Array) -> Array | int:
        """What turns a mean over all of a batch's targets into one over those that are scored."""
        return 1 / jnp.mean(tokens[:, 1:] >= 0) if self.config.data.probe else 1

    def _step(self, state: State, tokens: Array, requests: Array) -> tuple[State, dict[str, Array], Array]:
        loss, largest, grads = self.gradients(state.params, tokens)
        norm, rate = optax.tree.norm(grads), jnp.asarray(self.rate(state.step + 1)) if self.rate else 1
        extras = {
            "value": loss,
            "grad": grads,
            "value_fn": lambda params: self.loss(params, tokens)[0] * self._per_answer(tokens),
        }
        update = optax.with_extra_args_support(self.optimizer).update
        updates, moments = update(grads, state.optimizer, state.params, **extras)
        new = optax.tree.add_scale(state.params, rate, updates), moments
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        params, moments = jax.tree.map(partial(jnp.where, finite), new, state[:2])
        skipped = jnp.where(finite, 0, state.skipped + 1)
        metrics = {"loss": loss, "grad_norm": norm, "skipped": skipped, "u_max": largest}
        if self.rate:
            metrics["learning_rate"] = rate
        for name, values in self.model.with_params(params).health().items():
            metrics |= {f"{name}_min": values.min(), f"{name}_max": values.max()}
        return State(params, moments, state.step + 1, skipped), metrics, requests.max(0)

    def lower(self, platform: str | None = None) -> jax.stages.Lowered:
        """The step: (state, tokens, requests) -> (state, metrics, the greatest of each request).

        `requests` has two integers a device. It is how hosts agree to stop or save, at no extra cost.
        """
        data, everywhere = self.config.data, NamedSharding(self.mesh, P())
        tokens = jax.ShapeDtypeStruct((data.batch_size, data.seq_len + 1), "int32", sharding=row_sharding(self.mesh))
        requests = jax.ShapeDtypeStruct((self.mesh.size, 2), "int32", sharding=self.per_device)
        function = partial(self._step)  # A new one, or JAX would reuse the trace of an earlier strategy.
        step = self._jit(function, donate_argnums=0, out_shardings=(self.shardings, everywhere, everywhere))
        with self._tracing():
            traced = step.trace(self.shapes, tokens, requests)
            return traced.lower(lowering_platforms=(platform,) if platform else None)

    def compile(self) -> jax.stages.Compiled:
        """The step, ready to run. If XLA needs more memory than there is, a leaner strategy is tried."""
        while True:
            compiled = self.lower().compile()
            if not memory.is_limited(self.mesh):
                return compiled
            used = memory.used_by(compiled, self.mesh)
            leaner = strategy.corrected(self.config, self.model, self.shapes, self.mesh, self.strategy, used)
            if leaner == self.strategy:
                return compiled
            say(f"That step needs {used / 1e9:.1f} GB a device, which is too much. Compiling for {leaner}")
            self.strategy = leaner
