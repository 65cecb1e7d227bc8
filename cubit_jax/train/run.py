"""A run folder's description of itself, and what may change when it resumes."""

import io
import json
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import yaml
from etils import epath

from cubit_jax.config import Config, validate
from cubit_jax.data.tokenizer import Tokenizer, load_tokenizer
from cubit_jax.errors import UserError
from cubit_jax.model import LanguageModel
from cubit_jax.presets import read_yaml
from cubit_jax.train.files import is_run, resolve, write_whole

VERSION = 1
_OURS = ("config.yaml", "metrics.jsonl", "checkpoints", "tokenizer.json", "validation.npz")
_FIXED = ("model.", "train.seed", "data.seq_len", "data.batch_size", "data.stream")
_FREE = ("model.remat", "model.unroll", "model.implementation")


@dataclass(frozen=True)
class Run:
    folder: epath.Path
    config: Config
    facts: dict[str, Any]
    """run.json: the format's version, fingerprints of the corpus and tokenizer, and a history of changes."""

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "Run":
        folder = resolve(path)
        if not is_run(folder) or not (folder / "config.yaml").exists():
            raise UserError(f"{folder} is not a run folder: it lacks run.json or config.yaml")
        facts = read_yaml(folder / "run.json")
        if not isinstance(facts, dict) or facts.get("version") != VERSION:
            raise UserError(f"{folder}/run.json is damaged, or from a newer cubit-jax: restore it, or upgrade")
        return cls(folder, validate(read_yaml(folder / "config.yaml")), facts)

    @classmethod
    def create(
        cls, folder: epath.Path, config: Config, tokenizer: Tokenizer, corpus: str | None, validation: dict[str, Any]
    ) -> "Run":
        """Describe a run that has no checkpoint yet."""
        parameters = LanguageModel.abstract(config.model).parameter_count()
        facts = {"version": VERSION, "corpus": corpus, "tokenizer": tokenizer.fingerprint, "parameters": parameters}
        run = cls(folder, config, facts | {"milestones": [], "changes": []}).changed(config, 0)
        run.save()
        tokenizer.save(folder)
        np.savez(buffer := io.BytesIO(), *validation.values(), names=np.array(list(validation), str))
        write_whole(folder / "validation.npz", buffer.getvalue())
        return run

    def save(self) -> None:
        sections = self.config.model_dump(mode="json")
        if "tokenizer" not in self.config.data.model_fields_set:  # Unset means the store's, or else bytes.
            del sections["data"]["tokenizer"]
        write_whole(self.folder / "run.json", json.dumps(self.facts, indent=2))
        write_whole(self.folder / "config.yaml", yaml.safe_dump(sections, sort_keys=False))

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(str(self.folder))

    def validation(self) -> dict[str, np.ndarray]:
        """The held-out token stream of each corpus."""
        with np.load(io.BytesIO((self.folder / "validation.npz").read_bytes())) as arrays:
            return {str(name): arrays[f"arr_{i}"] for i, name in enumerate(arrays["names"])}

    def differences(self, config: Config) -> dict[str, str]:
        old, new = self.config.flat(), config.flat()
        return {key: f"{key} was {old[key]}, now {new[key]}" for key in new if new[key] != old[key]}

    def check_resumes(self, config: Config, tokenizer: Tokenizer, corpus: str) -> None:
        """Refuse whatever would make the rest of the run another experiment."""
        changes = self.differences(config)
        problems = [text for key, text in changes.items() if key.startswith(_FIXED) and key not in _FREE]
        problems += [changes["optimizer.name"]] if "optimizer.name" in changes else []
        if tokenizer.fingerprint != self.facts["tokenizer"]:
            problems.append("the tokenizer differs")
        elif corpus != self.facts["corpus"]:
            hints = [text for key, text in changes.items() if key.startswith("data.") and text not in problems]
            problems.append(f"the corpus differs ({'; '.join(hints) or 'the content of data.path has changed'})")
        if problems:
            raise UserError(
                f"cannot resume {self.folder}: {'; '.join(problems)}.\n"
                "Undo that, or choose a new --run-dir; train.init_from starts a new run from this one's weights."
            )

    def changed(self, config: Config, step: int) -> "Run":
        """This run, going on from `step` with `config`. A milestone stays one when the setting changes."""
        changes = [{"step": step, "change": text} for text in self.differences(config).values()]
        milestones = sorted({n for n in (*self.facts["milestones"], config.checkpoint.milestones) if n})
        return Run(
            self.folder, config, self.facts | {"milestones": milestones, "changes": self.facts["changes"] + changes}
        )


def check_free_or_ours(folder: epath.Path) -> None:
    """Refuse a folder in which a run would overwrite someone else's files."""
    if not is_run(folder) and (found := [name for name in _OURS if (folder / name).exists()]):
        raise UserError(f"{folder} is not a run folder, but has {', '.join(found)}. Choose another --run-dir")
