"""The wrapper through which Lightning calls the module's steps, in the place of `DistributedDataParallel`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_zero3 import torch_private
from lightning_zero3.distributed.world import World
from lightning_zero3.engine.passes import Passes
from lightning_zero3.model.sharded_model import ShardedModel


class StepWrapper(nn.Module):
    """Marks each forward pass, and hands rank 0's buffers to the others exactly when DDP would."""

    def __init__(self, module: nn.Module, model: ShardedModel, passes: Passes, world: World, fitting: bool) -> None:
        super().__init__()
        self.module = module
        self.training = self.module.training
        self._model, self._passes, self._world, self.fitting = model, passes, world, fitting
        self._syncing = True
        self._buffers_due = fitting

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        training = self.fitting and torch.is_grad_enabled()
        if training:
            self._model.shard()
            if self._world.channel.has_read_server:  # Ranks that ask for the same weights at once gather them fastest.
                self._world.exchange("the start of a training step")
        if self._buffers_due:
            self.broadcast_buffers()
        with self._passes.forward((args, kwargs), training):
            output = self.module(*args, **kwargs)
        self._buffers_due = training and self._syncing and bool(getattr(self.module, "automatic_optimization", True))
        return output

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients are averaged after every backward regardless: no rank has room for a whole sum of its own."""
        outer, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = outer

    def broadcast_buffers(self) -> None:
        if self._world.size > 1:
            ignored = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
            if buffers := [buffer.detach() for name, buffer in self.module.named_buffers() if name not in ignored]:
                self._world.exchange("the broadcast of buffers")
                torch_private.broadcast_coalesced(buffers)
