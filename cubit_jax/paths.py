"""Where the package keeps things."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Token stores made on the way, and compiled programs. All of it can be made again."""
    return Path(os.environ.get("CUBIT_CACHE") or Path.home() / ".cache" / "cubit")


def shipped(name: str) -> Path:
    """`configs` or `launch`: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name
