"""Lightning's range test, on the loss of the global batch."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder
from torch import Tensor

from lightning_zero3.checkpoint import files
from lightning_zero3.plugins.finders.curve import Curve, has_blown_up
from lightning_zero3.plugins.lightning_private import around_last_hooks_before_update, checkpoint_connector
from lightning_zero3.plugins.wrapping import overriding

STEPS = 100  # From a rate of 1e-8 to 1.


def search(trainer: Trainer, control_steps: int | None = None) -> Curve:
    """Run the range test. With `control_steps`, take only so many, and leave the weights where they are. Collective."""
    assert trainer.model is not None
    finder = LearningRateFinder(num_training_steps=STEPS, update_attr=False, early_stop_threshold=None)
    module, recorder = trainer.lightning_module, _Recorder(trainer, control_steps)
    with (
        trainer.model.register_forward_hook(recorder.note_loss),
        overriding(module, "lr_scheduler_step", partial(LightningModule.lr_scheduler_step, module)),
        around_last_hooks_before_update(trainer, recorder.before_update),
        _failing_alone(trainer),
    ):
        finder.lr_find(trainer, module)
    return Curve(np.array(recorder.rates), np.array(recorder.losses))


@contextmanager
def _failing_alone(trainer: Trainer) -> Iterator[None]:
    """Raise a rank's failure at once. Lightning would first restore its checkpoint, which needs all ranks."""
    connector, run, failures = checkpoint_connector(trainer), trainer.fit_loop.run, []
    restore = connector.restore

    def run_and_note() -> None:
        try:
            run()
        except BaseException as error:
            failures.append(error)
            raise

    def restore_or_raise(path: str) -> None:
        if failures and trainer.world_size > 1:
            with suppress(OSError):  # Another rank may be removing it.
                files.remove(path)
            raise failures.pop()
        restore(path)

    with overriding(trainer.fit_loop, "run", run_and_note), overriding(connector, "restore", restore_or_raise):
        yield


class _Recorder:
    """Notes each step's rate, and its loss as the mean over all ranks and the step's batches."""

    def __init__(self, trainer: Trainer, control_steps: int | None) -> None:
        self._trainer, self._control_steps = trainer, control_steps
        self.rates: list[float] = []
        self.losses: list[float] = []
        self._step, self._batches = -1, list[float]()

    def note_loss(self, wrapper: torch.nn.Module, inputs: Any, output: Any) -> None:
        loss, strategy = output.get("loss") if isinstance(output, Mapping) else output, self._trainer.strategy
        if self._step != self._trainer.global_step:
            self._step, self._batches = self._trainer.global_step, []
        if isinstance(loss, Tensor):
            own = loss.detach().to(strategy.root_device, torch.promote_types(loss.dtype, torch.float32), copy=True)
            self._batches.append(float(strategy.reduce(own)))

    @contextmanager
    def before_update(self) -> Iterator[None]:
        """Put the search's rate back after the module's hooks, which may write their own schedule into the groups."""
        yield
        trainer, scheduler = self._trainer, self._trainer.lr_scheduler_configs[0].scheduler
        rate = float(scheduler.get_last_lr()[0])
        for group in scheduler.optimizer.param_groups:
            group["lr"] = rate if self._control_steps is None else 0.0
        if self._batches and rate not in self.rates[-1:]:  # An optimizer may call its closure several times.
            loss = sum(self._batches) / len(self._batches)
            trainer.should_stop |= has_blown_up([*self.losses, loss]) or len(self.losses) + 1 == self._control_steps
            if math.isfinite(loss):
                self.rates.append(rate)
                self.losses.append(loss)
