"""`auto_lr_find`: runs a learning-rate range test before the final optimizer is built.

The rate reaches the optimizer only through the module's attribute and `configure_optimizers`. So any scheduler
starts from it, and the fit that follows is a fresh fit at that rate.
"""

import os
from collections.abc import Callable, Iterator, Mapping

import fsspec
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_hasattr, lightning_setattr

from lightning_zero3.engine.options import read_switch_or_name
from lightning_zero3.plugins.finders.curve import LEAST_POINTS, Curve
from lightning_zero3.plugins.finders.range_test import STEPS, search
from lightning_zero3.plugins.finders.rewinding import undoing_a_search
from lightning_zero3.plugins.finders.tuning import finders_of, is_tuners_run
from lightning_zero3.plugins.lightning_private import logged_hyperparameters, train_data_source

_USUAL_NAMES = ("lr", "learning_rate")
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
        if isinstance(train_data_source(trainer).instance, Iterator):
            raise ValueError("`auto_lr_find` would use up the iterator that `fit` was given. Pass a DataLoader.")
        return True

    def restore(self, module: LightningModule, found: Mapping[str, float]) -> None:
        """Set the module's attribute to the rate that the first run found, when that run is resumed."""
        for name, rate in found.items():
            if self._wish and lightning_hasattr(module, name):
                _set_rate(module, name, rate)
                self.found = {name: rate}

    def run(self, trainer: Trainer, build_optimizers: Callable[[], None]) -> None:
        """Search for a rate, set the module's attribute to it, and undo the search's other effects. Collective."""
        module, self.found = trainer.lightning_module, {}
        name = self._attribute(module)
        rate = lightning_getattr(module, name)
        try:
            with undoing_a_search(trainer, STEPS):
                _check_optimizer(trainer, name, build_optimizers)
                curve = search(trainer)
            if len(curve.losses) < LEAST_POINTS:
                raise RuntimeError(
                    f"`auto_lr_find` got only {len(curve.losses)} points: the loss is not finite, or most batches give "
                    f"none. Nothing was trained. {_OR_TUNER}"
                )
            if not curve.is_certain:
                rank_zero_info("`auto_lr_find` runs the same batches without training, to measure their noise.")
                with undoing_a_search(trainer, STEPS):
                    build_optimizers()
                    curve = curve.less_the_noise_of(search(trainer, control_steps=len(curve.losses)))
            _save_plot(curve, trainer)
            if curve.choice is None:
                _report_no_fall(name, rate)
                return
            rate = self.found[name] = curve.choice
        finally:
            lightning_setattr(module, name, rate)
        _set_rate(module, name, rate)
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


def _set_rate(module: LightningModule, name: str, rate: float) -> None:
    lightning_setattr(module, name, rate)
    for owner in (module, module.trainer.datamodule):  # type: ignore[attr-defined]
        if name in (logged := logged_hyperparameters(owner)):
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
            "attribute in `configure_optimizers`, in the place of a fixed rate, or of an `optimizer` block in "
            "LightningCLI's YAML or a DeepSpeed config."
        )


def _report_no_fall(name: str, rate: object) -> None:
    message = f"`auto_lr_find` saw the loss fall at no rate, beyond the noise between batches. Look at {_PLOT}."
    if rate is None:
        raise RuntimeError(f"{message} `{name}` is None, so there is no rate to keep. Give it one.")
    rank_zero_warn(f"{message} `{name}` keeps its own value, {rate}.")


def _save_plot(curve: Curve, trainer: Trainer) -> None:
    path = os.path.join(trainer.log_dir or trainer.default_root_dir, _PLOT)  # Asking for `log_dir` is collective.
    if not trainer.is_global_zero:
        return
    try:
        from matplotlib.figure import Figure

        axes = (figure := Figure()).subplots()
        axes.set(xscale="log", xlabel="Learning rate", ylabel="Loss")
        axes.plot(curve.rates, curve.losses, ".", color="lightgray")
        axes.plot(curve.rates, curve.smoothed)
        axes.set_ylim(top=min(curve.losses.max(), 2 * curve.losses[:LEAST_POINTS].max() - curve.losses.min()))
        if curve.choice is not None:
            axes.axvline(curve.choice, color="red", label=f"chosen: {curve.choice:.2g}")
            axes.legend()
        with fsspec.open(path, "wb", expand=False) as file:
            figure.savefig(file, format="png")
    except (ImportError, OSError) as error:  # No reason to lose the search.
        rank_zero_warn(f"`auto_lr_find` could not save its plot as {path}: {error}")
    else:
        rank_zero_info(f"`auto_lr_find` has saved its plot as {path}.")
