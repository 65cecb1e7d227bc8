"""Kills a job at random, restarts it on another number of processes, and compares it with an unbroken run.

python benchmarks/soak.py [KILLS]
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

KILLS = int(sys.argv[1]) if len(sys.argv) > 1 else 50
STEPS = 12 * KILLS
SETTINGS = f"""demo model.layers=1 model.width=32 model.heads=2 data.seq_len=32 data.batch_size=8
    train.steps={STEPS} train.log_every=1 train.validation_batches=1 checkpoint.every=3 checkpoint.keep=2"""


def launch(folder: Path, processes: int) -> subprocess.Popen:
    command = ["launch", "local", *SETTINGS.split(), "--run-dir", str(folder), "--processes", str(processes)]
    with folder.with_suffix(".log").open("a") as log:
        return subprocess.Popen([sys.executable, "-m", "cubit_jax", *command], stdout=log, stderr=log)


def losses(folder: Path) -> list[tuple[int, float]]:
    path = folder / "metrics.jsonl"
    lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else ())
    return [(line["step"], line["loss"]) for line in lines if "loss" in line]


def main(root: Path) -> None:
    rng, broken, processes = random.Random(0), root / "broken", 1
    assert launch(root / "unbroken", 1).wait() == 0
    for kill in range(KILLS):
        processes = rng.choice([n for n in (1, 1, 1, 2, 2, 2, 4) if n != processes])
        job, target = launch(broken, processes), len(losses(broken)) + rng.randrange(1, 9)
        deadline = time.monotonic() + (rng.uniform(1, 10) if rng.random() < 0.25 else 300)  # Some while starting.
        while len(losses(broken)) < target and time.monotonic() < deadline:
            assert job.poll() is None, broken.with_suffix(".log").read_text()[-3000:]
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.3))
        victims = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        for victim in victims:
            victim.send_signal(signal.SIGKILL)
        job.wait()
        print(f"kill {kill + 1}: {processes} process(es), at step {len(losses(broken))}", flush=True)
    assert launch(broken, 1).wait() == 0
    got, want = losses(broken), losses(root / "unbroken")
    assert [step for step, _ in got] == list(range(1, STEPS + 1)), "a step is missing, or logged twice"
    assert not (broken / "damaged").exists(), "a kill left a damaged checkpoint"
    worst = max(abs(a - b) for (_, a), (_, b) in zip(got, want, strict=True))
    print(f"final loss {got[-1][1]:.6f}, unbroken {want[-1][1]:.6f}; largest difference at any step {worst:.1e}")
    assert worst < 1e-3


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["CUBIT_CACHE"] = temporary
        main(Path(temporary))
