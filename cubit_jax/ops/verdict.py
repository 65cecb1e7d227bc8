"""What `cubit check` found on a kind of device. It holds until the software or the kernels' source changes."""

import hashlib
import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4

from cubit_jax.ops import private
from cubit_jax.ops.backends import Case
from cubit_jax.util.paths import atomic, cache_folder

Outcome = Literal["pass", "wrong", "unproven"]  # The last: a part crashed, ran out of time or was left out.
_VERSION = 1
_PACKAGES = "jax", "jaxlib", "libtpu", "nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12"  # Kernels depend on ptxas too.


@dataclass(frozen=True)
class Timing:
    """Forward plus backward, by back end."""

    case: Case
    seconds: dict[str, float]


@dataclass(frozen=True)
class Verdict:
    outcomes: dict[str, Outcome]  # By back end.
    timings: list[Timing]

    def prefers_mosaic_gpu(self, case: Case) -> bool:
        """Whether it passed, and was the fastest sound back end on such heads at the nearest length timed."""
        alike = [
            timing
            for timing in self.timings
            if (timing.case.kind, timing.case.dim, timing.case.packed) == (case.kind, case.dim, case.packed)
        ]
        if self.outcomes.get("mosaic_gpu") != "pass" or not alike:
            return False
        nearest = min(alike, key=lambda timing: abs(math.log(timing.case.length / case.length)))
        sound = {name: seconds for name, seconds in nearest.seconds.items() if self.outcomes.get(name) != "wrong"}
        return min(sound, key=sound.__getitem__, default=None) == "mosaic_gpu"


def key(device: Any) -> dict[str, str]:
    """The device's kind, the versions of what drives it, and a digest of the source of `ops`."""
    found = {"device": device.device_kind, "runtime": " ".join(device.client.platform_version.split())}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    if "cuda" in found["runtime"].lower():
        found |= {name: str(version) for name, version in private.cuda_versions().items()}
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return found | {"kernels": hashlib.sha256(source).hexdigest()[:16]}


def _path(key: dict[str, str]) -> Path:
    digest = hashlib.sha256(json.dumps([_VERSION, key], sort_keys=True).encode()).hexdigest()
    return cache_folder() / "verdicts" / f"{digest[:32]}.json"


def save(key: dict[str, str], verdict: Verdict) -> Path:
    path = _path(key)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path, path.with_suffix(f".{uuid4().hex}")) as file:
        file.write(json.dumps({"version": _VERSION, "key": key, **asdict(verdict)}, indent=2).encode())
    return path


def load(device: Any) -> Verdict | None:
    """None if there is none. One that cannot be read proves nothing, and counts as none."""
    try:
        stored = json.loads(_path(key(device)).read_bytes())
        timings = [Timing(Case(**timing["case"]), dict(timing["seconds"])) for timing in stored["timings"]]
        return Verdict(dict(stored["outcomes"]), timings)
    except (OSError, ValueError, LookupError, TypeError):
        return None
