import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest

from cubit_jax.config.schema import load_config
from cubit_jax.train.job import train

TINY = (
    "model.layers=1 model.width=32 model.heads=4 model.implementation=dense data.seq_len=32 data.batch_size=8 "
    "train.steps=60 train.log_every=1 train.validate_every=25 train.validation_batches=1 checkpoint.every=5"
)
SHORT = "train.steps=12", "checkpoint.every=4", "checkpoint.keep=2", "checkpoint.milestones=3"


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    """A tiny model on about 30 steps' worth of text, so that a run reaches its second epoch."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("corpus") / "words.jsonl"
    words = ["ridge", "kernel", "solve", "token", "mixer", "and", "of", "the"]
    path.write_text("".join(json.dumps({"text": " ".join(rng.choice(words, 25))}) + "\n" for _ in range(60)))
    return [*TINY.split(), f"data.path={path}"]


@pytest.fixture(scope="session")
def tiny(settings):
    return lambda *overrides: load_config("demo", [*settings, *overrides])


@pytest.fixture(scope="session")
def finished(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert train(tiny(*SHORT), folder) == (12, 0)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


def _logged(folder, key="loss"):
    lines = []
    with suppress(FileNotFoundError):
        lines = (folder / "metrics.jsonl").read_text().split("\n")[:-1]
    return [(line["step"], line[key]) for line in map(json.loads, lines) if key in line]


@pytest.fixture(scope="session")
def logged():
    return _logged


class Job:
    """Real processes of one `cubit` command. `prelude` is Python that the last of them runs first.

    They all run `everywhere`.
    """

    def __init__(self, arguments, folder, processes=1, prelude="", everywhere=""):
        self.folder, self.processes, self.logs = folder, [], []
        with socket.create_server(("127.0.0.1", 0)) as server:
            cluster = {"CUBIT_COORDINATOR": f"127.0.0.1:{server.getsockname()[1]}", "CUBIT_PROCESSES": str(processes)}
        for index in range(processes):
            env = os.environ | (cluster | {"CUBIT_PROCESS_ID": str(index)} if processes > 1 else {})
            first = everywhere + prelude if index == processes - 1 else everywhere
            code = f"{first}\nfrom cubit_jax.cli import main; raise SystemExit(main())"
            self.logs.append(folder.with_name(f"{time.time_ns()}.log"))
            with self.logs[-1].open("w") as log:
                command = [sys.executable, "-c", code, *map(str, arguments)]
                self.processes.append(
                    subprocess.Popen(command, env=env | {"JAX_PLATFORMS": "cpu"}, stdout=log, stderr=log)
                )

    @property
    def output(self):
        return "".join(log.read_text() for log in self.logs)

    def until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline and all(p.poll() is None for p in self.processes), self.output
            time.sleep(0.005)
        return self

    def until_step(self, step):
        return self.until(lambda: any(logged >= step for logged, _ in _logged(self.folder)))

    def wait(self):
        try:
            return [process.wait(300) for process in self.processes]
        except subprocess.TimeoutExpired:
            pytest.fail(f"The job hangs after:\n{self.output[-2000:]}")

    def finish(self):
        assert not any(self.wait()), self.output
        return self

    def kill(self):
        for process in self.processes:
            process.kill()
        self.wait()


@pytest.fixture(scope="module")
def command():
    jobs = []

    def start(*args, **options):
        jobs.append(Job(*args, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture(scope="module")
def job(command, settings):
    def start(folder, *overrides, **options):
        return command(["train", "demo", *settings, *overrides, "--run-dir", folder], folder, **options)

    return start
