"""Which back end is taken, and that an unsound one never is."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from cubit_jax import ops
from cubit_jax.ops import choice, private, trial, verdict
from cubit_jax.ops.backends import Case
from tests.ops.test_mixers import assert_close, inputs, needs_mosaic, on_cpu, with_gradients

pytestmark = on_cpu
CASE = Case("krr", "bfloat16", 64, 1024, True)
HERE = jax.sharding.get_abstract_mesh()


def absent(kind, platform="gpu"):
    return AbstractMesh((1,), ("data",), abstract_device=AbstractDevice(kind, 1, platform))


@pytest.mark.parametrize(
    ("mesh", "changes", "expected"),
    [
        (HERE, {}, "xla"),
        (absent("NVIDIA H100 NVL"), {}, "flash"),
        (absent("NVIDIA A100-SXM4-80GB"), {"kind": "attention", "length": 65_537}, "flash"),
        (absent("NVIDIA H100 80GB HBM3"), {"dtype": "float32"}, "xla"),
        (absent("NVIDIA H100 80GB HBM3"), {"dim": 36}, "xla"),
        (absent("NVIDIA H100 80GB HBM3"), {"window": 64}, "flash"),
        (absent("Tesla T4"), {}, "xla"),
        (absent("TPU v5", "tpu"), {"kind": "delta"}, "flash"),
        (absent("TPU v5", "tpu"), {"checked_shard_map": True}, "xla"),
    ],
)
def test_auto_goes_by_the_meshs_devices(mesh, changes, expected):
    assert choice.choose("auto", replace(CASE, **changes), mesh) == expected


def test_a_back_end_that_cannot_serve_says_what_it_needs():
    with pytest.raises(ValueError, match="'flash' needs a TPU, or an NVIDIA GPU from Ampere on, not Tesla T4"):
        choice.choose("flash", CASE, absent("Tesla T4"))
    with pytest.raises(ValueError, match="'flash' needs bfloat16 heads"):
        choice.choose("flash", replace(CASE, dtype="float32"), absent("NVIDIA H100"))


@pytest.mark.parametrize("fault", ["wrong", "raises"])
@pytest.mark.slow
def test_a_caller_is_protected_from_a_faulty_kernel(fault, h100, monkeypatch, caplog):
    sound = private.cudnn

    def faulty(mask_type, **arrays):
        if fault == "raises":
            raise RuntimeError("no engine\nat length")
        unpadded = {name: x for name, x in arrays.items() if "seqlen" not in name}
        return sound("NO_MASK" if mask_type == "PADDING" else mask_type, **unpadded)

    monkeypatch.setattr(private, "cudnn", faulty)
    segments = (jax.numpy.arange(200) >= 100).astype("int32")[None]
    solve, args = partial(ops.krr_solve, segment_ids=segments), inputs("krr", 200, 64, 1, 1, "bfloat16")
    assert_close(*(with_gradients(partial(solve, implementation=name), args)[:3] for name in ("auto", "dense")), 2e-2)
    (message,) = (record.message for record in caplog.records if record.name == "cubit_jax")
    assert "'flash' is unsound for krr" in message and message.endswith("Taking 'xla' instead.")
    assert ("RuntimeError: no engine." if fault == "raises" else "from float32") in message
    with pytest.raises(ValueError, match=r"'flash' is unsound.*'auto' takes"):
        solve(*args, implementation="flash")


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 2), ("bfloat16", 256), ("float32", 64), ("float64", 10)])
def test_the_trial_passes_sound_code_at_any_head_size(dtype, dim):
    for kind in "krr", "delta", "attention":
        assert trial.fault("xla", Case(kind, dtype, dim, 100, True), jax.devices()[0]) is None


@needs_mosaic
def test_mosaic_gpu_is_taken_only_where_it_passed_and_was_faster(h100, monkeypatch):
    monkeypatch.setattr(trial, "fault", lambda *_: None)
    device, long = jax.devices()[0], replace(CASE, length=8192)
    timings = [verdict.Timing(CASE, {"flash": 3, "mosaic_gpu": 1}), verdict.Timing(long, {"flash": 5, "mosaic_gpu": 9})]

    def taken(outcomes, key=None):
        path = verdict.save(key or verdict.key(device), verdict.Verdict(outcomes, timings))
        choice._first_sound.cache_clear()
        cases = replace(CASE, length=2000), long, replace(CASE, dim=128), replace(CASE, kind="delta")
        return path, [choice.choose("auto", case, HERE) for case in cases]

    assert "cubit check" in choice.advice("auto", [CASE], HERE)
    for changed in "kernels", "jax", "device":
        assert set(taken({"mosaic_gpu": "pass"}, verdict.key(device) | {changed: "other"})[1]) == {"flash"}
    assert set(taken({"mosaic_gpu": "unproven"})[1]) == {"flash"}
    assert set(taken({"mosaic_gpu": "wrong", "flash": "wrong"})[1]) == {"xla"}
    path, names = taken({"mosaic_gpu": "pass", "flash": "pass"})
    assert names == ["mosaic_gpu", "flash", "flash", "flash"] and choice.advice("auto", [CASE], HERE) is None
    path.write_text(path.read_text()[:50])
    assert verdict.load(device) is None


HOST = """
import sys, jax
address, index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address)
from tests.pretend import pretend_h100
from cubit_jax import ops
from cubit_jax.ops import backends, trial, verdict
pretend_h100(setattr)
case = backends.Case("krr", "bfloat16", 64, 128, False)
trial.fault = lambda name, *_: "planted" if (name, index) == ("flash", 1) else None
fast = verdict.Verdict({"mosaic_gpu": "pass"}, [verdict.Timing(case, {"mosaic_gpu": 1})])
verdict.load = lambda _: fast if index == 0 else None
backends.mix = lambda name, kind, x, window: print("took", name) or x.v
with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("data",))):
    x = jax.ShapeDtypeStruct((2, 128, 1, 64), "bfloat16")
    jax.eval_shape(lambda x: ops.krr_solve(x, x, 1.0, 0.0), x)
"""


@pytest.mark.slow
def test_hosts_choose_alike_when_one_has_a_verdict_and_the_other_a_fault(request):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": request.config.rootpath}
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    hosts = [subprocess.Popen([sys.executable, "-c", HOST, address, index], env=env, **options) for index in "01"]
    try:
        first, second = (host.communicate(timeout=120)[0] for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert "took xla" in first and "took xla" in second, first + second
    assert "it failed on another host" in first and "planted" in second
