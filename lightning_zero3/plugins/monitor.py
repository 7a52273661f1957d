"""A callback that shows where the memory is and where the time goes."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_zero3.engine.run import Run
from lightning_zero3.optim import clipping
from lightning_zero3.plugins.lightning_private import logged_step
from lightning_zero3.plugins.strategy import Zero3Strategy
from lightning_zero3.storage.waits import Cause, Stopwatch

_SETTLING_STEPS = 2  # They allocate, compile and plan, so they say nothing of the run.
_BOUND_SHARE = 0.15
_ADVICE = {
    Cause.PCIE: "PCIe. Use a larger batch or a 16-bit precision, or allow more `device_memory`.",
    Cause.CPU: "the CPU. Use a larger batch or `accumulate_grad_batches`, or give it more cores or `device_memory`.",
    Cause.DISK: "the disk. Use `accumulate_grad_batches`, allow more `host_memory`, or add a disk to `nvme_path`.",
    Cause.OPTIMIZER: "the optimizer's step. Use `accumulate_grad_batches`, or an optimizer with an elementwise kernel.",
}


@dataclass
class _Tally:
    """Sums the steps, seconds and waiting time of some training batches."""

    steps: int = 0
    seconds: float = 0.0
    lost_s: defaultdict[Cause, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, steps: int, seconds: float, lost_s: dict[Cause, float]) -> None:
        self.steps, self.seconds = self.steps + steps, self.seconds + seconds
        for cause, lost in lost_s.items():
            self.lost_s[cause] += lost


class Zero3Monitor(Callback):
    """Logs the bytes in each tier, prefetch hits, the gradients' norm and the seconds lost waiting, by cause.

    It logs rank 0's figures to every logger, each `log_every_n_steps`. At the end of a run that was bound by PCIe, the
    CPU, the disk or the optimizer's step, it gives one line of advice.
    """

    def __init__(self) -> None:
        self._run: Run | None = None
        self._stopwatch: Stopwatch | None = None
        self._recent, self._settled = _Tally(), _Tally()
        self._norms: dict[str, float] = {}
        self._reads_then = 0, 0
        self._first_step = self._step_then = 0
        self._began_s, self._every_steps = 0.0, math.inf

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(trainer.strategy, Zero3Strategy):
            rank_zero_warn(f"`Zero3Monitor` has no effect under `{type(trainer.strategy).__name__}`.")
            return
        self._run, self._stopwatch = trainer.strategy._engine.run, Stopwatch(pl_module.device)
        self._every_steps = trainer.log_every_n_steps or math.inf  # type: ignore[attr-defined]
        self._recent, self._settled = _Tally(), _Tally()
        self._first_step, self._reads_then = trainer.global_step, (0, 0)

    @override
    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._stopwatch is not None:
            self._began_s, self._step_then = time.perf_counter(), trainer.global_step
            self._stopwatch.start()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._run is not None and self._recent.steps + 1 >= self._every_steps:
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            suffix = f"/{trainer.optimizers.index(optimizer)}" if optimizer in trainer.optimizers[1:] else ""
            self._norms[f"grad_norm{suffix}"] = clipping.total_norm(self._run.hooks, parameters)

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._stopwatch is None:
            return
        self._stopwatch.stop()
        batch = int(trainer.global_step > self._step_then), time.perf_counter() - self._began_s, self._stopwatch.take()
        self._recent.add(*batch)
        if self._step_then >= self._first_step + _SETTLING_STEPS:
            self._settled.add(*batch)
        if self._recent.steps >= self._every_steps:
            metrics = {f"zero3/{name}": value for name, value in self._take_metrics(trainer).items()}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, logged_step(trainer))

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        cause, run = max(_ADVICE, key=self._settled.lost_s.__getitem__), self._settled
        if self._stopwatch is not None and run.lost_s[cause] > _BOUND_SHARE * run.seconds:
            share = run.lost_s[cause] / run.seconds
            rank_zero_info(f"lightning-zero3: {share:.0%} of the training time went to waiting for {_ADVICE[cause]}")
        self._let_go()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._let_go()

    def _take_metrics(self, trainer: Trainer) -> dict[str, float]:
        assert self._run is not None and isinstance(trainer.strategy, Zero3Strategy)
        recent, self._recent, metrics, self._norms = self._recent, _Tally(), self._norms, {}
        for tier, uses in trainer.strategy.memory_usage().items():
            metrics[f"bytes/{tier}"] = float(sum(uses.values()))
        cache, (hits_then, misses_then) = self._run.cache, self._reads_then
        hits, misses, self._reads_then = cache.hits - hits_then, cache.misses - misses_then, (cache.hits, cache.misses)
        metrics["prefetch_hits"] = hits / (hits + misses) if misses else 1.0
        metrics["step_s"] = recent.seconds / recent.steps
        return metrics | {f"wait_s/{cause.value}": recent.lost_s[cause] / recent.steps for cause in Cause}

    def _let_go(self) -> None:
        if self._stopwatch is not None:
            self._stopwatch.stop()
        self._run = self._stopwatch = None
