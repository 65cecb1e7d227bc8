"""Finds the modules that register mixers. Nothing here loads JAX, until a plug-in does."""

import os
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from cubit_jax.util.errors import UserError

BUILT_IN = "cubit", "attention", "deltaformer", "local_linear"
GROUP = "cubit_jax.mixers"
REGISTERED: dict[str, Any] = {}


def _named_modules() -> list[str]:
    return [name.strip() for name in os.environ.get("CUBIT_PLUGINS", "").split(",") if name.strip()]


def import_plugins() -> None:
    """Those of CUBIT_PLUGINS, each a module or a .py file, and then the entry points."""
    for name in _named_modules():
        folder, module = (Path(name).parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
        if (place := str(folder.expanduser().absolute())) not in sys.path:
            sys.path.append(place)
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            raise UserError(f"CUBIT_PLUGINS names {name}, which cannot be imported: {error}") from None
    for point in entry_points(group=GROUP):
        point.load()


def unknown_mixer(name: str, module: str | None = None) -> UserError:
    """`module` is where a run found it, if that is known."""
    return UserError(
        f"model.mixer must be one of {', '.join(dict.fromkeys((*BUILT_IN, *REGISTERED)))}, not {name!r}. "
        f"If it is a plug-in, import the module that registers it, or set CUBIT_PLUGINS={module or 'THAT_MODULE'}"
    )


def check_may_exist(name: str) -> None:
    """Refuses a name that nothing could register. It imports no plug-in."""
    if name not in (*BUILT_IN, *REGISTERED) and not _named_modules() and not entry_points(group=GROUP):
        raise unknown_mixer(name)


def modules_of(names: Iterable[str]) -> str | None:
    """Where the plug-ins among these mixers are defined, as CUBIT_PLUGINS lists them, for someone who lacks them."""
    modules = {REGISTERED[name].__module__ for name in names if name in REGISTERED and name not in BUILT_IN}
    return ",".join(sorted(modules - {"__main__"})) or None
