"""Stand-ins for the trainer and for the cluster's commands, and a launcher in a process of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

# In place of the interpreter. PLAN[start][process] is an exit code, "late 2", "train" or "freeze".
WORKER = """
import json, os, pathlib, signal, sys, time
if sys.argv[1:4] != ["-m", "cubit_jax", "train"]:
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
folder, index = pathlib.Path(os.environ["RECORDS"]), int(os.environ["CUBIT_PROCESS_ID"])
start, plan = len(list(folder.glob(f"*-{index}.json"))), json.loads(os.environ["PLAN"])
action, caught = plan[min(start, len(plan) - 1)][index], []
for number in signal.SIGTERM, signal.SIGINT:
    signal.signal(number, lambda number, _: caught.append(number))
env = {key: value for key, value in os.environ.items() if key.startswith(("CUBIT_", "JAX_"))}
(folder / f"{index}.tmp").write_text(json.dumps({"argv": sys.argv[4:], "env": env, "pid": os.getpid()}))
(folder / f"{index}.tmp").rename(folder / f"{start}-{index}.json")
if action == "freeze":
    os.kill(os.getpid(), signal.SIGSTOP)
if action == "late 2":
    time.sleep(0.2)
    sys.exit(2)
if action == "train":
    while not caught:
        time.sleep(0.01)
    time.sleep(0.2)
    (folder / f"saved-{index}").write_text(json.dumps(caught))
    sys.exit(143)
sys.exit(action)
"""
PRELUDE = """
import sys
from cubit_jax.launchers import local, slurm, supervisor, tpu
from cubit_jax.launchers.job import Job
supervisor.LINGER, sys.executable = 1, {python!r}
supervisor.PAUSES = {pauses!r}
"""


class Rig:
    AWKWARD = (
        'data.path=my books/it\'s "here"  now',
        "a=$(touch injected) `touch injected` $HOME $$ ${x} @@grace",
        "b=100% %j \\n \\ ; & # * é 😀",
        "c=one\n#SBATCH --hold\n#PBS -h\r\ntwo\n",
    )

    def __init__(self, folder):
        self.folder, self.launchers = folder, []
        self.python = self.tool("stand-in", WORKER)

    def tool(self, name, source):
        path = self.folder / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!{sys.executable}\n{source}")
        path.chmod(0o755)
        return str(path)

    def start(self, command, plan, pauses=(0,), **env):
        if isinstance(command, str):
            prelude = PRELUDE.format(python=self.python, pauses=pauses)
            command = [sys.executable, "-c", f"{prelude}sys.exit({command})"]
        env = os.environ | {"PLAN": json.dumps(plan), "PYTHONPATH": str(Path(__file__).parents[2])} | env
        self.launchers.append(subprocess.Popen(command, env=env, start_new_session=True))
        return self.launchers[-1]

    def records(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("*-*.json"))]

    def saves(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("saved-*"))]

    def until(self, condition, patience=60):
        deadline = time.monotonic() + patience
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def started(self, count):
        self.until(lambda: len(self.records()) == count)

    def workers_gone(self):
        pids = ",".join(str(record["pid"]) for record in self.records())
        states = subprocess.run(["ps", "-o", "stat=", "-p", pids], capture_output=True, text=True).stdout.split()
        return all(state.startswith("Z") for state in states)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("RECORDS", str(tmp_path))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    rig = Rig(tmp_path)
    for name in ("gcloud", "sbatch", "srun", "scontrol", "squeue"):  # A test never reaches the real ones.
        rig.tool(name, "raise SystemExit(99)")
    yield rig
    for launcher in rig.launchers:
        with suppress(ProcessLookupError):
            launcher.send_signal(signal.SIGKILL)
        launcher.wait()
    assert not (tmp_path / "injected").exists()


@pytest.fixture
def fan_out():
    """Source that runs `command` twice as srun and gcloud do: no signal is passed on, and one code comes back."""
    return """
def fan_out(command, env):
    import os, subprocess
    tasks = [subprocess.Popen(command, env=os.environ | env(i), start_new_session=True) for i in range(2)]
    codes = [task.wait() for task in tasks]
    raise SystemExit(next(filter(None, codes), 0))
"""
