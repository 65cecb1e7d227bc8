"""What any mixer must do. Each function is one part, on a small model with the mixer in it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from cubit_jax.check.parts import Result
from cubit_jax.config.schema import Config, load_config
from cubit_jax.model import LanguageModel
from cubit_jax.model.decoding import decoding_error
from cubit_jax.parallel.mesh import make_mesh, row_sharding
from cubit_jax.train.step import Trainer
from cubit_jax.util.errors import UserError

_SMALL = (
    "model.layers=2 model.width=64 model.heads=4 model.vocab_size=64 data.seq_len=96 data.batch_size=4 "
    "train.dtype=float32"
)
_EOT, _TOLERANCE = 0, 1e-4


def _model(config: Config) -> LanguageModel:
    """With noise on every weight, so that one that starts at zero hides nothing."""
    start = Trainer(config, make_mesh(config, jax.local_devices()[:1]), _EOT).initial_state().params
    rng = np.random.default_rng(0)
    noisy = jax.tree.map(lambda x: (x + rng.normal(0, 0.1, x.shape)).astype(x.dtype), jax.device_get(start))
    return LanguageModel.abstract(config.model).with_params(jax.device_put(noisy))


def _tokens(config: Config, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(1, 64, (config.data.batch_size, config.data.seq_len + 1), np.int32)


@jax.jit
def _logits(model: LanguageModel, tokens: jax.Array) -> jax.Array:
    return model(tokens, model.segments(tokens, _EOT))


def _error(got: Any, wanted: Any) -> float:
    """The largest difference, as a share of the largest value."""
    return float(np.abs(np.asarray(got) - np.asarray(wanted)).max() / np.abs(wanted).max())


def _judged(error: float, what: str, fault: str, tolerance: float = _TOLERANCE) -> Result:
    if error <= tolerance:
        return Result("pass", f"{what} by {error:.0e}", {"error": error})
    return Result("wrong", f"{fault}: {what} by {error:.1e}", {"error": error})


def _split_rows(config: Config) -> np.ndarray:
    """Whether each token is at or after its row's cut. The cuts fall on and off the edges of blocks."""
    tokens = _tokens(config, 0)
    cuts = np.resize([1, 37, 64, 95], len(tokens)) % tokens.shape[1]
    return np.arange(tokens.shape[1]) >= cuts[:, None]


def future(config: Config) -> Result:
    model, later, tokens = _model(config), _split_rows(config), _tokens(config, 0)
    first, second = (np.asarray(_logits(model, x)) for x in (tokens, np.where(later, _tokens(config, 1), tokens)))
    return _judged(_error(second[~later], first[~later]), "later tokens move the logits", "it sees the future")


def documents(config: Config) -> Result:
    if not config.model.mask_documents:
        return Result("pass", "model.mask_documents is off")
    model, later, tokens = _model(config), _split_rows(config), _tokens(config, 0)
    tokens[np.arange(len(tokens)), later.argmax(1)] = _EOT
    first, second = (np.asarray(_logits(model, x)) for x in (tokens, np.where(later, tokens, _tokens(config, 1))))
    what = "an earlier document moves the logits"
    return _judged(_error(second[later], first[later]), what, "it sees another document")


def decoding(config: Config) -> Result:
    fault = "it reaches other tokens without its Context"
    return _judged(decoding_error(_model(config)), "cached logits differ from a whole pass's", fault, 1e-3)


def _gradients(config: Config, devices: list[Any], params: Any) -> dict[str, np.ndarray]:
    trainer, tokens = Trainer(config, mesh := make_mesh(config, devices), _EOT), _tokens(config, 0)
    tokens[1:, 30] = tokens[2, 31] = _EOT  # One document is a single token.
    with jax.set_mesh(mesh):
        inputs = jax.device_put((params, tokens), (trainer.shardings.params, row_sharding(mesh)))
        loss, _, grads = jax.device_get(jax.jit(trainer.gradients)(*inputs))
    named = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(grads)}
    return {"loss": loss} | named


def gradients(config: Config) -> Result:
    params = jax.device_get(_model(config).params())
    for dtype in "float32", "bfloat16":
        typed = config.model_copy(update={"train": config.train.model_copy(update={"dtype": dtype})})
        found = _gradients(typed, jax.local_devices()[:1], params)
        if bad := [name for name, x in found.items() if not np.isfinite(x).all()]:
            return Result("wrong", f"not finite in {dtype}: {', '.join(bad):.200}")
    return Result("pass", "finite in float32 and bfloat16")


def sharding(config: Config) -> Result:
    params, cpus = jax.device_get(_model(config).params()), jax.devices("cpu")
    heads = 2 if config.model.key_heads % 2 == 0 else 1
    axes = {"fsdp": 2, "context": heads, "tensor": 2 if config.model.key_heads % 4 == 0 else 1}
    spread = config.model_copy(update={"mesh": config.mesh.model_copy(update=axes)})
    got = _gradients(spread, cpus[: int(np.prod(list(axes.values())))], params)
    wanted = _gradients(config, cpus[:1], params)
    floor = 1e-3 * max(np.linalg.norm(x) for x in wanted.values())  # A gradient that is zero holds only rounding.
    error = max(np.linalg.norm(got[name] - x) / max(np.linalg.norm(x), floor) for name, x in wanted.items())
    return _judged(float(error), "sharded gradients differ", "it depends on the mesh", 1e-3)


def check(wait_for_turn: Callable[[], None], test: str, overrides: list[str]) -> Result:
    if test == "sharding":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)
    try:
        with jax.default_matmul_precision("highest"):
            return TESTS[test](load_config("default", [*_SMALL.split(), *overrides]))
    except UserError as error:
        return Result("wrong", str(error))


TESTS = {test.__name__: test for test in (future, documents, decoding, gradients, sharding)}
