"""The wrapper through which Lightning calls the module's steps, in the place of `DistributedDataParallel`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_zero3 import torch_private
from lightning_zero3.partition.cache import Pass
from lightning_zero3.planning.planner import FixedPlanner


class Replica(nn.Module):
    """Tells the partitioner of each pass, and hands rank 0's buffers to the others exactly when DDP would."""

    def __init__(self, module: nn.Module, planner: FixedPlanner, fitting: bool) -> None:
        super().__init__()
        self.module = module
        self.training = self.module.training
        self._planner, self._partitioner, self.fitting = planner, planner.partitioner, fitting
        self._syncing = True
        self._buffers_due = fitting

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        training = self.fitting and torch.is_grad_enabled()
        if training:
            self._partitioner.adopt()
            if self._partitioner.team.has_deputy:  # Ranks that ask for the same weights at once gather them fastest.
                self._partitioner.team.meet("the start of a training step")
        if self._buffers_due:
            self.broadcast_buffers()
        kind = Pass.FORWARD if training else Pass.EVALUATION
        with self._planner.batch((args, kwargs), training), self._partitioner.running(kind):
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
        if self._partitioner.team.size > 1:
            ignored = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
            if buffers := [buffer.detach() for name, buffer in self.module.named_buffers() if name not in ignored]:
                self._partitioner.team.meet("the broadcast of buffers")
                torch_private.broadcast_coalesced(buffers)
