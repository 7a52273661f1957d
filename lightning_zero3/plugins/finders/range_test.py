"""Lightning's range test, on the loss of the global batch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder
from torch import Tensor

from lightning_zero3.checkpoint import files
from lightning_zero3.plugins.lightning_private import around_last_hooks_before_update, checkpoint_connector
from lightning_zero3.plugins.wrapping import overriding

STEPS = 100  # From a rate of 1e-8 to 1.


def search(trainer: Trainer) -> Any:
    """Run the range test, and return the curve as Lightning's finder does. Collective."""
    assert trainer.model is not None
    finder = LearningRateFinder(num_training_steps=STEPS, update_attr=False)
    module = trainer.lightning_module
    with (
        trainer.model.register_forward_hook(_GlobalLoss(trainer)),
        overriding(module, "lr_scheduler_step", partial(LightningModule.lr_scheduler_step, module)),
        around_last_hooks_before_update(trainer, partial(_ending_at_the_curves_rate, trainer)),
        _failing_alone(trainer),
    ):
        finder.lr_find(trainer, module)
    return finder.optimal_lr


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


@contextmanager
def _ending_at_the_curves_rate(trainer: Trainer) -> Iterator[None]:
    """Put the search's rate back before an update: a module may write its own schedule into the groups."""
    yield
    scheduler = trainer.lr_scheduler_configs[0].scheduler
    for group in scheduler.optimizer.param_groups:
        group["lr"] = scheduler.get_last_lr()[0]


class _GlobalLoss:
    """A forward hook that replaces the loss's value by its mean over all ranks and the step's batches so far."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._step = trainer, -1
        self._losses: list[Tensor] = []

    def __call__(self, wrapper: torch.nn.Module, inputs: Any, output: Any) -> Any:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor):
            return output
        if self._step != self._trainer.global_step:
            self._step, self._losses = self._trainer.global_step, []
        own = loss.detach().to(self._trainer.strategy.root_device, torch.promote_types(loss.dtype, torch.float32))
        self._losses.append(self._trainer.strategy.reduce(own.clone()))
        loss = loss - loss.detach() + torch.stack(self._losses).mean(0).to(loss.device)  # The gradient stays its own.
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss
