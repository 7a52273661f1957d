"""Applies a config to a Trainer's runs. It imports nothing of Lightning's, so that it serves both namespaces."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from lightning_zero3.compat.config import text
from lightning_zero3.compat.config.factories import Factory
from lightning_zero3.compat.config.translation import Offloads, translate
from lightning_zero3.compat.loss_scale import LossScaler
from lightning_zero3.compat.own_values import OwnValues

_HOOK = "configure_optimizers"


class ConfiguredRun:
    def __init__(self, config: object, tell: Callable[[str], None], *arguments: Any) -> None:
        """Read and translate the config. `arguments` are the strategy's own values for the fields of `Offloads`."""
        self.config, self._arguments, self._tell = text.read(config), Offloads(*arguments), tell
        self._translation = translate(self.config, self._arguments)
        self._told: set[str] = set()
        self._about_precision: set[str] = set()  # Printed later, once each rank knows its number.
        self._resumes_one_group = False

    @property
    def options(self) -> Offloads:
        return self._translation.options

    def precision(self, plugin: Any) -> tuple[str, Any]:
        """Return the precision's name and the loss scaler for the plugin that replaces the Trainer's."""
        name = self._translation.precision(plugin.precision)
        if plugin.precision not in ("32-true", name):
            self._about_precision.add(f'The DeepSpeed config turns "{plugin.precision}" into "{name}".')
        if isinstance(plugin.scaler, torch.amp.GradScaler):
            self._about_precision.add("The loss is scaled as DeepSpeed does it, not by the plugin's `GradScaler`.")
        scaling = self._translation.scaling(name)
        return name, scaling and LossScaler(scaling)

    def connect(self, module: Any) -> None:
        """Apply the config at the start of a run, before Lightning checks the module and the Trainer's settings."""
        trainer = module.trainer
        self._refuse_late_changes()
        self._resumes_one_group = False
        if trainer.state.fn == "fit":
            self._prepare_fit(module, trainer)
        folders = self.options.nvme_path or []  # DeepSpeed makes them, and `convert` turns the key into our argument.
        for folder in folders if isinstance(folders, list | tuple) else [folders]:
            Path(str(folder).strip()).expanduser().mkdir(parents=True, exist_ok=True)
        if trainer.local_rank == trainer.node_rank == 0:  # Every spawned rank still takes itself for rank 0.
            for notice in (*sorted(self._about_precision), *self._translation.notices(trainer.precision)):
                self._tell_once(notice)

    def note_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """An optimizer that was saved with one group must be built with one, whatever groups the module has."""
        self._resumes_one_group = [len(s.get("param_groups", ())) for s in checkpoint.get("optimizer_states", ())] == [
            1
        ]

    @contextmanager
    def configuring_optimizers(self, strategy: Any, scheduler_config: type) -> Iterator[None]:
        """Wrap Lightning's call of `configure_optimizers`, to use the config's optimizer and scheduler."""
        module, optimizer, scheduler = (
            strategy.lightning_module,
            self._translation.optimizer,
            self._translation.scheduler,
        )
        own = OwnValues()
        if optimizer and _has_own_hook(module):
            if optimizer.auto or (scheduler and scheduler.auto):
                own, use = OwnValues(getattr(module, _HOOK)), 'gives only the values that are "auto"'
            else:
                use = "is not called"
            self._tell_once(f"`optimizer` in the DeepSpeed config is used, so `{_HOOK}` {use}.")
        with self._replacing_hook(module, optimizer, own) if optimizer else nullcontext():
            yield
        if isinstance(strategy.precision_plugin.scaler, LossScaler):
            for each in strategy.optimizers:  # With `fused=True`, Lightning would not unscale, and refuse to clip.
                vars(each).pop("_step_supports_amp_scaling", None)
        if scheduler is None:
            return
        if strategy.lr_scheduler_configs:
            return self._tell_once("`scheduler` in the DeepSpeed config has no effect: the module has its own.")
        if len(strategy.optimizers) != 1:
            raise ValueError(
                f"`scheduler` in the DeepSpeed config is for one optimizer, but there are {len(strategy.optimizers)}. "
                "Remove it, and return schedulers from `configure_optimizers`."
            )
        scheduler = own.fill_scheduler(scheduler)
        if scheduler.total is not None:
            scheduler = scheduler.with_total(module.trainer.estimated_stepping_batches)
        if key := scheduler.overruling(strategy.optimizers[0]):
            self._tell_once(
                f"`{key}` in the DeepSpeed config sets the learning rate, so the optimizer's own has no effect, even "
                "if a search has found it."
            )
        if not module.automatic_optimization:
            self._tell_once("In manual optimization, call `self.lr_schedulers().step()` for the config's `scheduler`.")
        strategy.lr_scheduler_configs = [scheduler_config(scheduler.build(strategy.optimizers[0]), interval="step")]

    def _prepare_fit(self, module: Any, trainer: Any) -> None:
        translation = self._translation
        clipping, accumulation = trainer.gradient_clip_val, trainer.accumulate_grad_batches
        new_clipping = translation.clipping(clipping, by_value=trainer.gradient_clip_algorithm == "value")
        new_accumulation = translation.accumulation(accumulation, trainer.world_size)
        if not module.automatic_optimization:
            _refuse_in_manual_optimization("gradient_clipping", new_clipping, clipping)
            _refuse_in_manual_optimization("gradient_accumulation_steps", new_accumulation, accumulation)
        trainer.gradient_clip_val, trainer.accumulate_grad_batches = new_clipping, new_accumulation
        if translation.optimizer is not None and not _has_own_hook(module):
            setattr(module, _HOOK, _none_of_its_own)

    @contextmanager
    def _replacing_hook(self, module: Any, optimizer: Factory, values: OwnValues) -> Iterator[None]:
        own, trained = vars(module).get(_HOOK, _none_of_its_own), [p for p in module.parameters() if p.requires_grad]
        setattr(module, _HOOK, lambda: values.build_optimizer(optimizer, trained, self._resumes_one_group))
        try:
            yield
        finally:
            delattr(module, _HOOK)
            if own is not _none_of_its_own:
                setattr(module, _HOOK, own)

    def _refuse_late_changes(self) -> None:
        now = translate(text.read(self.config), self._arguments)
        before, after = self._translation.read, now.read
        if changed := sorted(key for key in {*before, *after} if before.get(key) != after.get(key)):
            raise ValueError(
                f"`{changed[0]}` of `strategy.config` was changed after the strategy was made, which is too late. "
                "Pass the finished config as `config=`."
            )
        self._translation = now

    def _tell_once(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            self._tell(notice)


def _none_of_its_own() -> None:
    """Stands in for `configure_optimizers` until it is called: Lightning refuses a module that has none."""


def _has_own_hook(module: Any) -> bool:
    hook = getattr(module, _HOOK)
    return hook is not _none_of_its_own and getattr(hook, "__qualname__", "") != f"LightningModule.{_HOOK}"


def _refuse_in_manual_optimization(key: str, value: object, trainers: object) -> None:
    if value != trainers:
        raise ValueError(
            f"`{key}` in the DeepSpeed config cannot be applied in manual optimization. Remove it, and do that in "
            "`training_step`."
        )
