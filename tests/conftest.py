import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest

# No test may probe a cloud's metadata address.
os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:  # The hub's client overflows on one of 25 days or more.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")  # The tests' time goes on compiling.
if not (find_spec("jax_plugins") or find_spec("libtpu")):  # Commands refuse a CPU on a machine that has an idle GPU.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax

jax.config.update("jax_num_cpu_devices", 8)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps tests out of the user's cache, and lets them share compiled programs."""
    os.environ["CUBIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    jax.config.update("jax_compilation_cache_dir", os.environ["CUBIT_CACHE"] + "/xla")


@pytest.fixture
def shared():
    """The reference material beside the checkout. Tests that use it are marked slow."""
    path = Path(__file__).parents[2] / "shared"
    if not path.is_dir():
        pytest.skip("../shared is absent")
    return path


@pytest.fixture
def h100(monkeypatch, tmp_path):
    from cubit_jax.ops import choice, trial
    from tests.pretend import pretend_h100

    def forget():
        jax.clear_caches()
        choice._first_sound.cache_clear()
        trial._fault.cache_clear()

    monkeypatch.setenv("CUBIT_CACHE", str(tmp_path / "cache"))
    pretend_h100(monkeypatch.setattr)
    forget()
    yield forget
    forget()


@pytest.fixture
def cudnn_without_devices(monkeypatch):
    """JAX lowers cuDNN's calls only for a mesh that has devices, though it makes no use of them."""
    from jax._src import dispatch
    from jax._src.cudnn import fused_attention_stablehlo  # noqa: F401

    monkeypatch.setattr(dispatch, "prim_requires_devices_during_lowering", set())
