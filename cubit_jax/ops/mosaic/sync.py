"""How a Hopper kernel's programs take their turns, and wait for copies and for each other.

Pallas has no atomic that returns a value, and its waits never give up, so these are written in PTX. A trap stops the
launch, and JAX raises an error. The interpreter cannot run PTX: it runs programs in order, and needs no flags.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax._src.pallas.mosaic_gpu import core as gpu_core
from jax._src.pallas.mosaic_gpu import lowering
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu.utils import inline_ptx, memref_ptr
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, memref

from cubit_jax.ops.partition import on_cpu

Ref = Any

# The upper half of the GPU's nanosecond timer changes every 4.3 seconds. A wait gives up when it has seen this many
# values, which takes 30 seconds or more. A pause of any length, by a debugger or for another process, adds only one.
PATIENCE = 9


def _int32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def _until(attempt: str) -> str:
    """PTX that repeats `attempt` until it sets the predicate `done`, and traps if its patience runs out.

    Every thread must run it. Once only some can trap, ptxas no longer knows that a warp stays together, and takes up to
    40 more registers.
    """
    return f"""{{
        .reg .pred done, changed, expired;
        .reg .u32 seen, before, now;
        mov.u32 seen, 0;
        mov.u32 before, 0;
    AGAIN:
        {attempt}
        @done bra DONE;
        mov.u32 now, %globaltimer_hi;
        setp.ne.u32 changed, now, before;
        @changed add.u32 seen, seen, 1;
        mov.u32 before, now;
        setp.ge.u32 expired, seen, {PATIENCE};
        @expired trap;
        bra AGAIN;
    DONE:
    }}"""


def claim_ticket(programs: int) -> Array:
    """How many of the launch's `programs` have claimed a ticket before this one."""
    take = "{ .reg .u32 ticket; atom.relaxed.gpu.global.add.u32 ticket, [$0], 1; st.shared.u32 [$1], ticket; }"
    # A ticket past the last would mean that the counter, and so the flags, did not start at zero.
    read = f"{{ .reg .pred stale; ld.shared.u32 $0, [$1]; setp.ge.u32 stale, $0, {programs}; @stale trap; }}"
    scalar = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), layout=plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()), return_type=scalar)
    def claim(_: Any, counter: Any, shared: Any) -> mgpu.FragmentedArray:
        with mgpu.single_thread(scope=mgpu.ThreadSubset.WARPGROUP):
            inline_ptx(take, memref_ptr(counter), memref_ptr(shared), has_side_effects=True)
        mgpu.warpgroup_barrier()
        ticket = inline_ptx(read, memref_ptr(shared), result_types=_int32(), has_side_effects=True)
        return mgpu.FragmentedArray.splat(ticket, (), is_signed=True)

    counter = pl.get_global(plgpu.SemaphoreType.REGULAR((1,)))
    return pl.run_scoped(partial(claim, counter), plgpu.SMEM((1,), jnp.int32))


class Flags:
    """One flag for each block of one (row, head) `pair`, raised when the block's results are in global memory."""

    def __init__(self, pairs: int, blocks: int, pair: Array) -> None:
        self.flags: Ref = None
        if not on_cpu():
            self.flags = pl.get_global(plgpu.SemaphoreType.REGULAR((pairs, blocks))).at[pair]

    def publish(self, block: Array) -> None:
        plgpu.wait_smem_to_gmem(0)
        if self.flags is not None:
            plgpu.semaphore_signal(self.flags.at[block], memory_scope="gpu")

    def wait(self, block: Array) -> None:
        if self.flags is not None:
            _wait_for_flag(self.flags.at[block])


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
def _wait_for_flag(_: Any, flag: Any) -> None:
    poll = _until("{ .reg .u32 flag; ld.relaxed.gpu.global.u32 flag, [$0]; setp.ne.u32 done, flag, 0; }")
    inline_ptx(poll, memref_ptr(flag), has_side_effects=True)
    # The first fence orders only plain loads after the flag. The second extends that to the copy engine.
    inline_ptx("fence.acquire.gpu; fence.proxy.async.global;", has_side_effects=True)


def wait_for_copy(barriers: Ref, slot: Array | int) -> None:
    """`plgpu.barrier_wait`, with a bound."""
    if on_cpu():
        plgpu.barrier_wait(barriers.at[slot])
    else:
        _wait_for_copy.bind(barriers, jnp.int32(slot))


_wait_for_copy = Primitive("wait_for_copy")  # `inline_mgpu` takes no barriers.
_wait_for_copy.multiple_results = True
_wait_for_copy.def_effectful_abstract_eval(lambda barriers, slot: ((), {gpu_core._memory_effect}))


@lowering.register_lowering_rule(_wait_for_copy, mgpu.LoweringSemantics.Lane)
def _lower_wait_for_copy(_: Any, barriers: mgpu.BarrierRef, slot: Any) -> tuple[()]:
    barrier = barriers[lowering._as_index(slot)]
    parity, parities = barrier.update_parities(memref.load(barrier.phases, []))
    memref.store(parities, barrier.phases, [])
    poll = _until("mbarrier.try_wait.parity.shared.b64 done, [$0], $1, 10000000;")
    inline_ptx(poll, barrier.get_ptr(), arith.extui(_int32(), parity), has_side_effects=True)
    return ()
