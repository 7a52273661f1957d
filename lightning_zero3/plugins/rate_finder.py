"""`auto_lr_find`: Lightning's range test, on the loss of the global batch, before the optimizer is built for good.

The rate reaches the optimizer only through the module's attribute and `configure_optimizers`. So any scheduler
starts from it, and the fit that follows is a fresh fit at that rate.
"""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any

import fsspec
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import CombinedLoader, rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_hasattr, lightning_setattr
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torchmetrics import Metric

from lightning_zero3.checkpoint import files
from lightning_zero3.plugins.options import read_switch_or_name
from lightning_zero3.plugins.tuning import finders_of, is_tuners_run
from lightning_zero3.plugins.wrapping import overriding, running_within, setting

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
                _adopt(module, name, rate)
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
                    "ends early if the loss is negative or grows fourfold, and takes no point from an epoch of fewer "
                    f"batches than `accumulate_grad_batches`. Nothing was trained. {_OR_TUNER}"
                )
            rate = self.found[name] = suggestion
            _warn_of_noise(curve, name, rate)
        finally:
            lightning_setattr(module, name, rate)
        _adopt(module, name, rate)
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


def _adopt(module: LightningModule, name: str, rate: float) -> None:
    """Loggers get the hyperparameters from a copy, which Lightning took in `__init__`."""
    lightning_setattr(module, name, rate)
    for owner in (module, module.trainer.datamodule):  # type: ignore[attr-defined]
        if name in (logged := getattr(owner, "_hparams_initial", {})):
            logged[name] = rate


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
    module = trainer.lightning_module
    with (
        trainer.model.register_forward_hook(_GlobalLoss(trainer)),
        overriding(module, "lr_scheduler_step", partial(LightningModule.lr_scheduler_step, module)),
        running_within(trainer.precision_plugin, "_after_closure", partial(_ending_at_the_curves_rate, trainer)),
        _failing_alone(trainer),
    ):
        finder.lr_find(trainer, module)
    return finder.optimal_lr


@contextmanager
def _failing_alone(trainer: Trainer) -> Iterator[None]:
    """Lightning restores its checkpoint after a failure too. One rank cannot, and trying would hide the cause."""
    connector, run, failures = trainer._checkpoint_connector, trainer.fit_loop.run, []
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
    """Around the last hooks before an update. A module may write its own schedule into the groups."""
    yield
    scheduler = trainer.lr_scheduler_configs[0].scheduler
    for group in scheduler.optimizer.param_groups:
        group["lr"] = scheduler.get_last_lr()[0]


@contextmanager
def _undoing_a_search(trainer: Trainer) -> Iterator[None]:
    """Lightning's finder restores what a checkpoint holds. This does the rest, and lifts the limits on the epochs."""
    loop, had_data = trainer.fit_loop, trainer.train_dataloader is not None
    _drop_loaders(trainer)  # Only those that the search asks for are rewound.
    with isolate_rng(), ExitStack() as stack:
        loggers = [DummyLogger()] if trainer.loggers else []  # The module's hooks may use `self.logger`.
        stack.enter_context(setting(trainer, callbacks=[], loggers=loggers, ckpt_path=None))
        stack.enter_context(setting(trainer, check_val_every_n_epoch=sys.maxsize, limit_val_batches=0))
        if hasattr(trainer, "val_check_interval"):  # It has none if it was given a time.
            stack.enter_context(setting(trainer, val_check_interval=1.0))
        stack.enter_context(setting(loop, min_epochs=None, max_epochs=_STEPS))  # An epoch has a step or more.
        stack.enter_context(setting(loop.epoch_loop, min_steps=None, max_steps=loop.max_steps))
        stack.enter_context(_resetting_the_module(trainer.lightning_module))
        stack.enter_context(_rewinding_loaders(loop._data_source))
        yield
        trainer.optimizers, trainer.strategy.lr_scheduler_configs = [], []
    trainer.lightning_module.zero_grad()
    trainer._logger_connector.reset_results()
    trainer._logger_connector.reset_metrics()
    _drop_loaders(trainer)
    if had_data:  # Setting it up draws a random number, which a fresh fit has drawn by now or draws later.
        with isolate_rng():
            loop.setup_data()


def _drop_loaders(trainer: Trainer) -> None:
    trainer.fit_loop.teardown()
    trainer.fit_loop._combined_loader = None


@contextmanager
def _resetting_the_module(module: LightningModule) -> Iterator[None]:
    """Its hooks may freeze, unfreeze or change the mode of a part in a later epoch."""
    with ExitStack() as stack:
        for parameter in module.parameters():
            stack.enter_context(setting(parameter, requires_grad=parameter.requires_grad))
        for part in module.modules():
            stack.enter_context(setting(part, training=part.training))
            if isinstance(part, Metric) and not part.update_called:
                stack.callback(part.reset)
        yield


@contextmanager
def _rewinding_loaders(source: Any) -> Iterator[None]:
    """Loaders that outlive the search get back their state, and that of their generators, as it first met them."""
    request = source.dataloader

    def noting() -> Any:
        given = request()
        for loader in (given if isinstance(given, CombinedLoader) else CombinedLoader(given)).flattened:
            batcher = getattr(loader, "batch_sampler", None)
            for owner in (loader, batcher, getattr(loader, "sampler", None), getattr(batcher, "sampler", None)):
                if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                    rewinds.callback(generator.set_state, generator.get_state())
            if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
                rewinds.callback(loader.load_state_dict, deepcopy(loader.state_dict()))
        return given

    with ExitStack() as rewinds, overriding(source, "dataloader", noting):
        yield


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
