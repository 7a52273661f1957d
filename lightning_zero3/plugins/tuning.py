"""What Lightning's own finders need from a strategy that is a `DDPStrategy` even on one device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.tuner import tuning
from lightning.pytorch.utilities import rank_zero_warn

from lightning_zero3.plugins.wrapping import running_within, setting

Finder = BatchSizeFinder | LearningRateFinder


def finders_of(trainer: Trainer) -> list[Finder]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Finder)]  # type: ignore[attr-defined]


def is_tuners_run(trainer: Trainer) -> bool:
    """Whether this `fit` is only a `Tuner`'s search, which leaves by an exception."""
    return any(finder._early_exit for finder in finders_of(trainer))


def check_finders(trainer: Trainer, in_child_process: bool) -> None:
    """Two ways in which they go wrong under DDP too, in Lightning 2.6."""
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
    """From before the callbacks' `setup`."""
    with ExitStack() as stack:
        for finder in finders_of(trainer):
            if isinstance(finder, BatchSizeFinder):
                stack.enter_context(running_within(finder, "setup", partial(_counting_devices, trainer)))
        yield


def allow_tuner_on_one_device(strategy_class: type[Strategy]) -> None:
    """`Tuner.scale_batch_size` makes its check before the strategy has seen the Trainer, so the check is wrapped."""
    check: Callable[[Trainer], None] = tuning._check_scale_batch_size_configuration

    @wraps(check)
    def check_by_devices(trainer: Trainer) -> None:
        if not isinstance(trainer.strategy, strategy_class):
            return check(trainer)
        with _counting_devices(trainer):
            return check(trainer)

    tuning._check_scale_batch_size_configuration = check_by_devices


@contextmanager
def _counting_devices(trainer: Trainer) -> Iterator[None]:
    """Lightning calls every `DDPStrategy` distributed. That gives us DDP's sampler, so it holds everywhere else."""
    connector = trainer._accelerator_connector
    counting = type(type(connector).__name__, (type(connector),), {"is_distributed": trainer.world_size > 1})
    with setting(connector, __class__=counting):
        yield
