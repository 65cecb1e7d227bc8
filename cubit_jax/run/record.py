"""run.json, the record of what a run is. Only a job that holds the folder writes it, and reading it loads no JAX."""

from typing import Any

from etils import epath

from cubit_jax.config.presets import read_yaml
from cubit_jax.run.files import read_object
from cubit_jax.run.metrics import log_ends
from cubit_jax.util.errors import DamageError, UserError

VERSION = 2
_KEYS = {"corpus", "tokenizer", "parameters", "config", "ran", "checkpoint", "milestones", "changes"}


def read_facts(folder: epath.Path) -> dict[str, Any]:
    """The record, in today's version. docs/training.md lists its keys."""
    facts = read_object(folder / "run.json")
    if not {"version", "corpus", "parameters"} <= facts.keys() or not isinstance(facts["version"], int):
        if (folder / "validation.npz").exists():
            raise DamageError(f"{folder}/run.json, the run's record of itself, is missing or damaged.")
        raise UserError(f"{folder} is not a run folder: it has no run.json from cubit-jax")
    if facts["version"] > VERSION:
        raise UserError(f"{folder} was written by a newer cubit-jax: upgrade")
    try:
        facts = _from_version_1(folder, facts) if facts["version"] == 1 else facts
        if facts.keys() >= _KEYS and facts["config"]["train"]["steps"] > 0:
            return {"custom": {}} | facts
    except (LookupError, TypeError, AttributeError, FileNotFoundError):
        pass
    raise DamageError(f"{folder} has a run.json or a config.yaml that is missing or incomplete.")


def _from_version_1(folder: epath.Path, facts: dict[str, Any]) -> dict[str, Any]:
    """That kept the settings in config.yaml alone, and did not note its checkpoints."""
    config = read_yaml(folder / "config.yaml")
    if config["model"]["remat"] == "keep_products":  # The default then.
        config["model"]["remat"] = "auto"
    reached, every = log_ends(folder).step, config["checkpoint"]["every"]
    # A save has ended by the time that training goes on from the next one.
    saved = reached if reached >= config["train"]["steps"] else ((reached - 1) // every - 1) * every
    checkpoint = {"step": saved, "weights": None} if saved > 0 else None
    return {"milestones": [], "changes": []} | facts | {"config": config, "ran": {}, "checkpoint": checkpoint}
