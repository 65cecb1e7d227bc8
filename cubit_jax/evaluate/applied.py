"""Scores a model under a window or a RoPE scaling that it was not trained with."""

from typing import Any

from cubit_jax.config.presets import parse_yaml
from cubit_jax.config.schema import validate
from cubit_jax.run.weights import Trained
from cubit_jax.util.errors import UserError


def apply(trained: Trained, window: str | None, rope_scaling: str | None) -> tuple[Trained, dict[str, Any]]:
    """The model under these options of `cubit eval`, and the keys of its config that they change."""
    before = trained.config.model_dump(mode="json")["model"]
    keys = before.copy()
    if window is not None:
        keys["window"] = parse_yaml(f"[{window.strip('[]')}]", "--window")
    if rope_scaling is not None:
        own = trained.config.model.rope_scaling
        length = (own and own.original_max_position_embeddings) or trained.config.data.seq_len
        keys["rope_scaling"] = _scaling(rope_scaling, length)
    wanted = validate({"model": keys})
    changes = {key: x for key, x in wanted.model_dump(mode="json")["model"].items() if x != before[key]}
    if not changes:
        return trained, {}
    model = trained.model.changed(window=wanted.model.window, rope_scaling=wanted.model.rope_scaling)
    return trained._replace(model=model, config=trained.config.model_copy(update={"model": model.config})), changes


def _scaling(text: str, length: int) -> Any:
    """From TYPE:FACTOR, or a mapping as for model.rope_scaling. By default it stretches `length`."""
    kind, colon, factor = text.partition(":")
    short = colon and not text.startswith("{")
    given = parse_yaml(f"{{type: {kind}, factor: {factor}}}" if short else text, "--rope-scaling")
    if not isinstance(given, dict | None):
        raise UserError(f"--rope-scaling is TYPE:FACTOR, as in linear:2, yarn:4 or llama3:8, not {text!r}")
    return given and {"original_max_position_embeddings": length} | given
