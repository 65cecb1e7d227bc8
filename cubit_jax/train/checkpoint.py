"""Orbax checkpoints: asynchronous, atomic, and checked when they are read."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
from absl import logging as absl_logging
from etils import epath
from orbax.checkpoint import v1 as ocp

from cubit_jax.errors import UserError
from cubit_jax.paths import is_remote
from cubit_jax.train.cluster import gather, is_leader, say
from cubit_jax.train.mesh import leaf_names

VERSION = 1
# Listing old checkpoints without opening them ignores any damage in them, but Orbax 0.12.8 then fails to save.
_LISTS_WITHOUT_READING = [int(n) for n in re.findall(r"\d+", version("orbax-checkpoint"))] >= [0, 12, 13]
Parts = dict[str, Any]  # Trees of arrays that can be read apart: "params" and "optimizer".

# Each of Orbax's threads logs the traceback of a failed save, which `Saver` then reports once.
absl_logging.get_absl_logger().addFilter(lambda record: not (record.exc_info and "orbax" in record.pathname))


def _named(parts: Parts) -> Parts:
    named = {
        part: {".".join(leaf_names(path)): x for path, x in jax.tree.leaves_with_path(tree)}
        for part, tree in parts.items()
    }
    assert len(jax.tree.leaves(named)) == len(jax.tree.leaves(parts))
    return named


def _sums(named: Parts) -> Parts:
    return jax.tree.map(lambda x: jax.lax.bitcast_convert_type(x, jnp.uint32).sum(dtype=jnp.uint32), named)


def _checksums(named: Parts) -> Parts:
    """Each array's words summed modulo 2^32, which is the same on any mesh."""
    # On a CPU, this pass keeps the cast from fusing with the sum, and so copies the whole state.
    options = {"xla_disable_hlo_passes": "tree_reduction_rewriter"} if jax.default_backend() == "cpu" else None
    return jax.tree.map(int, jax.device_get(jax.jit(_sums, compiler_options=options)(named)))


def _context(folder: epath.Path, alone: bool = False) -> ocp.Context:
    context = ocp.Context()
    context.array.saving.use_compression = False  # It saves 7% of float32 weights, and takes most of a save's CPU time.
    if is_remote(folder):
        context.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE
    if alone:  # No barrier: only one process may find that its part is damaged.
        context.multiprocessing.active_processes = {jax.process_index()}
        context.multiprocessing.primary_host = jax.process_index()
    return context


def saved_steps(run: epath.Path) -> list[int]:
    folder = run / "checkpoints"
    paths = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.exists() else []
    return sorted(int(path.name) for path in paths if not is_remote(run) or (path / "commit_success.txt").exists())


def read(run: epath.Path, step: int, shapes: Parts) -> tuple[Parts, dict[str, Any]]:
    """The arrays, laid out as `shapes` asks, and the plain data saved with them."""
    path, wanted, problem = run / "checkpoints" / str(step), _named(shapes), None
    try:
        with _context(run, alone=True):
            notes: Any = ocp.checkpointables_metadata(path).custom_metadata
            if notes["version"] > VERSION:
                raise UserError(f"{path} was written by a newer cubit-jax: upgrade")
            named = ocp.load_checkpointables(path, wanted)
    except UserError:
        raise
    except Exception as error:  # Orbax and TensorStore report damage in many ways.
        problem = f"{type(error).__name__}: {error!s:.200}"
    if gather(problem is not None).any():
        raise OSError(f"{path} cannot be read ({problem or 'on another process'})")
    if _checksums(named) != {part: notes["checksums"][part] for part in named}:
        raise OSError(f"{path} does not match its checksums")
    leaves = {part: [named[part][name] for name in wanted[part]] for part in shapes}
    return {part: jax.tree.unflatten(jax.tree.structure(shapes[part]), leaves[part]) for part in shapes}, notes


def read_latest(run: epath.Path, shapes: Parts, set_aside: bool = False) -> tuple[int, Parts, dict[str, Any]]:
    """The newest checkpoint that is whole. Nothing is set aside unless there is one."""
    damaged = {}
    for step in reversed(saved_steps(run)):
        try:
            parts, notes = read(run, step, shapes)
            break
        except OSError as error:
            say(f"Checkpoint {step} is damaged: {error}")
            damaged[run / "checkpoints" / str(step)] = error
    else:
        raise UserError(f"{run} has no whole checkpoint" + ("; restore one from a copy" if damaged else " yet"))
    for path in damaged if set_aside and is_leader() else ():
        aside = run / "damaged" / f"{path.name}-{time.time_ns()}"
        aside.parent.mkdir(exist_ok=True)
        aside.with_suffix(".txt").write_text(f"{damaged[path]}\n")  # On object storage, this makes the folder.
        path.rename(aside)
        say(f"Set {path} aside as {aside}")
    return step, parts, notes


class Saver:
    """Keeps the latest `keep` checkpoints, and those at multiples of any of `milestones`."""

    def __init__(self, run: epath.Path, keep: int, milestones: Sequence[int] = ()) -> None:
        policies = ocp.training.preservation_policies
        self._folder = run / "checkpoints"
        self._saving: ocp.AsyncResponse | None = None
        kept: Any = policies.AnyPreservationPolicy([policies.LatestN(keep), *map(policies.EveryNSteps, milestones)])
        gather(True)  # The leader has finished moving damaged checkpoints.
        self._orbax = ocp.training.Checkpointer(
            self._folder,
            context=_context(run),
            preservation_policy=kept,
            cleanup_tmp_directories=True,
            lightweight_initialize=_LISTS_WITHOUT_READING,
        )

    def save(self, step: int, parts: Parts, notes: dict[str, Any]) -> None:
        """Returns once the arrays are copied from the devices."""
        named = _named(parts)
        notes = notes | {"version": VERSION, "checksums": _checksums(named)}
        with self._explained():
            self._finish()
            self._saving = self._orbax.save_checkpointables_async(step, named, force=True, custom_metadata=notes)

    def close(self) -> None:
        with self._explained():
            self._finish()
            self._orbax.close()

    def _finish(self) -> None:
        """Orbax keeps a thread and three open files for each save, until it is asked for the result."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise OSError(
                f"could not save a checkpoint in {self._folder}: {error!s:.500}\n"
                "Earlier checkpoints are intact. Check for a full disk, then run the same command to resume."
            ) from error
