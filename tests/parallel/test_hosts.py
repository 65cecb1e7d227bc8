"""Two hosts, each a network namespace with its own cache folder, and the link between them cut."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from cubit_jax.launchers.supervisor import ORDERLY
from cubit_jax.util.errors import FINAL

pytestmark = pytest.mark.slow

ADDRESSES = "10.0.0.1", "10.0.0.2"  # Nothing else is reachable from inside the namespaces.
STEPS, SAVED = 120, 40
STATED, EXITING = 60, 10  # Seconds: the wait for a heartbeat that docs/training.md gives, and for a process to end.
IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
# A host's name is its address, which is how Gloo learns it. The host lasts until its standard input closes.
HOST = "import socket, sys; socket.sethostname(sys.argv[1]); print(flush=True); sys.stdin.read()"
NAMESPACES = "unshare", "--net", "--uts"


class Hosts:
    """Two hosts joined by veth, which last as long as `stack`."""

    def __init__(self, stack, folder):
        self.stack, self.folder, self.pids, self.workers = stack, folder, [], []
        self._add([*NAMESPACES, "--map-root-user"])
        self._add([*self.on(0), *NAMESPACES])
        self.ip(0, f"link add wire type veth peer name wire netns {self.pids[1]}")
        for index, address in enumerate(ADDRESSES):
            self.ip(index, f"address add {address}/24 dev wire")
            self.ip(index, "link set lo up")
            self.ip(index, "link set wire up")

    def _add(self, prefix):
        command = [*prefix, sys.executable, "-c", HOST, ADDRESSES[len(self.pids)]]
        host = self.stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert host.stdout.readline()
        self.pids.append(host.pid)

    def on(self, index):
        return ["nsenter", f"--target={self.pids[index]}", "--user", "--preserve-credentials", "--net", "--uts"]

    def ip(self, index, command):
        subprocess.run([*self.on(index), IP, *command.split()], check=True)

    def start(self, arguments):
        self.workers = []
        for index in range(2):
            env = {"CUBIT_COORDINATOR": f"{ADDRESSES[0]}:8476", "CUBIT_PROCESSES": "2", "CUBIT_PROCESS_ID": str(index)}
            env |= {"CUBIT_CACHE": str(self.folder / f"cache{index}"), "JAX_PLATFORMS": "cpu"}
            command = [*self.on(index), sys.executable, "-m", "cubit_jax", *arguments]
            with open(self.folder / f"{index}.log", "w") as log:
                worker = subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log)
            self.workers.append(self.stack.enter_context(worker))
            self.stack.callback(worker.kill)

    @property
    def output(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("*.log")))

    def cut_when(self, moment):
        """The workers are frozen for the cut, so that the moment cannot pass meanwhile."""
        deadline, cut = time.monotonic() + 300, False
        while not cut:
            assert time.monotonic() < deadline and all(worker.poll() is None for worker in self.workers), self.output
            if moment():
                self._signal(signal.SIGSTOP)
                if cut := moment():
                    self.ip(1, "link set wire down")
                self._signal(signal.SIGCONT)
            time.sleep(0.005)

    def _signal(self, number):
        for worker in self.workers:
            worker.send_signal(number)

    def wait(self, seconds):
        deadline = time.monotonic() + seconds
        try:
            return [worker.wait(deadline - time.monotonic()) for worker in self.workers]
        except subprocess.TimeoutExpired:
            pytest.fail(f"A worker is still there after {seconds} s:\n{self.output}")


@pytest.fixture
def namespaces():
    if not (IP and shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("needs Linux, with iproute2 and util-linux")
    command = [*NAMESPACES, "--map-root-user", IP, "link", "add", "type", "veth"]
    if (trial := subprocess.run(command, capture_output=True, text=True)).returncode:
        pytest.skip(f"this machine refuses network namespaces: {trial.stderr.strip()}")


def test_a_cut_link_ends_both_hosts_and_the_restart_matches_an_unbroken_run(
    namespaces, job, settings, logged, tmp_path
):
    overrides = f"train.steps={STEPS}", "train.validate_every=1000", "checkpoint.keep=10"
    unbroken = job(tmp_path / "unbroken", *overrides, f"checkpoint.every={SAVED}").finish().folder

    def in_a_step(run):
        return SAVED + 5 < max(logged(run), default=[0])[0] < STEPS - 5

    def in_a_save(run):
        return any(run.glob("checkpoints/*tmp*"))

    def survive(moment, every):
        folder = tmp_path / moment.__name__
        run = shutil.copytree(unbroken, folder / "run")
        for step in range(2 * SAVED, STEPS + 1, SAVED):
            shutil.rmtree(run / f"checkpoints/{step}")
        shutil.copytree(os.environ["CUBIT_CACHE"], folder / "cache0")  # One host's cache is warm.
        arguments = ["train", "demo", *settings, *overrides, f"checkpoint.every={every}", f"--run-dir={run}"]
        with ExitStack() as stack:
            hosts = Hosts(stack, folder)
            hosts.start(arguments)
            hosts.cut_when(lambda: moment(run))
            codes = hosts.wait(STATED + EXITING)
            assert not set(codes) & {*FINAL, *ORDERLY}, hosts.output  # So a launcher restarts them.
            hosts.ip(1, "link set wire up")
            hosts.start(arguments)
            assert hosts.wait(300) == [0, 0], hosts.output
            assert "Resuming from step" in hosts.output
        for key in ("loss", "validation_loss"):
            np.testing.assert_allclose(logged(run, key), logged(unbroken, key), rtol=1e-5)
        assert not (run / "damaged").exists() and not in_a_save(run)

    with ThreadPoolExecutor() as threads:  # Side by side, since most of the time goes on waiting for a heartbeat.
        list(threads.map(survive, [in_a_step, in_a_save], [1000, SAVED]))
