"""Every private API of Lightning 2.6 that we use, each behind a name that says what it is for.

The strategies' own overrides of `_configure_launcher`, and the fields that they inherit, stay with them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from lightning.fabric import connector
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors import accelerator_connector
from lightning.pytorch.trainer.connectors.signal_connector import _HandlersCompose
from lightning.pytorch.tuner import tuning

from lightning_zero3.plugins.wrapping import overriding, running_within, setting

BackwardSyncControl = _BackwardSyncControl
SignalHandlers = _HandlersCompose
Context = Callable[[], AbstractContextManager[Any]]


def in_notebook(of_fabric: bool) -> bool:
    return (connector if of_fabric else accelerator_connector)._IS_INTERACTIVE


def logged_step(trainer: Trainer) -> int:
    """Return the step that `self.log` gives the present batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def logged_hyperparameters(owner: object) -> dict[str, Any]:
    """Return the copy that loggers get, which Lightning took in `__init__`."""
    return getattr(owner, "_hparams_initial", {})


def reset_logged_values(trainer: Trainer) -> None:
    trainer._logger_connector.reset_results()
    trainer._logger_connector.reset_metrics()


def train_data_source(trainer: Trainer) -> Any:
    return trainer.fit_loop._data_source


def drop_train_loaders(trainer: Trainer) -> None:
    trainer.fit_loop.teardown()
    trainer.fit_loop._combined_loader = None


def checkpoint_connector(trainer: Trainer) -> Any:
    return trainer._checkpoint_connector


def around_last_hooks_before_update(trainer: Trainer, context: Context) -> AbstractContextManager[None]:
    return running_within(trainer.precision_plugin, "_after_closure", context)


def note_sigterm(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True


def handling_sigterm_by(trainer: Trainer, handler: Callable[[int, Any], None]) -> AbstractContextManager[None]:
    return overriding(trainer._signal_connector, "_sigterm_notifier_fn", handler)


def without_sigterm_broadcasts(trainer: Trainer) -> AbstractContextManager[None]:
    return overriding(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)


def around_what_follows_a_batch(trainer: Trainer, context: Context) -> AbstractContextManager[None]:
    """What follows is a validation that is due, and then the check for SIGTERM."""
    return running_within(trainer.fit_loop.epoch_loop, "on_advance_end", context)


def is_tuners(finder: Any) -> bool:
    return finder._early_exit


def distributed_only_on_several_devices(trainer: Trainer) -> AbstractContextManager[None]:
    """Make one device count as not distributed, in this block only: elsewhere we want DDP's sampler."""
    own = trainer._accelerator_connector
    return setting(own, __class__=type(type(own).__name__, (type(own),), {"is_distributed": trainer.world_size > 1}))


def around_tuners_batch_size_check(context: Callable[[Trainer], AbstractContextManager[Any]]) -> None:
    check = tuning._check_scale_batch_size_configuration

    @wraps(check)
    def check_within(trainer: Trainer) -> None:
        with context(trainer):
            check(trainer)

    tuning._check_scale_batch_size_configuration = check_within


def averaged_model(averager: Any) -> Any:
    return averager._average_model


def averaging_on(averager: Any, device: object) -> AbstractContextManager[None]:
    return setting(averager, _device=device)


def around_swaps(averager: Any, context: Context) -> AbstractContextManager[None]:
    return running_within(averager, "_swap_models", context)
