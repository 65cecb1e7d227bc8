"""Opens a trained model, from a run folder or an export."""

import os
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

import jax
from etils import epath
from jax.sharding import Mesh

from cubit_jax.config.schema import Config, MeshConfig
from cubit_jax.data.tokenizer import Tokenizer
from cubit_jax.model import LanguageModel
from cubit_jax.model.mixers import find_mixer
from cubit_jax.ops.devices import compute_dtype
from cubit_jax.parallel.mesh import make_mesh
from cubit_jax.parallel.sharding import SHARDED, place_weights
from cubit_jax.run import checkpoint, exports
from cubit_jax.run.files import is_run, resolve
from cubit_jax.run.folder import Run
from cubit_jax.util.errors import DamageError, PassingError, UserError


class Trained(NamedTuple):
    model: LanguageModel
    tokenizer: Tokenizer
    config: Config
    mesh: Mesh
    step: int
    weights: str = ""  # A fingerprint, for a run's checkpoint.


def _mesh_for_reading(config: Config) -> Mesh:
    """The run's own layout where these devices allow it. Reading chooses its own batch size."""
    data = config.data.model_copy(update={"batch_size": jax.device_count() * (config.train.accumulation or 1)})
    try:
        return make_mesh(config.model_copy(update={"data": data}))
    except UserError:
        return make_mesh(config.model_copy(update={"data": data, "mesh": MeshConfig()}))


def one_device() -> Mesh:
    """For weights that are only to be written out. On the CPU, that takes no copy of them."""
    return make_mesh(Config(), jax.local_devices(backend="cpu")[:1])


def _description(folder: epath.Path) -> dict[str, Any] | None:
    """That of an export, or None for a run."""
    if is_run(folder) or not (folder / "config.json").exists():
        return None
    if not (exported := exports.description(folder)):
        raise UserError(f"{folder} is neither a run folder nor an export. `cubit import` reads a Hugging Face model")
    return exported


def read_config(path: str | PathLike[str]) -> Config:
    exported = _description(resolve(path))
    return exports.read_config(exported) if exported else Run.open(path).config


def load(path: str | PathLike[str], step: int | None = None, mesh: Mesh | None = None) -> Trained:
    """The weights of an export, or of a run's checkpoint at `step` (by default its latest), sharded over `mesh`."""
    folder = resolve(path)
    exported, config = _description(folder), read_config(folder)
    if config.model.implementation in ("flash", "mosaic_gpu"):  # These suited the devices that it trained on.
        config = config.model_copy(update={"model": replace(config.model, implementation="auto")})
    for mixer in config.model.mixers:
        find_mixer(mixer, (exported or Run.open(folder).facts).get("plugin"))
    mesh = mesh or _mesh_for_reading(config)
    model = LanguageModel.abstract(config.model, compute_dtype(config.train.dtype), SHARDED)
    shapes = {"params": place_weights(model, mesh)}
    if step is not None and step not in (steps := [exported["step"]] if exported else checkpoint.agreed_steps(folder)):
        raise UserError(f"{folder} has no checkpoint at step {step}; it has {steps}")
    if exported:
        params, tokenizer = exports.read(folder, exported, shapes["params"])
        return Trained(model.with_params(params), tokenizer, config, mesh, exported["step"])
    found = checkpoint.read_latest(folder, shapes)[0] if step is None else _read_step(folder, step, shapes)
    model, tokenizer = model.with_params(found.parts["params"]), Run.open(folder).tokenizer()
    return Trained(model, tokenizer, config, mesh, found.step, found.weights)


def _read_step(folder: epath.Path, step: int, shapes: checkpoint.Parts) -> checkpoint.Checkpoint:
    try:
        return checkpoint.read(folder, step, shapes)
    except (DamageError, PassingError):
        if step in checkpoint.agreed_steps(folder):
            raise
    raise UserError(f"{folder} has just deleted step {step}. checkpoint.milestones keeps steps for good")


def export(path: str | PathLike[str], out: str | PathLike[str], step: int | None = None) -> Trained:
    """Write the weights at `path` to the folder `out`, which is new, empty or an earlier export."""
    folder = resolve(out)
    exports.check_free(folder)
    if os.path.realpath(folder) == os.path.realpath(resolve(path)):
        raise UserError(f"{folder} is the model being read. Choose another --out")
    trained = load(path, step)
    exports.write(folder, trained.model.params(), trained.config, trained.tokenizer, trained.step)
    return trained
