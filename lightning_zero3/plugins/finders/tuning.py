"""Makes Lightning's own finders work with a strategy that is a `DDPStrategy` even on one device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_warn

from lightning_zero3.plugins.lightning_private import (
    around_tuners_batch_size_check,
    distributed_only_on_several_devices,
    is_tuners,
)
from lightning_zero3.plugins.wrapping import running_within

Finder = BatchSizeFinder | LearningRateFinder


def finders_of(trainer: Trainer) -> list[Finder]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Finder)]  # type: ignore[attr-defined]


def is_tuners_run(trainer: Trainer) -> bool:
    """Whether this `fit` is only a `Tuner`'s search, which leaves by an exception."""
    return any(map(is_tuners, finders_of(trainer)))


def check_finders(trainer: Trainer, in_child_process: bool) -> None:
    """Report two ways in which the finders of Lightning 2.6 go wrong, under DDP too."""
    if in_child_process and is_tuners_run(trainer):
        raise RuntimeError(
            "`Tuner` cannot get its result back from spawned or forked ranks. Use `Zero3Strategy(auto_lr_find=True)`, "
            "or tune on one device."
        )
    if trainer.ckpt_path and (finders := finders_of(trainer)):
        rank_zero_warn(
            f"After its search, `{type(finders[0]).__name__}` makes Lightning drop the optimizer's state and the step "
            f"count in {trainer.ckpt_path}. Leave the callback out to resume. `auto_lr_find` steps aside by itself."
        )


@contextmanager
def batch_size_finder_allowed(trainer: Trainer) -> Iterator[None]:
    """Let `BatchSizeFinder` run on one device. Enter it before the callbacks' `setup`."""
    with ExitStack() as stack:
        for finder in finders_of(trainer):
            if isinstance(finder, BatchSizeFinder):
                stack.enter_context(
                    running_within(finder, "setup", partial(distributed_only_on_several_devices, trainer))
                )
        yield


def allow_tuner_on_one_device(strategy_class: type[Strategy]) -> None:
    """Let `Tuner.scale_batch_size` run on one device. Its check is wrapped, as it runs before any strategy hook."""
    around_tuners_batch_size_check(
        lambda trainer: (
            distributed_only_on_several_devices(trainer)
            if isinstance(trainer.strategy, strategy_class)
            else nullcontext()
        )
    )
