"""Opens a trained model."""

from os import PathLike
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from cubit_jax.config import Config, MeshConfig
from cubit_jax.data import Tokenizer
from cubit_jax.errors import UserError
from cubit_jax.model import LanguageModel
from cubit_jax.train import checkpoint
from cubit_jax.train.mesh import make_mesh, place
from cubit_jax.train.run import Run
from cubit_jax.train.step import compute_dtype


class Trained(NamedTuple):
    model: LanguageModel
    tokenizer: Tokenizer
    config: Config
    mesh: Mesh
    step: int


def _mesh_for_reading(config: Config) -> Mesh:
    """The run's own layout where these devices allow it. Reading chooses its own batch size."""
    data = config.data.model_copy(update={"batch_size": jax.device_count() * (config.train.accumulation or 1)})
    try:
        return make_mesh(config.model_copy(update={"data": data}))
    except UserError:
        return make_mesh(config.model_copy(update={"data": data, "mesh": MeshConfig()}))


def load(path: str | PathLike[str], step: int | None = None, mesh: Mesh | None = None) -> Trained:
    """The weights of a run's checkpoint at `step`, by default its latest, sharded over `mesh`."""
    run = Run.open(path)
    mesh = mesh or _mesh_for_reading(run.config)
    model = LanguageModel.abstract(run.config.model, compute_dtype(run.config))
    shapes = {"params": place(model.params(), mesh)}
    if step is None:
        step, parts, _ = checkpoint.read_latest(run.folder, shapes)
    elif step in (steps := checkpoint.saved_steps(run.folder)):
        parts, _ = checkpoint.read(run.folder, step, shapes)
    else:
        raise UserError(f"{run.folder} has no checkpoint at step {step}; it has {steps}")
    return Trained(model.with_params(parts["params"]), run.tokenizer(), run.config, mesh, step)
