import os
from pathlib import Path

import pytest

# No test may probe a cloud's metadata address.
os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")  # The tests' time goes on compiling.

import jax

jax.config.update("jax_num_cpu_devices", 8)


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
