"""Undoes a learning-rate search's side effects, so that the fit after it equals a fresh one."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng
from torchmetrics import Metric

from lightning_zero3.plugins.lightning_private import drop_train_loaders, reset_logged_values, train_data_source
from lightning_zero3.plugins.wrapping import overriding, setting


@contextmanager
def undoing_a_search(trainer: Trainer, steps: int) -> Iterator[None]:
    """Lift the epoch limits for a search, and afterwards restore what Lightning's own checkpoint does not hold."""
    loop, had_data = trainer.fit_loop, trainer.train_dataloader is not None
    drop_train_loaders(trainer)  # Only those that the search asks for are rewound.
    with isolate_rng(), ExitStack() as stack:
        loggers = [DummyLogger()] if trainer.loggers else []  # The module's hooks may use `self.logger`.
        stack.enter_context(setting(trainer, callbacks=[], loggers=loggers, ckpt_path=None))
        stack.enter_context(setting(trainer, check_val_every_n_epoch=sys.maxsize, limit_val_batches=0))
        if hasattr(trainer, "val_check_interval"):  # It has none if it was given a time.
            stack.enter_context(setting(trainer, val_check_interval=1.0))
        stack.enter_context(setting(loop, min_epochs=None, max_epochs=steps))  # An epoch has a step or more.
        stack.enter_context(setting(loop.epoch_loop, min_steps=None, max_steps=loop.max_steps))
        stack.enter_context(_resetting_the_module(trainer.lightning_module))
        stack.enter_context(_rewinding_loaders(train_data_source(trainer)))
        yield
        trainer.optimizers, trainer.strategy.lr_scheduler_configs = [], []
    trainer.lightning_module.zero_grad()
    reset_logged_values(trainer)
    drop_train_loaders(trainer)
    if had_data:  # Setting it up draws a random number, which a fresh fit has drawn by now or draws later.
        with isolate_rng():
            loop.setup_data()


@contextmanager
def _resetting_the_module(module: LightningModule) -> Iterator[None]:
    """Restore `requires_grad`, training modes and metrics after the block, since the module's hooks may change them."""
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
    """Restore the state of the data loaders, and of their generators, after the block."""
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
