"""What every launcher is given."""

import hashlib
import os
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cubit_jax.util.errors import BUG, MISTAKE
from cubit_jax.util.paths import is_remote, shipped


@dataclass(frozen=True)
class Job:
    config: Sequence[str]  # CONFIG, then the overrides.
    run_dir: str
    restarts: int
    grace: int  # Seconds that workers get to save.

    def __post_init__(self) -> None:
        is_remote(self.run_dir)  # Refuses a URL that the workers would, before anything is booked.

    def command(self, python: str) -> list[str]:
        command = [python, "-m", "cubit_jax", "train", *self.config, f"--run-dir={self.run_dir}"]
        plugins = os.environ.get("CUBIT_PLUGINS")  # A pod or a TPU VM does not inherit it.
        return ["env", f"CUBIT_PLUGINS={plugins}", *command] if plugins else command

    @property
    def name(self) -> str:
        """A DNS label that is the same for each launch of a run, and differs between runs."""
        folder = Path(self.run_dir)
        words = re.findall(r"[a-z0-9]+", folder.name.lower()[:30])
        return "-".join(["cubit", *words, hashlib.sha256(bytes(folder)).hexdigest()[:6]])


def portable_config(config: str, overrides: Sequence[str]) -> list[str]:
    """Checks a config, and spells out its YAML files: they may be absent, or edited, when a worker starts."""
    from cubit_jax.config.presets import as_overrides, check_has_corpus, dotted, read_config, read_layers
    from cubit_jax.config.schema import load_config

    load_config(config, overrides)
    check_has_corpus(read_layers(config), overrides)
    if not any(Path(part).is_file() for part in (config, *config.split("+"))):
        return [config, *overrides]
    return ["default", *as_overrides(dotted(read_config(config))), *overrides]


def device_variable(gpus: int) -> tuple[str, str]:
    """Tells workers what was booked, so that they refuse to run on anything else."""
    return ("CUBIT_ACCELERATOR", "gpu") if gpus else ("JAX_PLATFORMS", "cpu")


class _Template(string.Template):
    delimiter = "@@"


def fill(template: str, **values: object) -> str:
    """A file of launch/ with each `@@name` replaced. The caller quotes the values. Exit codes need not be given."""
    return _Template((shipped("launch") / template).read_text()).substitute(values, bug=BUG, mistake=MISTAKE)
