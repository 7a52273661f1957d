"""`auto_lr_find`: Lightning's range test, on the loss of the global batch, before the optimizer is built for good.

The rate reaches the optimizer only through the module's attribute and `configure_optimizers`. So any scheduler
starts from it, and the fit that follows is a fresh fit at that rate.
"""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import fsspec
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_hasattr, lightning_setattr
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lightning_zero3.plugins.options import read_switch_or_name
from lightning_zero3.plugins.tuning import finders_of, is_tuners_run
from lightning_zero3.plugins.wrapping import setting

_USUAL_NAMES = ("lr", "learning_rate")
_STEPS, _DECADE_POINTS, _SKIPPED_POINTS = 100, 12, 10  # Of Lightning's search, from 1e-8 to 1, and its suggestion.
_PROBES = (1e-3, 2e-3)  # Any two rates show whether the optimizer follows the attribute.
_PLOT = "lr_find.png"
_OR_TUNER = "Turn `auto_lr_find` off, and use `Tuner` or set the rate yourself."


class RateFinder:
    def __init__(self, auto_lr_find: object) -> None:
        self._wish = read_switch_or_name("auto_lr_find", auto_lr_find)
        self.found: dict[str, float] = {}  # By the attribute's name. Checkpoints keep it.

    def is_due(self, trainer: Trainer) -> bool:
        """Whether this fit starts with a search. Raises if it should and cannot."""
        if not self._wish or is_tuners_run(trainer):
            return False
        is_dry_run = trainer.fast_dev_run  # type: ignore[attr-defined]
        if trainer.ckpt_path or trainer.global_step or is_dry_run:
            why = "`fast_dev_run` is on" if is_dry_run else "the run is resumed"
            rank_zero_info(f"`auto_lr_find` is skipped, because {why}.")
            return False
        self._attribute(trainer.lightning_module)
        if finders := finders_of(trainer):
            raise ValueError(
                f"`auto_lr_find` would be undone by the `{type(finders[0]).__name__}` callback, which runs after it. "
                "Remove one of them. `Tuner.scale_batch_size` before `fit` does go with `auto_lr_find`."
            )
        if not trainer.lightning_module.automatic_optimization:
            raise ValueError(f"`auto_lr_find` needs automatic optimization, to raise the rate. {_OR_TUNER}")
        if isinstance(trainer.fit_loop._data_source.instance, Iterator):
            raise ValueError("`auto_lr_find` would use up the iterator that `fit` was given. Pass a DataLoader.")
        return True

    def restore(self, module: LightningModule, found: Mapping[str, float]) -> None:
        """On resuming, the attribute gets the rate that the first run found."""
        for name, rate in found.items():
            if self._wish and lightning_hasattr(module, name):
                lightning_setattr(module, name, rate)
                self.found = {name: rate}

    def run(self, trainer: Trainer, build_optimizers: Callable[[], None]) -> None:
        """Set the module's attribute, and leave all else as it was, with no optimizer. Collective."""
        module, self.found = trainer.lightning_module, {}
        name = self._attribute(module)
        rate = lightning_getattr(module, name)
        try:
            with _undoing_a_search(trainer):
                _check_optimizer(trainer, name, build_optimizers)
                curve = _search(trainer)
            _save_plot(curve, trainer)
            if (suggestion := curve.suggestion()) is None:
                raise RuntimeError(
                    f"`auto_lr_find` got only {len(curve.results['loss'])} points, too few or not finite. The search "
                    f"ends early if the loss is negative or grows fourfold. Nothing was trained. {_OR_TUNER}"
                )
            rate = self.found[name] = suggestion
            _warn_of_noise(curve, name, rate)
        finally:
            lightning_setattr(module, name, rate)
        rank_zero_info(f"`auto_lr_find` has set `{name}` to {rate:.3g}.")

    def _attribute(self, module: LightningModule) -> str:
        names = (self._wish,) if isinstance(self._wish, str) else _USUAL_NAMES
        for name in names:
            if lightning_hasattr(module, name):
                return name
        raise AttributeError(
            f"`auto_lr_find` sets an attribute, but {type(module).__name__} and its `hparams` have no "
            f"{' or '.join(f'`{name}`' for name in names)}. Add one and use it in `configure_optimizers`, or give "
            "`auto_lr_find` the name of yours."
        )


def _check_optimizer(trainer: Trainer, name: str, build_optimizers: Callable[[], None]) -> None:
    rates = []
    for probe in _PROBES:
        lightning_setattr(trainer.lightning_module, name, probe)
        build_optimizers()
        if len(trainer.optimizers) != 1:
            raise ValueError(f"`auto_lr_find` needs one optimizer, not {len(trainer.optimizers)}. {_OR_TUNER}")
        groups = [trainer.optimizers[0].defaults, *trainer.optimizers[0].param_groups]
        rates.append([(group.get("lr"), group.get("initial_lr")) for group in groups])
    if rates[0] == rates[1]:
        raise ValueError(
            f"`auto_lr_find` would have no effect, because the optimizer's rate does not follow `{name}`. Use that "
            "attribute in `configure_optimizers`, in the place of a fixed rate or of LightningCLI's `optimizer` block."
        )


def _search(trainer: Trainer) -> Any:
    assert trainer.model is not None
    finder = LearningRateFinder(num_training_steps=_STEPS, update_attr=False)
    with trainer.model.register_forward_hook(_GlobalLoss(trainer)):
        finder.lr_find(trainer, trainer.lightning_module)
    return finder.optimal_lr


@contextmanager
def _undoing_a_search(trainer: Trainer) -> Iterator[None]:
    """Lightning's finder restores what a checkpoint holds. This does the rest, and lifts the limits on the epochs."""
    loop, had_data = trainer.fit_loop, trainer.train_dataloader is not None
    with isolate_rng(), ExitStack() as stack:
        no_validation = {"check_val_every_n_epoch": sys.maxsize, "val_check_interval": 1.0, "limit_val_batches": 0}
        stack.enter_context(setting(trainer, callbacks=[], loggers=[], ckpt_path=None, **no_validation))
        stack.enter_context(setting(loop, min_epochs=None, max_epochs=_STEPS))  # An epoch has a step or more.
        stack.enter_context(setting(loop.epoch_loop, min_steps=None, max_steps=loop.max_steps))
        for parameter in trainer.lightning_module.parameters():  # The module may unfreeze some in a later epoch.
            stack.enter_context(setting(parameter, requires_grad=parameter.requires_grad))
        yield
        trainer.optimizers, trainer.strategy.lr_scheduler_configs = [], []
    trainer.lightning_module.zero_grad()
    trainer._logger_connector.reset_results()
    trainer._logger_connector.reset_metrics()
    loop.teardown()
    loop._combined_loader = None
    if had_data:  # Setting it up draws a random number, which a fresh fit has drawn by now or draws later.
        with isolate_rng():
            loop.setup_data()


class _GlobalLoss:
    """Gives a training step's loss the value of the mean over all ranks and over the step's batches so far."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._step = trainer, -1
        self._losses: list[Tensor] = []

    def __call__(self, replica: torch.nn.Module, inputs: Any, output: Any) -> Any:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor):
            return output
        if self._step != self._trainer.global_step:
            self._step, self._losses = self._trainer.global_step, []
        own = loss.detach().to(self._trainer.strategy.root_device, torch.promote_types(loss.dtype, torch.float32))
        self._losses.append(self._trainer.strategy.reduce(own.clone()))
        loss = loss - loss.detach() + torch.stack(self._losses).mean(0).to(loss.device)  # The gradient stays its own.
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss


def _warn_of_noise(curve: Any, name: str, rate: float) -> None:
    """Lightning takes the slope against the rate itself, so the least wobble at a tiny rate beats any real descent."""
    losses = torch.tensor(curve.results["loss"][_SKIPPED_POINTS:]).nan_to_num(math.inf)
    if len(losses) > _DECADE_POINTS:
        drops = (losses[:-_DECADE_POINTS] - losses[_DECADE_POINTS:]).nan_to_num(-math.inf)
        steepest = curve.results["lr"][_SKIPPED_POINTS + int(drops.argmax()) + _DECADE_POINTS // 2]
        if steepest > 10 * rate:
            rank_zero_warn(
                f"`auto_lr_find` takes Lightning's suggestion, {rate:.2g}, but that may be noise: the loss fell most "
                f"around {steepest:.2g}. Look at {_PLOT}. To use another rate, set `{name}` and turn the search off."
            )


def _save_plot(curve: Any, trainer: Trainer) -> None:
    path = os.path.join(trainer.log_dir or trainer.default_root_dir, _PLOT)  # Asking for `log_dir` is collective.
    if not trainer.is_global_zero:
        return
    try:
        from matplotlib.figure import Figure

        figure = curve.plot(suggest=True, ax=Figure().subplots())
        with fsspec.open(path, "wb", expand=False) as file:
            figure.savefig(file, format="png")
    except (ImportError, OSError) as error:  # No reason to lose the search.
        rank_zero_warn(f"`auto_lr_find` could not save its plot as {path}: {error}")
    else:
        rank_zero_info(f"`auto_lr_find` has saved its plot as {path}.")
