"""Starting JAX: on the devices that were meant, and with peers that are late, absent or behind a proxy."""

import os
import signal
import socket
import subprocess
import sys

import jax
import pytest

from cubit_jax.parallel import accelerator, joining
from cubit_jax.util.errors import PassingError, UserError

JOIN = "import jax; from cubit_jax.parallel import joining\n{before}\njoining.join()\n{after}"
PLUGIN = "def initialize(): raise RuntimeError('CUDA driver version is insufficient')"
OURS = "CUBIT_ACCELERATOR", "CUBIT_CLUSTER", "CUBIT_COORDINATOR", "CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The /dev of a machine on which nobody chose a platform, and JAX came up on the CPU."""
    for name in OURS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(accelerator, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(accelerator, "entry_points", lambda group: [])
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    before = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", None)
    yield tmp_path
    jax.config.update("jax_platforms", before)


@pytest.fixture
def worker(tmp_path):
    """Starts one process of a job of two."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"CUBIT_COORDINATOR": f"127.0.0.1:{probe.getsockname()[1]}", "CUBIT_PROCESSES": "2"}
    job |= {"JAX_PLATFORMS": "cpu", "CUBIT_CACHE": str(tmp_path / "cache")}
    processes = []

    def start(index, before="", after="", **env):
        env = os.environ | job | {"CUBIT_PROCESS_ID": str(index)} | env
        command = [sys.executable, "-c", JOIN.format(before=before, after=after)]
        processes.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def finish(process, code=0):
    out, err = process.communicate(timeout=120)
    assert process.returncode == code, err
    assert "Traceback" not in err
    return out + err


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("CUBIT_ACCELERATOR", "gpu", r"for GPUs.*plug-in is not installed.*cuda12"),
        ("CUBIT_LOCAL_DEVICES", "0", "for GPUs"),
        ("CUBIT_CLUSTER", "tpu", r"for a TPU.*\[tpu\]"),
    ],
)
def test_a_launchers_accelerator_is_required_unless_the_cpu_is_meant(machine, monkeypatch, name, value, message):
    accelerator.start_devices()
    monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=f"(?s){message}.*JAX_PLATFORMS=cpu"):
        accelerator.start_devices()
    jax.config.update("jax_platforms", "cpu")
    accelerator.start_devices()


@pytest.mark.parametrize("evidence", ["nvidia3", "nvidia-smi"])
def test_a_gpu_that_jax_cannot_use_is_refused_unless_it_is_hidden(machine, monkeypatch, evidence):
    (machine / evidence).write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100'")
    (machine / evidence).chmod(0o755)
    with pytest.raises(UserError, match="has an NVIDIA GPU"):
        joining.join()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    joining.join()
    monkeypatch.setenv("CUBIT_ACCELERATOR", "gpu")
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES hides"):
        joining.join()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    joining.join()


def test_a_tpu_that_jax_cannot_use_is_refused(machine, monkeypatch):
    from jax._src import hardware_utils, xla_bridge

    jax.devices()
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: False)
    monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (4, None))
    monkeypatch.setattr(jax, "default_backend", lambda: xla_bridge._suggest_missing_backends() or "cpu")
    with pytest.raises(UserError, match="has a TPU"):
        accelerator.start_devices()


@pytest.mark.parametrize(("cause", "kind"), [("DEADLINE_EXCEEDED: topology", PassingError), ("no cuDNN", UserError)])
def test_devices_that_fail_to_start_are_explained(machine, monkeypatch, cause, kind):
    def fail():
        raise RuntimeError(f"Unable to initialize backend 'cuda': {cause}")

    monkeypatch.setattr(jax, "default_backend", fail)
    with pytest.raises(kind, match=cause):
        accelerator.start_devices()


@pytest.mark.parametrize(
    ("name", "value"), [("CUBIT_COORDINATOR", "127.0.0.1"), ("CUBIT_PROCESS_ID", "2"), ("CUBIT_JOIN_TIMEOUT", "1h")]
)
def test_a_wrong_variable_is_named(monkeypatch, name, value):
    for pair in (
        ("CUBIT_COORDINATOR", "127.0.0.1:1"),
        ("CUBIT_PROCESSES", "2"),
        ("CUBIT_PROCESS_ID", "0"),
        (name, value),
    ):
        monkeypatch.setenv(*pair)
    with pytest.raises(UserError, match=name):
        joining.join()


@pytest.mark.slow
def test_a_plugin_that_fails_on_one_host_ends_the_job_with_its_cause(worker, tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/broken.py").write_text(PLUGIN)
    before = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\nimport jax_plugins\n"
    before += "from jax._src import xla_bridge; xla_bridge.jax_plugins = jax_plugins"
    worker(0, after="import time; time.sleep(600)")
    broken = worker(1, before, JAX_PLATFORMS="", CUBIT_ACCELERATOR="gpu")
    assert "came up on the CPU: its plug-in failed with: CUDA driver version is insufficient" in finish(broken, 2)


@pytest.mark.slow
@pytest.mark.parametrize("early", [0, 1])
def test_a_late_process_is_waited_for_and_a_proxy_is_left_to_downloads(worker, early):
    before = "joining.REMINDER = 1; real = jax.distributed.initialize\n"
    before += "jax.distributed.initialize = lambda **given: print(given['initialization_timeout']) or real(**given)"
    after = "import urllib.request; print(urllib.request.getproxies()['https'])"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        proxy = f"http://127.0.0.1:{silent.getsockname()[1]}"
        env = {"https_proxy": proxy, "http_proxy": proxy, "no_proxy": ""}
        first = worker(early, before, after, **env)
        assert any("Waiting for all 2 processes at 127.0.0.1" in line for line in first.stderr)
        second = worker(1 - early, **env)
        output = finish(first)
        finish(second)
    assert int(output.split()[0]) > 20 * 60 and proxy in output


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1])
def test_a_process_that_never_comes_is_a_passing_fault(worker, index):
    assert "waited 1 s for all 2 processes" in finish(worker(index, CUBIT_JOIN_TIMEOUT="1"), 75)


@pytest.mark.slow
def test_ctrl_c_ends_the_wait(worker):
    before = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); joining.REMINDER = 1"
    waiting = worker(0, before)
    assert any("Waiting for" in line for line in waiting.stderr)
    waiting.send_signal(signal.SIGINT)
    finish(waiting, 130)


@pytest.mark.slow
def test_every_gpu_host_compiles_though_one_has_the_program_cached(worker, tmp_path):
    """A CPU stands in for the GPU. What hangs there is one process that skips a compilation, so that is looked for."""
    before = "jax.default_backend = lambda: 'gpu'; events = []\n"
    before += "jax.monitoring.register_event_listener(lambda event, **_: events.append(event))"
    after = (
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)\n"
        "from jax.experimental.multihost_utils import sync_global_devices; sync_global_devices('a program')\n"
        "print('hit' if '/jax/compilation_cache/cache_hits' in events else 'compiled')"
    )

    def start(**env):
        hosts = [worker(i, before, after, CUBIT_CACHE=str(tmp_path / f"host{i}"), **env) for i in range(2)]
        return ["hit" in finish(host).split() for host in hosts]

    assert start(JAX_ENABLE_COMPILATION_CACHE="true") == [False, False]
    assert start(JAX_ENABLE_COMPILATION_CACHE="true") == [True, False]
    assert start() == [False, False]
