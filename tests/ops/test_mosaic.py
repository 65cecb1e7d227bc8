"""The Hopper kernels: interpreted on a CPU, and lowered for CUDA. `cubit check` runs them at full size."""

import itertools
import operator
import re
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from cubit_jax import ops
from cubit_jax.ops import api, dense
from tests.ops.test_mixers import (
    OPS,
    assert_close,
    check,
    documents,
    inputs,
    kinds,
    needs_mosaic,
    on_cpu,
    slow,
    with_gradients,
)

H100 = "NVIDIA H100 80GB HBM3"


def heads(kind, length, dim=64, batch=1, heads=1, dtype="bfloat16"):
    """Cubit's r keeps its norm as heads grow. Otherwise P is nearly I, and the tiles left of the diagonal go unseen."""
    first, *rest = inputs(kind, length, dim, batch, heads, dtype)
    return first * (64 / dim) ** 0.5 if kind == "krr" else first, *rest


@pytest.fixture(autouse=True)
def forget_patches():
    """The operations are jitted, and so remember the choices that were patched in."""
    for op in OPS.values():
        op.clear_cache()
    yield
    for op in OPS.values():
        op.clear_cache()


def starting_at(length, *starts):
    return np.searchsorted(starts, np.arange(length), side="right")[None].astype(np.int32)


def back_end(mix, kind, args, segments):
    """`mix` and its operands. Unlike Cubit's two gradients a head, these are not sums that can cancel to noise."""
    if kind == "krr":
        q, v, scale, ridge = args
        norms = jnp.linalg.norm(q.astype("float32"), axis=-1, keepdims=True)
        k, coef = q * scale[:, None] / jnp.maximum(norms, 1e-6), ridge
    else:
        q, k, v, coef = args[0] * args[0].shape[-1] ** -0.5, *args[1:3], args[3] if kind == "delta" else 0.0
    rows = jnp.zeros(v.shape[:3])
    start = (api.document_starts(jnp.asarray(segments))[..., None] + rows.astype(int))[..., None]
    return partial(mix, kind, start=start), (q, k.astype(v.dtype), v, (rows + coef)[..., None])


def lowered(function, args, platform, device_kind, devices=1):
    """The text of `function` and its gradient, sharded over a mesh of absent devices."""
    mesh = AbstractMesh(
        (devices,), ("data",), (AxisType.Auto,), abstract_device=AbstractDevice(device_kind, 1, platform)
    )
    args = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, P())) for x in args]
    both = jax.value_and_grad(lambda *x: function(*x).astype("float32").sum(), range(len(args)))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(both).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@needs_mosaic
@pytest.mark.parametrize("kind", ["krr", slow("delta")])
def test_documents_on_and_off_the_edges_of_blocks(kind):
    check(kind, "mosaic_gpu", heads(kind, 250), starting_at(250, 1, 30, 64, 200))


@needs_mosaic
@pytest.mark.parametrize("kind", ["delta", "attention"])
def test_two_blocks(kind):
    check(kind, "mosaic_gpu", heads(kind, 100), starting_at(100, 40))


@needs_mosaic
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dim", "starts"),
    [("krr", 128, ()), ("delta", 128, ()), ("krr", 64, (63, 128, 129, 256)), ("attention", 64, (63, 128, 129, 256))],
)
def test_more_blocks_than_stages(kind, dim, starts):
    from cubit_jax.ops.mosaic import mixing

    problem = kind, heads(kind, 300, dim=dim), starting_at(300, *starts)
    assert_close(*(with_gradients(*back_end(module.mix, *problem)) for module in (mixing, dense)), 2e-2)


@needs_mosaic
@pytest.mark.slow
@kinds
def test_zero_and_repeated_vectors(kind):
    from cubit_jax.ops.mosaic import mixing

    first, *rest = heads(kind, 100)
    problem = kind, (first.at[:, :5].set(0).at[:, 30:90].set(first[:, 29:30]), *rest), starting_at(100)
    assert_close(*(with_gradients(*back_end(module.mix, *problem)) for module in (mixing, dense)), 2e-2)


@needs_mosaic
@pytest.mark.slow
def test_nearly_uniform_weights_lose_no_more_than_in_xla():
    r, rhs, scale, ridge = heads("krr", 512)
    args = r / 50, rhs + 3, scale, ridge / 100
    want = ops.krr_solve(*(x.astype("float32") for x in args), implementation="dense")
    ours, theirs = (jnp.linalg.norm(ops.krr_solve(*args, None, name) - want) for name in ("mosaic_gpu", "xla"))
    assert ours < 2 * theirs


@needs_mosaic
@pytest.mark.slow
def test_other_documents_tiles_are_not_read():
    """A tile that was read and masked would spread these NaNs, forward or backward."""
    r, rhs, scale, ridge = heads("krr", 256)
    solve = partial(ops.krr_solve, scale=scale, ridge=ridge, segment_ids=starting_at(256, 64, 192))
    results = with_gradients(partial(solve, implementation="mosaic_gpu"), (r.at[:, 64:192].set(jnp.nan), rhs))
    assert all(np.isfinite(np.delete(x, np.s_[64:192], 1)).all() for x in results)


@needs_mosaic
@on_cpu
@pytest.mark.slow
@kinds
def test_the_interpreter_finds_no_race(kind, monkeypatch, capfd):
    """It has no semaphores, so the next test covers what a solve's programs pass through global memory."""
    from jax._src.pallas.mosaic_gpu.interpret import race_detection_state, shared_memory
    from jax.experimental.pallas import mosaic_gpu as plgpu

    (detector,) = (x for x in vars(race_detection_state).values() if "check_read" in getattr(x, "__dict__", ()))
    check_read = detector.check_read

    def read_shared(self, thread, clock, key, *args, **options):
        if kind == "attention" or key.memory_space_id != shared_memory.get_memory_space_idx(plgpu.GMEM):
            check_read(self, thread, clock, key, *args, **options)

    monkeypatch.setattr(detector, "check_read", read_shared)
    monkeypatch.setattr(plgpu, "InterpretGPUParams", partial(plgpu.InterpretGPUParams, detect_races=True))
    check(kind, "mosaic_gpu", heads(kind, 384))
    assert "RACE" not in "".join(capfd.readouterr())


@needs_mosaic
@on_cpu
@pytest.mark.slow
def test_a_program_reads_only_blocks_that_a_flag_vouches_for(monkeypatch):
    from cubit_jax.ops.mosaic import kernels, programs, tiles

    events = []

    def spy(name, body, *args, chained, **options):
        def watched(r, own):
            def record(event, block):
                jax.debug.callback(lambda *x: events.append((name, event, *map(int, x))), own, block, ordered=True)

            class Watched(tiles.Buffer):
                def fetch(self, source, block, slot=0):
                    record("read", block)
                    super().fetch(source, block, slot)

            publish = r.flags.publish
            r.flags = SimpleNamespace(wait=partial(record, "wait"), publish=lambda i: (publish(i), record("done", i)))
            for buffer in ("values",) if name == "krr_forward" else ("cotangents", "numbers"):
                setattr(r, buffer, Watched(*getattr(r, buffer)))
            body(r, own)

        return programs.launch(name, watched if chained else body, *args, chained=chained, **options)

    monkeypatch.setattr(kernels, "launch", spy)
    check("krr", "mosaic_gpu", heads("krr", 1200), starting_at(1200, 100, 1024))
    vouched, done = {}, set()
    for name, event, own, block in events:
        known = vouched.setdefault((name, own), {own})
        if event == "wait":
            assert (name, block) in done  # Programs ran in the order of their tickets.
            known |= vouched[name, block]
        elif event == "done":
            done.add((name, block))
        assert block in known
    assert len(done) == 2 * 19
    assert max(abs(own - block) for _, _, own, block in events) == 14


@needs_mosaic
@on_cpu
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dim"), [("krr", 64), ("krr", 128), ("delta", 128), ("attention", 128)])
def test_every_copy_is_waited_for_exactly_once(kind, dim, monkeypatch):
    """A wait without a copy would trap on a GPU. The blocks see from none to four others."""
    from cubit_jax.ops.mosaic import kernels, programs, tiles

    histories = defaultdict(list)

    def watch(buffer, name, own):
        def record(event, slot):
            def append(own, slot):
                histories[name, int(own), int(slot)].append(event)

            jax.debug.callback(append, own, slot, ordered=True)

        class Watched(tiles.Buffer):
            def fetch(self, source, block, slot=0):
                record("fetch", slot)
                super().fetch(source, block, slot)

            def wait(self, slot=0):
                record("wait", slot)
                return super().wait(slot)

        return Watched(*buffer)

    def spy(name, body, inputs, outputs, scratch, **options):
        def watched(r, own):
            for buffer in scratch:
                setattr(r, buffer, watch(getattr(r, buffer), (name, buffer), own))
            body(r, own)

        return programs.launch(name, watched, inputs, outputs, scratch, **options)

    monkeypatch.setattr(kernels, "launch", spy)
    with_gradients(partial(OPS[kind], implementation="mosaic_gpu"), heads(kind, 320, dim=dim))
    assert len({(kernel, own) for (kernel, _), own, _ in histories}) == 3 * 5
    for history in histories.values():
        assert history == ["fetch", "wait"] * (len(history) // 2)


@needs_mosaic
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_under_shard_map(mode):
    mesh = Mesh(jax.devices()[:2], ("data",), axis_types=(AxisType.Explicit if mode == "explicit" else AxisType.Auto,))
    r, rhs, _, _ = heads("krr", 70, batch=2)

    def loss(implementation, r, rhs):
        solve = partial(ops.krr_solve, scale=1.0, ridge=0.01, implementation=implementation)
        solve = jax.shard_map(solve, in_specs=P("data"), out_specs=P("data")) if mode == "manual" else solve
        return jnp.square(solve(r, rhs).astype("float32")).sum()

    with jax.set_mesh(mesh):
        args = jax.device_put((r, rhs), NamedSharding(mesh, P("data")))
        results = [jax.jit(jax.grad(partial(loss, name), (0, 1)))(*args) for name in ("mosaic_gpu", "dense")]
    assert_close(*([np.asarray(x, np.float64) for x in result] for result in results), 2e-2)


@needs_mosaic
@pytest.mark.parametrize(
    ("kind", "dim"), [("krr", 128), ("attention", 64), slow("krr", 64), slow("delta", 64), slow("delta", 128)]
)
def test_lowers_for_cuda_with_tickets_and_bounded_waits(kind, dim, monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    for unbounded in ("barrier_wait", "semaphore_wait"):
        monkeypatch.delattr(plgpu, unbounded)
    op = partial(OPS[kind], segment_ids=documents(2000), implementation="mosaic_gpu")
    op = jax.checkpoint(op, policy=jax.checkpoint_policies.save_only_these_names(ops.SAVED))
    text = lowered(op, heads(kind, 2000, dim=dim, batch=2, heads=24), "cuda", H100, devices=2)
    launches = re.findall(r"custom_call @mosaic_gpu.*", text)
    assert len(launches) == 3  # Remat keeps the forward sweep's results.
    for launch in launches:
        chained = kind != "attention" and f"{kind}_queries" not in launch
        assert ("atom.relaxed.gpu.global.add" in launch) == chained
        assert ("fence.proxy.async.global" in launch) == chained
        assert launch.count("@expired trap") == 1 + chained  # The bytecode holds each distinct string once.
        assert "uses_xla_collective_metadata = false" in launch


@needs_mosaic
@pytest.mark.slow
def test_lowers_for_cuda_under_vmap_and_a_callers_shard_map():
    solve = jax.vmap(partial(ops.krr_solve, scale=1.0, ridge=0.01, implementation="mosaic_gpu"))
    x = jax.ShapeDtypeStruct((4, 2, 1024, 2, 64), "bfloat16")
    mapped = jax.shard_map(solve, in_specs=P("data"), out_specs=P("data"))
    assert "mosaic_gpu" in lowered(mapped, (x, x), "cuda", H100, devices=2)


@needs_mosaic
def test_each_block_has_one_program_and_starts_after_those_it_waits_for():
    from cubit_jax.ops.mosaic.programs import place

    for pairs, blocks, tiles in np.random.default_rng(0).integers(1, (40, 20, 200), (8, 3)).tolist():
        pair, turn = (np.asarray(x) for x in place(np.arange(pairs * blocks, dtype=np.int32), pairs, blocks, tiles))
        assert all(turn[pair == n].tolist() == list(range(blocks)) for n in range(pairs))


def finishes(places, resident, rng):
    """Whether a GPU with room for `resident` programs gets through `places`, the (pair, turn) of each as it starts."""
    waiting, running, done = list(places), [], set()
    while waiting or running:
        while waiting and len(running) < resident:
            running.append(waiting.pop(0))
        ready = [(pair, turn) for pair, turn in running if all((pair, n) in done for n in range(turn))]
        if not ready:
            return False
        finished = ready[rng.integers(len(ready))]
        running.remove(finished)
        done.add(finished)
    return True


@needs_mosaic
@pytest.mark.parametrize("resident", [1, 2, 7])
def test_tickets_make_progress_where_indices_would_deadlock(resident):
    """Tickets count up in whatever order programs start. Their indices could come in any order."""
    from cubit_jax.ops.mosaic.programs import place

    rng, pairs, blocks = np.random.default_rng(0), 5, 12
    by_ticket = list(map(tuple, np.stack(place(np.arange(pairs * blocks, dtype=np.int32), pairs, blocks, 24), 1)))
    by_index = [by_ticket[index] for index in rng.permutation(pairs * blocks)]
    assert all(finishes(by_ticket, resident, rng) for _ in range(10))
    assert not finishes(by_index, resident, rng)


def run_wait(times, succeeds_at=None):
    """Emulate a wait's PTX, with one attempt at each of `times`. Returns how it ended, and after how many seconds."""
    from cubit_jax.ops.mosaic.sync import _until

    lines = [line.strip(" ;").replace(",", "").split() for line in _until("attempt;").splitlines()]
    operations = {"mov.u32": int, "add.u32": operator.add, "setp.ne.u32": operator.ne, "setp.ge.u32": operator.ge}
    times, registers, counter = iter(times), {}, 0
    while lines[counter] != ["DONE:"]:
        code, *operands = lines[counter]
        counter += 1
        if code.startswith("@"):
            if not registers[code[1:]]:
                continue
            code, *operands = operands
        if code == "attempt":
            now = next(times)
            registers["done"] = succeeds_at is not None and now >= succeeds_at
            registers["%globaltimer_hi"] = int((1.8e9 + now) * 1e9) >> 32
        elif code == "trap":
            return "trap", now
        elif code == "bra":
            counter = lines.index([operands[0] + ":"])
        elif code not in ("{", ".reg", "AGAIN:"):
            registers[operands[0]] = operations[code](*(int(registers.get(x, x)) for x in operands[1:]))
    return "done", now


@needs_mosaic
def test_a_wait_traps_after_half_a_minute_but_outlasts_a_pause():
    for first in np.linspace(0, 4.3, 12):
        end, time = run_wait(itertools.count(first, 0.05))
        assert end == "trap"
        assert 30 <= time - first <= 35
    assert run_wait(itertools.count(), succeeds_at=29) == ("done", 29)
    assert run_wait([0, 3600, 3601, 7200, 7201], succeeds_at=7201) == ("done", 7201)


@needs_mosaic
def test_the_awaited_block_is_no_farther_than_the_one_read():
    from cubit_jax.ops.mosaic.programs import awaited

    distances = np.arange(2, 5000)
    assert ((awaited(distances) >= 1) & (awaited(distances) <= distances)).all()


def test_unsupported_heads_are_refused():
    for dim, dtype in ((64, "float32"), (32, "bfloat16")):
        with pytest.raises(ValueError, match=f"64 or 128, not {dtype} heads of size {dim}"):
            ops.krr_solve(*heads("krr", 8, dim=dim, dtype=dtype), implementation="mosaic_gpu")
