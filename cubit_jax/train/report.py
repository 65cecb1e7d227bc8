"""What a run tells the terminal and its log. Only the leader speaks."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import jax
from jax import Array

from cubit_jax.data.corpus import Corpus
from cubit_jax.ops import choice
from cubit_jax.parallel.cluster import is_leader, say
from cubit_jax.run.metrics import Metrics
from cubit_jax.run.tracker import Tracker
from cubit_jax.train.peak import peak_flops
from cubit_jax.train.start import Start
from cubit_jax.train.step import Trainer
from cubit_jax.util.progress import progress


class Report:
    def __init__(self, trainer: Trainer, begin: Start, corpus: Corpus, confirm: Callable[[], None]):
        config, model, step, seconds = trainer.config, trainer.model, begin.step, begin.seconds
        self.seconds = seconds
        """Time spent in steps and saves, over all the run's jobs. Compiling and validating are left out."""
        self._train, self._tokens = config.train, config.data.batch_size * config.data.seq_len
        self._logged, self._stack, self._log = (step, seconds), ExitStack(), None
        self._tracker: Tracker | None = None
        self.resume_clock()
        if not is_leader():
            return
        self._flops = model.flops_per_token(config.data.seq_len)
        self._peak_rate = peak_flops(model.dtype.name) / self._flops
        axes = ", ".join(f"{axis} {size}" for axis, size in trainer.mesh.shape.items() if size > 1)
        say(corpus.describe(config.train.steps))
        say(
            f"{' and '.join(config.model.mixers)}: {model.parameter_count():,} parameters, {model.dtype.name}, "
            f"implementation {trainer.implementation}\n"
            f"{trainer.mesh.size} x {jax.devices()[0].device_kind}{axes and f' ({axes})'}, "
            f"{self._tokens:,} tokens a step\n{trainer.strategy}"
        )
        if config.optimizer.schedule == "wsd" and not any(trainer.custom):
            rise, held = config.optimizer.warmup_steps, config.optimizer.last_undecayed(config.train.steps)
            say(f"The rate rises until step {rise:,} (optimizer.warmup_steps), and decays after step {held:,}.")
        if advice := choice.advice(config.model.implementation, trainer.cases, trainer.mesh.abstract_mesh):
            say(advice)
        self._log = self._stack.enter_context(closing(Metrics(begin.run.folder, step, confirm)))
        if project := config.train.wandb:
            self._tracker = self._stack.enter_context(closing(Tracker(begin.run.folder, project, begin.run.settings())))
        self._show = self._stack.enter_context(progress("step", config.train.steps, step, quiet=0))

    def resume_clock(self) -> None:
        self._ticked = time.perf_counter()

    def step(self, step: int, metrics: dict[str, Array]) -> None:
        self.seconds += time.perf_counter() - self._ticked
        self.resume_clock()
        if skipped := int(metrics["skipped"]):
            say(f"Step {step} is skipped: its loss or gradient is not finite")
        due = skipped or step % self._train.log_every == 0 or step in (1, self._train.steps)
        if not self._log or not due:
            return
        steps_a_second = (step - self._logged[0]) / (self.seconds - self._logged[1])
        self._logged, rate = (step, self.seconds), steps_a_second * self._tokens
        values = {name: value.item() for name, value in jax.device_get(metrics).items()}
        self._record(step, values | {"tokens_per_second": rate, "mfu": rate / self._peak_rate})
        self._show(step, f"loss {values['loss']:.4f}  {rate:,.0f} tokens/s", steps_a_second)

    def validation(self, step: int, losses: dict[str, float]) -> None:
        """With several corpora, `validation_loss` is their plain mean."""
        values = {"validation_loss": statistics.fmean(losses.values())}
        if len(losses) > 1:
            values |= {f"validation_loss/{name}": loss for name, loss in losses.items()}
        if self._log:
            self._record(step, values)
            say(f"step {step:,}  " + "  ".join(f"{name} {loss:.4f}" for name, loss in values.items()))
        self.resume_clock()

    def _record(self, step: int, values: dict[str, float]) -> None:
        tokens = step * self._tokens
        values = values | {"tokens": tokens, "flops": float(tokens * self._flops), "seconds": self.seconds}
        for log in self._log, self._tracker:
            if log:
                log.log(step, values)

    def sync(self) -> None:
        if self._log:
            self._log.sync()

    def close(self) -> None:
        self._stack.close()
