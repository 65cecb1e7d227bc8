"""A run folder's description of itself, and what may change when it resumes."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any
from zipfile import BadZipFile

import numpy as np
import yaml
from etils import epath

from cubit_jax.config.effects import Effect
from cubit_jax.config.plugins import modules_of
from cubit_jax.config.schema import Config, effect_of, validate
from cubit_jax.data.tokenizer import Tokenizer, load_tokenizer
from cubit_jax.run import lease, metrics, stops
from cubit_jax.run.files import is_run, resolve, write_whole
from cubit_jax.run.record import VERSION, read_facts
from cubit_jax.util.errors import DamageError, UserError

_OURS = (
    *("run.json", "config.yaml", "tokenizer.json", "tokenizer_config.json", "validation.npz"),
    *("checkpoints", metrics.NAME, stops.NAME),
)
_ARGUMENTS = {"optimizer.name": "optimizer=", "optimizer.learning_rate": "schedule="}
_PREFACE = """\
# The settings that this run last ran with. It is a valid CONFIG, and editing it does not change the run.
# On another kind of device, add model.implementation=auto train.dtype=auto.
"""


@dataclass(frozen=True)
class Run:
    folder: epath.Path
    config: Config  # As it was asked for. `facts["ran"]` has what its automatic values came to.
    facts: dict[str, Any]  # The rest of run.json.

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "Run":
        folder = resolve(path)
        facts = read_facts(folder)
        return cls(folder, validate(facts.pop("config")), facts)

    @classmethod
    def create(
        cls,
        folder: epath.Path,
        config: Config,
        tokenizer: Tokenizer,
        parameters: int,
        corpus: Mapping[str, Any],
        validation: dict[str, Any],
        ran: Mapping[str, Any] = {},
        custom: Mapping[str, str] = {},
    ) -> "Run":
        """Describe a run that has no checkpoint yet. `corpus` is `Corpus.facts`, and is empty for an imported model."""
        facts: dict[str, Any] = {"corpus": None, "rules": None, **corpus, "starts_prompts": tokenizer.starts_prompts}
        facts |= {"tokenizer": tokenizer.fingerprint, "parameters": parameters, "checkpoint": None}
        facts |= {"plugin": modules_of(config.model.mixers), "ran": {}, "custom": {}, "milestones": [], "changes": []}
        run = cls(folder, config, facts).changed(config, 0, ran, custom)
        run.save()
        tokenizer.save(folder)
        run.save_validation(validation)
        return run

    def _sections(self) -> dict[str, Any]:
        sections = self.config.model_dump(mode="json")
        if "tokenizer" not in self.config.data.model_fields_set:  # Unset means the store's, or else bytes.
            del sections["data"]["tokenizer"]
        return sections

    def _save_record(self) -> None:
        record = self.facts | {"version": VERSION, "config": self._sections()}
        write_whole(self.folder / "run.json", json.dumps(record, indent=2))

    def save(self) -> None:
        self._save_record()
        sections = self._sections()
        for name, value in self.facts["ran"].items():
            section, key = name.split(".")
            sections[section][key] = value
        if self.config.train.tokens:
            del sections["train"]["steps"]
        write_whole(self.folder / "config.yaml", _PREFACE + yaml.safe_dump(sections, sort_keys=False))

    def note_checkpoint(self, step: int, weights: str) -> None:
        """Record the latest whole checkpoint, which is then known of even if it is deleted."""
        replace(self, facts=self.facts | {"checkpoint": {"step": step, "weights": weights}})._save_record()

    def save_validation(self, streams: dict[str, Any]) -> None:
        np.savez(buffer := io.BytesIO(), *streams.values(), names=np.array(list(streams), str))
        write_whole(self.folder / "validation.npz", buffer.getvalue())

    def settings(self) -> dict[str, Any]:
        """Every value by its dotted key, as it ran."""
        return self.config.flat() | self.facts["ran"]

    def tokenizer(self) -> Tokenizer:
        try:
            tokenizer = load_tokenizer(str(self.folder))
        except UserError:
            tokenizer = None
        if not tokenizer or tokenizer.fingerprint != self.facts["tokenizer"]:
            raise DamageError(f"{self.folder}/tokenizer.json is missing, or is not the one that the run used.")
        tokenizer.starts_prompts = self.facts.get("starts_prompts", False)
        return tokenizer

    def tokenizer_name(self) -> str:
        if "tokenizer" in self.config.data.model_fields_set or "data.tokenizer" in self.facts["ran"]:
            return self.settings()["data.tokenizer"]
        return "bytes" if self.facts["tokenizer"] == load_tokenizer("bytes").fingerprint else "of its token store"

    def validation(self) -> dict[str, np.ndarray]:
        """The held-out token stream of each corpus."""
        path = self.folder / "validation.npz"
        try:
            with np.load(io.BytesIO(path.read_bytes())) as arrays:
                return {str(name): arrays[f"arr_{i}"] for i, name in enumerate(arrays["names"])}
        except (FileNotFoundError, BadZipFile, EOFError, ValueError, KeyError, NotImplementedError):
            raise DamageError(f"{path} is missing or damaged. The run's `cubit train` command rewrites it.") from None

    def differences(self, config: Config) -> dict[str, str]:
        """To name the value that an automatic setting came to is no change."""
        old, ran, new = self.config.flat(), self.settings(), config.flat()
        changed = [key for key in new if new[key] not in (old[key], ran[key])]
        return {key: f"{key} was {old[key]}, now {new[key]}" for key in changed}

    def check_resumes(
        self, config: Config, tokenizer: Tokenizer, corpus: str, custom: Mapping[str, str], verb: str = "resume"
    ) -> None:
        """Refuse whatever would make the rest of the run another experiment."""
        changes = self.differences(config)
        problems = [text for key, text in changes.items() if effect_of(key) is Effect.IDENTITY]
        if custom.keys() != self.facts["custom"].keys():
            given = " and ".join(_ARGUMENTS[key] for key in self.facts["custom"]) or "neither optimizer= nor schedule="
            problems.append(f"it was started with {given}")
        if tokenizer.fingerprint != self.facts["tokenizer"]:
            problems.append("the tokenizer differs")
        elif corpus != self.facts["corpus"]:
            hints = [text for key, text in changes.items() if key.startswith("data.") and text not in problems]
            problems.append(f"the corpus differs ({'; '.join(hints) or 'the content of data.path has changed'})")
        if problems:
            raise UserError(
                f"cannot {verb} {self.folder}: {'; '.join(problems)}.\n"
                "Undo that, or choose a new --run-dir; train.init_from starts a new run from this one's weights."
            )

    def check_starts_afresh(self) -> None:
        """For a run that has no checkpoint. If it once had, its log and results are not to be replaced."""
        if self.facts["checkpoint"] or (self.folder / "results").exists():
            raise UserError(
                f"{self.folder} holds the log of a run whose checkpoints are gone. Put them back to resume it. "
                "To train afresh, choose a new --run-dir, or delete this one"
            )

    def continues_exactly(self, config: Config, step: int) -> bool:
        """Whether the first `step` steps have the same rates at this run's length and at that of `config`."""
        return all(step <= x.optimizer.last_undecayed(x.train.steps) for x in (self.config, config))

    def changed(self, config: Config, step: int, ran: Mapping[str, Any], custom: Mapping[str, str]) -> "Run":
        """This run, going on from `step` with `config`. A milestone stays one when the setting changes."""
        texts, before = self.differences(config), self.facts["ran"]
        for key, value in ran.items():
            if key != "data.tokenizer" and before.get(key, value) != value:
                texts[key] = f"{key} was {before[key]}, now {value}"
        for key, fingerprint in self.facts["custom"].items():
            if custom[key] != fingerprint:
                texts[key] = f"{key} is a caller's own, and may differ from before"
        if self.continues_exactly(config, step):
            texts.pop("train.steps", None)
        changes = self.facts["changes"] + [{"step": step, "change": text} for text in texts.values()]
        milestones = sorted({n for n in (*self.facts["milestones"], config.checkpoint.milestones) if n})
        news = {"ran": dict(ran), "custom": dict(custom), "milestones": milestones, "changes": changes}
        return Run(self.folder, config, self.facts | news)


def check_free_or_ours(folder: epath.Path) -> None:
    """Refuse a folder in which a run would overwrite someone else's files."""
    if is_run(folder):
        return
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose another --run-dir")
    found = [name for name in _OURS if (folder / name).exists()]
    if (folder / lease.NAME).exists() and not lease.read_lease(folder):
        found.append(lease.NAME)
    if "validation.npz" in found and "checkpoints" in found:
        read_facts(folder)  # It is a run after all, and this says what became of its record.
    if found:
        raise UserError(f"{folder} is not a run folder, but has {', '.join(found)}. Choose another --run-dir")
