"""The wrapper through which Lightning calls the module's steps, in the place of `DistributedDataParallel`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from lightning_zero3 import torch_private
from lightning_zero3.distributed.world import World
from lightning_zero3.engine.passes import Passes
from lightning_zero3.model.sharded_model import ShardedModel
from lightning_zero3.model.weights import ignored_by_ddp

_OURS_TO_REDUCE = "Remove the call: the strategy reduces gradients itself."
_EVEN_BATCHES = "Give every rank the same number of batches."


def _refusing(name: str, way_out: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"`{name}` needs `DistributedDataParallel`, which is not in use. {way_out}")

    return refuse


class StepWrapper(nn.Module):
    """Marks each forward pass, and hands rank 0's buffers to the others exactly when DDP would."""

    find_unused_parameters, static_graph, gradient_as_bucket_view = True, False, False  # As DDP's, without effect.

    def __init__(self, module: nn.Module, model: ShardedModel, passes: Passes, world: World, fitting: bool) -> None:
        super().__init__()
        self.module = module
        self.training = self.module.training
        self._model, self._passes, self._world, self.fitting = model, passes, world, fitting
        self.require_backward_grad_sync = self.broadcast_buffers = True  # As DDP's.
        self._buffers_due, self._forward_synced = fitting, False
        passes.wrappers.add(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        training = self.fitting and torch.is_grad_enabled()
        if training:
            self._model.shard()
        with self._passes.forward((args, kwargs), training):
            if has_met := training and self._world.channel.has_hidden_shards:
                self._passes.agree_on_cache()
            if self._buffers_due and self.broadcast_buffers:
                self.sync_buffers(has_met)
            output = self.module(*args, **kwargs)
        is_automatic = bool(getattr(self.module, "automatic_optimization", True))
        self._buffers_due = training and self.require_backward_grad_sync and is_automatic
        self._forward_synced = self._buffers_due if training else self._forward_synced
        return output

    @property
    def syncs_gradients(self) -> bool:
        """Whether a backward must end with averages. DDP decides that in forward, unless optimization is manual."""
        return self.require_backward_grad_sync or self._forward_synced

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's, if each rank has room for whole sums of its own. If not, gradients are averaged all the same."""
        outer, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = outer

    def _set_static_graph(self) -> None:
        """One of DDP's hints. Any graph works here, so it changes nothing."""

    def _set_ddp_sink_clone(self, val: bool) -> None:
        """As `_set_static_graph`."""

    def _set_ddp_runtime_logging_sample_rate(self, sample_rate: int) -> None:
        """As `_set_static_graph`."""

    register_comm_hook = _refusing("register_comm_hook", _OURS_TO_REDUCE)
    _register_builtin_comm_hook = _refusing("_register_builtin_comm_hook", _OURS_TO_REDUCE)
    _register_fused_optim = _refusing("_register_fused_optim", "Return the optimizer from `configure_optimizers`.")
    _register_buffer_comm_hook = _refusing("_register_buffer_comm_hook", "Reduce the buffers in a hook of the module.")
    _get_ddp_logging_data = _refusing("_get_ddp_logging_data", "`Zero3Monitor` logs what the strategy does.")
    join = _refusing("join", _EVEN_BATCHES)
    join_hook = _refusing("join_hook", _EVEN_BATCHES)

    @property
    def process_group(self) -> Any:
        return torch.distributed.group.WORLD

    def sync_buffers(self, has_met: bool = False) -> None:
        if self._world.size > 1:
            ignored = ignored_by_ddp(self.module)
            if buffers := [buffer.detach() for name, buffer in self.module.named_buffers() if name not in ignored]:
                with self._world.on_default_group("the broadcast of buffers", has_met):
                    torch_private.broadcast_coalesced(buffers)
