"""`train` as a Python function."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import optax
import pytest

from cubit_jax.run.files import saved_steps
from cubit_jax.train.job import train
from cubit_jax.util.errors import PassingError, UserError
from tests.train.conftest import SHORT


@pytest.fixture(autouse=True)
def never_exits(monkeypatch):
    monkeypatch.setattr(os, "_exit", lambda code: pytest.fail("os._exit was called"))
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    yield
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


def awkward():
    """Its state has repeated names, a random key, and arrays of two bytes."""
    rate = optax.linear_schedule(3e-3, 1e-3, 8)
    return optax.chain(optax.add_noise(1e-9, 0.5, key=0), optax.adamw(rate, mu_dtype=jnp.bfloat16))


@pytest.mark.slow
def test_any_optimizer_resumes_exactly_and_only_with_itself(tiny, tmp_path, logged):
    config, seen = tiny("train.steps=8", "checkpoint.every=4"), []
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(train, config, tmp_path / "whole", awkward(), on_step=lambda *line: seen.append(line))
    assert job.result() == (8, 0) and seen[-1][1]["loss"] < seen[0][1]["loss"]
    assert [(step, metrics["loss"]) for step, metrics in seen] == logged(tmp_path / "whole")
    with pytest.raises(ZeroDivisionError):
        train(config, tmp_path / "broken", awkward(), on_step=lambda step, _: 1 / (6 - step))
    for other, message in (None, "started with optimizer="), (optax.sgd(0.1), "another state"):
        with pytest.raises(UserError, match=message):
            train(config, tmp_path / "broken", other)
    train(config, tmp_path / "broken", awkward())
    assert logged(tmp_path / "broken") == logged(tmp_path / "whole")


@pytest.mark.slow
def test_a_schedule_replaces_the_configs(tiny, tmp_path, logged):
    train(tiny("train.steps=3"), tmp_path, schedule=lambda step: 2.0**-10 * step)
    assert logged(tmp_path, "learning_rate") == [(step, step / 1024) for step in (1, 2, 3)]


def test_a_lost_lease_raises_before_any_save(tiny, tmp_path):
    def take_over(step, _):
        (tmp_path / "lease.json").write_text(json.dumps({"id": "another", "machine": "elsewhere", "pid": 1}))

    with pytest.raises(UserError, match="taken over"):
        train(tiny(*SHORT), tmp_path, on_step=take_over)
    assert not saved_steps(tmp_path) and "why" not in json.loads((tmp_path / "stopped.json").read_text())


def test_a_stall_raises(tiny, tmp_path):
    with pytest.raises(PassingError, match="stalled while starting"):
        train(tiny(*SHORT, "train.stall_timeout=0.001"), tmp_path)
