"""Real training steps, on made-up documents."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from cubit_jax.check.parts import Result
from cubit_jax.check.timing import seconds
from cubit_jax.config.schema import Config, load_config
from cubit_jax.parallel.mesh import make_mesh, row_sharding
from cubit_jax.train.peak import peak_flops
from cubit_jax.train.step import Trainer

_STEPS = 20
_EOT = 0


def _documents(rows: int, length: int) -> np.ndarray:
    """About a row long each. A token is one of the two after the last, so there is something to learn."""
    rng = np.random.default_rng(0)
    tokens = 1 + rng.integers(1, 3, (rows, length + 1)).cumsum(1) % 32
    return np.where(rng.random(tokens.shape) < 1 / length, _EOT, tokens).astype(np.int32)


class Steps:
    """A compiled step, and one batch to repeat it on."""

    def __init__(self, config: Config, devices: list[Any]) -> None:
        self.trainer = Trainer(config, make_mesh(config, devices), _EOT)
        self.program = self.trainer.compile()

    def start(self) -> None:
        trainer, data = self.trainer, self.trainer.config.data
        self._state = trainer.initial_state()
        self._tokens = jax.device_put(_documents(data.batch_size, data.seq_len), row_sharding(trainer.mesh))
        self._requests = jax.device_put(np.zeros((trainer.mesh.size, 2), np.int32), trainer.per_device)

    def step(self) -> float:
        """The loss, or NaN if the step was skipped. It waits for the device, as the training loop does."""
        self._state, metrics, _ = self.program(self._state, self._tokens, self._requests)
        return math.nan if int(metrics["skipped"]) else float(metrics["loss"])

    def speed(self) -> Result:
        self.start()
        time, trainer, data = seconds(self.step, depth=3), self.trainer, self.trainer.config.data
        if not math.isfinite(self.step()):
            return Result("wrong", "the loss or its gradient is not finite")
        rate = data.batch_size * data.seq_len / time
        mfu = rate * trainer.model.flops_per_token(data.seq_len) / peak_flops(trainer.model.dtype.name)
        detail = f"{1e3 * time:.0f} ms, {rate:,.0f} tokens/s, {mfu:.0%} of peak; {trainer.strategy}"
        figures = {"seconds": time, "tokens_per_second": rate, "mfu": mfu, **vars(trainer.strategy)}
        return Result("pass", detail, figures)


def learn(wait_for_turn: Callable[[], None], mixer: str, width: int, length: int) -> Result:
    """A small model with default settings, on one device."""
    model = [f"model.mixer={mixer}", f"model.width={width}", f"model.heads={width // 64}", "model.vocab_size=257"]
    run = Steps(
        load_config("demo", [*model, f"data.seq_len={length}", f"train.steps={_STEPS}"]), jax.local_devices()[:1]
    )
    run.start()
    losses, trainer = [run.step() for _ in range(_STEPS)], run.trainer
    detail = f"{trainer.implementation}, {trainer.model.dtype.name}: loss {losses[0]:.2f} to {losses[-1]:.2f}"
    if not all(map(math.isfinite, losses)):
        return Result("wrong", f"{detail}, and some steps were not finite")
    figures = {"implementation": trainer.implementation, "losses": losses}
    return Result("pass" if losses[-1] < 0.75 * losses[0] else "wrong", f"{detail} in {_STEPS} steps", figures)


def speed(wait_for_turn: Callable[[], None], preset: str, mixer: str, implementation: str) -> Result:
    """A preset's step on all the devices, with the rows a device that it is meant for."""
    rows, vocab = (8, 257) if preset == "demo" else (32, 50_257)
    model = [f"model.mixer={mixer}", f"model.implementation={implementation}", f"model.vocab_size={vocab}"]
    config = load_config(preset, [*model, f"data.batch_size={rows * jax.local_device_count()}"])
    run = Steps(config, jax.local_devices())
    wait_for_turn()
    return run.speed()
