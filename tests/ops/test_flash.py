"""The vendors' kernels behind `flash`: emulated or interpreted on a CPU, and lowered for their platforms."""

import inspect
import re
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from cubit_jax import ops
from cubit_jax.ops import backends, private, trial
from tests.ops.test_mixers import OPS, assert_close, check, documents, inputs, kinds, on_cpu, slow, with_gradients
from tests.ops.test_mosaic import lowered

H100 = "cuda", "NVIDIA H100 80GB HBM3"


def heads(kind, length, **options):
    return inputs(kind, length, 64, dtype="bfloat16", **options)


def test_the_private_functions_take_what_we_give():
    def parameters(function):
        return [name for name in inspect.signature(function).parameters if not name.startswith("score_mod")]

    arrays = "query key value bias q_seqlen kv_seqlen q_offsets kv_offsets page_table_k page_table_v"
    options = "scale seed dropout_rate variadic_args mask_type layout sliding_window_length"
    assert parameters(private._cudnn(backward=False)) == f"{arrays} {options} is_training".split()
    assert parameters(private._cudnn(backward=True)) == f"{arrays} activation fwd_output grad_output {options}".split()
    splash = "save_residuals mask_value is_mqa block_sizes residual_checkpoint_name mask_function attn_logits_soft_cap"
    assert parameters(private._splash()) == f"{splash} interpret res do".split()


@on_cpu
@kinds
@pytest.mark.parametrize("packed", [True, slow(False)])
def test_cudnn_is_asked_the_right_questions(kind, packed, h100, monkeypatch):
    monkeypatch.setattr(trial, "fault", lambda *_: None)
    from cubit_jax.ops.flash import cudnn

    monkeypatch.setattr(cudnn, "KERNEL", cudnn.KERNEL._replace(longest_triangle=256))
    check(kind, "flash", heads(kind, 300), documents(300, mean=150) if packed else None)


@on_cpu
@pytest.mark.parametrize("kind", ["attention", slow("krr"), slow("delta")])
@pytest.mark.parametrize("packed", [True, slow(False)])
def test_splash_interpreted(kind, packed, monkeypatch):
    monkeypatch.setitem(backends._FLASH_KERNELS, "cpu", "splash")
    OPS[kind].clear_cache()
    check(kind, "flash", heads(kind, 300, heads=1), documents(300, mean=150) if packed else None)
    OPS[kind].clear_cache()


@pytest.mark.parametrize("kind", ["krr", slow("attention"), slow("delta")])
def test_documents_on_and_off_the_edges_of_blocks(kind):
    starts = [(), (128, 256), (127, 129, 255, 257), (1, 383), range(384)]
    segments = np.array([np.searchsorted(row, np.arange(384), side="right") for row in starts], np.int32)
    check(kind, "flash", inputs(kind, 384, batch=len(starts), heads=1), segments)


@pytest.mark.slow
def test_a_large_ridge_and_values_of_another_size():
    r, _, scale, ridge = inputs("krr", 200)
    solve = partial(ops.krr_solve, scale=scale, ridge=1e4 * ridge)
    args = r, inputs("krr", 200, dim=24)[1]
    assert_close(*(with_gradients(partial(solve, implementation=name), args) for name in ("flash", "dense")), 1e-4)


@kinds
def test_lowers_for_cuda_with_linear_masks_and_remat_mixes_once(kind, cudnn_without_devices):
    op = partial(OPS[kind], segment_ids=documents(4096))
    sweeps = jax.checkpoint(op, policy=jax.checkpoint_policies.save_only_these_names(ops.SAVED))
    plain, remat = (lowered(function, heads(kind, 4096), *H100, devices=2) for function in (op, sweeps))
    assert "__cudnn$fmhaSoftmaxBackward" in plain and "4096x4096xbf16" not in plain
    for call in "call @_forward", "call @_backward":
        assert plain.count(call) == remat.count(call) > 0


def test_lowers_for_cuda_under_vmap_and_a_callers_shard_map(cudnn_without_devices):
    solve = jax.vmap(partial(ops.krr_solve, scale=1.0, ridge=0.01))
    x = jax.ShapeDtypeStruct((4, 2, 256, 2, 64), "bfloat16")
    mapped = jax.shard_map(solve, in_specs=P("data"), out_specs=P("data"))
    assert "__cudnn$fmhaSoftmaxBackward" in lowered(mapped, (x, x), *H100, devices=2)


@pytest.mark.parametrize("kind", ["krr", slow("attention"), slow("delta")])
def test_lowers_for_a_tpu(kind):
    text = lowered(partial(OPS[kind], segment_ids=documents(512)), heads(kind, 512), "tpu", "TPU v5", devices=2)
    assert len(re.findall("custom_call @tpu_custom_call", text)) >= 3


def test_importing_the_operations_leaves_pallas_alone():
    code = "import sys, cubit_jax.ops; sys.exit('jax.experimental.pallas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
