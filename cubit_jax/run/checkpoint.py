"""Orbax checkpoints: asynchronous, atomic, and checked when they are read."""

import gc
import logging
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging as absl_logging
from etils import epath
from orbax.checkpoint import v1 as ocp

from cubit_jax.data.tokenizer import digest
from cubit_jax.parallel.cluster import distributed_id, from_leader, gather, say
from cubit_jax.run.damage import causes, shows_damage
from cubit_jax.run.files import saved_steps
from cubit_jax.util.errors import DAMAGE, PASSING, DamageError, PassingError, UserError
from cubit_jax.util.paths import is_remote

VERSION = 1
Parts = dict[str, Any]  # Trees of arrays that can be read apart: "params" and "optimizer".

# Each of Orbax's threads logs the traceback of a failed save, which `Saver` then reports once.
absl_logging.get_absl_logger().addFilter(lambda record: not (record.exc_info and "orbax" in record.pathname))
warnings.filterwarnings("ignore", "coroutine .Store._get_array_metadatas. was never awaited")  # After a failed read.


def names(tree: Any) -> list[str]:
    """Its leaves' paths, without positions in tuples, which are Optax's to change. Repeats are numbered."""
    found, seen = [], Counter[str]()
    for path, _ in jax.tree.leaves_with_path(tree):
        keys = tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))
        seen[name := jax.tree_util.keystr(keys, simple=True, separator=".")] += 1
        found.append(name if seen[name] == 1 else f"{name}-{seen[name]}")
    return found


def _named(parts: Parts) -> Parts:
    return {part: dict(zip(names(tree), jax.tree.leaves(tree), strict=True)) for part, tree in parts.items()}


def _sum(x: jax.Array) -> jax.Array:
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    return x.view(f"uint{8 * min(x.dtype.itemsize, 4)}").sum(dtype=jnp.uint32)


def _sums(named: Parts) -> Parts:
    return jax.tree.map(_sum, named)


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
        context.multiprocessing.active_processes = {distributed_id()}
        context.multiprocessing.primary_host = distributed_id()
    return context


class Checkpoint(NamedTuple):
    step: int
    parts: Parts
    notes: dict[str, Any]  # The plain data saved with the arrays.

    @property
    def weights(self) -> str:
        return _fingerprint(self.notes)


def _fingerprint(notes: dict[str, Any]) -> str:
    return digest(notes["checksums"]["params"])


def agreed_steps(run: epath.Path) -> list[int]:
    """The saved steps as the leader sees them. Other hosts may have older listings."""
    return from_leader(saved_steps(run))


def read(run: epath.Path, step: int, shapes: Parts) -> Checkpoint:
    """The arrays, laid out as `shapes` asks. It is damage only if a second read shows it too."""
    with _quietly():
        with suppress(DamageError):
            return _read(run, step, shapes)
        return _read(run, step, shapes)


@contextmanager
def _quietly() -> Iterator[None]:
    """When a read fails, each of Orbax's tasks prints a traceback, some only as they are collected."""
    hook, level = sys.unraisablehook, logging.root.manager.disable
    sys.unraisablehook = lambda _: None
    logging.disable(logging.ERROR)
    try:
        yield
    except Exception:
        time.sleep(0.2)  # For the reads that are still under way.
        gc.collect()
        raise
    finally:
        sys.unraisablehook = hook
        logging.disable(level)


def _read(run: epath.Path, step: int, shapes: Parts) -> Checkpoint:
    path, wanted = run / "checkpoints" / str(step), _named(shapes)
    code, problem = 0, "on another process"
    try:
        with _context(run, alone=True):
            notes: Any = ocp.checkpointables_metadata(path).custom_metadata
            if not isinstance(notes, dict) or not {"version", "checksums"} <= notes.keys():
                raise DamageError("its metadata is missing")
            if notes["version"] > VERSION:
                raise UserError(f"{path} was written by a newer cubit-jax: upgrade")
            named = ocp.load_checkpointables(path, wanted)
    except UserError:
        raise
    except Exception as error:  # Orbax and TensorStore fail in many ways.
        code, problem = DAMAGE if shows_damage(error, path) else PASSING, f"{causes(error)[-1]!r:.300}"
    codes = gather(np.int32(code))
    if PASSING in codes:
        raise PassingError(
            f"{path} could not be read ({problem}).\nNothing shows it to be damaged, so it stays. "
            "To go back to the checkpoint before it, move it out of that folder."
        )
    if DAMAGE in codes:
        raise DamageError(f"{path} is damaged ({problem}).")
    if _checksums(named) != {part: notes["checksums"].get(part) for part in named}:
        raise DamageError(f"{path} does not match its checksums.")
    leaves = {part: [named[part][name] for name in wanted[part]] for part in shapes}
    parts = {part: jax.tree.unflatten(jax.tree.structure(shapes[part]), leaves[part]) for part in shapes}
    return Checkpoint(step, parts, notes)


def read_latest(run: epath.Path, shapes: Parts) -> tuple[Checkpoint, dict[int, DamageError]]:
    """The newest checkpoint that is whole, and the damaged ones after it. Training may be deleting them meanwhile."""
    steps, damaged = agreed_steps(run), dict[int, DamageError]()
    while untried := [step for step in steps if step not in damaged]:
        try:
            return read(run, untried[-1], shapes), damaged
        except (DamageError, PassingError) as error:
            if (now := agreed_steps(run)) != steps:
                steps = now
            elif isinstance(error, PassingError):
                raise
            else:
                say(f"Checkpoint {untried[-1]} is damaged: {error}")
                damaged[untried[-1]] = error
    if damaged:
        raise DamageError(f"{run} has no whole checkpoint.")
    raise UserError(f"{run} has no checkpoint")


class _Saving(threading.Thread):
    """Waits for a save. Orbax keeps a thread and three open files for each, until it is asked for the result."""

    def __init__(self, response: ocp.AsyncResponse, step: int, weights: str) -> None:
        super().__init__(daemon=True)
        self._response, self.step, self.weights = response, step, weights
        self.error: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            self._response.result()
        except BaseException as error:
            self.error = error


class Saver:
    """Keeps the latest `keep` checkpoints, those at multiples of any of `milestones`, and those of the steps `also`.

    `on_saved` gets the step and the weights' fingerprint of each checkpoint that is whole, on the caller's thread.
    """

    def __init__(
        self,
        run: epath.Path,
        keep: int,
        milestones: Sequence[int] = (),
        on_saved: Callable[[int, str], None] = lambda step, weights: None,
        also: Sequence[int] = (),
    ) -> None:
        policies = ocp.training.preservation_policies
        self._folder = run / "checkpoints"
        self._on_saved = on_saved
        self._saving: _Saving | None = None
        rules: Any = [policies.LatestN(keep), policies.CustomSteps(also), *map(policies.EveryNSteps, milestones)]
        kept: Any = policies.AnyPreservationPolicy(rules)
        self._orbax = ocp.training.Checkpointer(
            self._folder,
            context=_context(run),
            preservation_policy=kept,
            cleanup_tmp_directories=True,
            lightweight_initialize=True,  # Old checkpoints are listed unopened, so damage in them stops no save.
        )

    def save(self, step: int, parts: Parts, notes: dict[str, Any]) -> None:
        """Returns once the arrays are copied from the devices."""
        named = _named(parts)
        notes = notes | {"version": VERSION, "checksums": _checksums(named)}
        self._finish()
        with self._explained():
            response = self._orbax.save_checkpointables_async(step, named, force=True, custom_metadata=notes)
        self._saving = _Saving(response, step, _fingerprint(notes))

    def poll(self) -> None:
        """Raises if a save has failed. It does not wait."""
        if self._saving and not self._saving.is_alive():
            self._finish()

    def close(self) -> None:
        self._finish()
        with self._explained():
            self._orbax.close()

    def _finish(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.join()
            with self._explained():
                if saving.error:
                    raise saving.error
            self._on_saved(saving.step, saving.weights)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise PassingError(
                f"could not save a checkpoint in {self._folder}: {error!s:.500}\n"
                "Earlier checkpoints are intact. Check for a full disk."
            ) from error
