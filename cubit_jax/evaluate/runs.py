"""Reads run folders for a comparison."""

from typing import Any

from cubit_jax.config import Config
from cubit_jax.train.run import Run

# These decide how a run is carried out or watched. The fingerprints in run.json stand for the data and tokenizer.
_INCIDENTAL = (
    *("mesh.", "checkpoint.", "model.remat", "model.implementation", "model.vocab_size"),
    *("train.log_every", "train.validat", "train.accumulation", "train.stall_timeout", "train.profile"),
    *("data.path", "data.tokenizer", "data.validation_tokens"),
)


def experiment(config: Config) -> dict[str, Any]:
    """The settings that decide what is learned."""
    return {key: value for key, value in config.flat().items() if not key.startswith(_INCIDENTAL)}


def is_finished(run: Run) -> bool:
    from cubit_jax.train.checkpoint import saved_steps

    return run.config.train.steps in saved_steps(run.folder)
