"""Finds the optimizers of torch's that a wrapper steps, as one does that has Muon beside AdamW, so that they are fused.

Nothing says where a wrapper keeps them, or whether it will step them, so each is noticed as its step begins.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_zero3 import torch_private
from lightning_zero3.optim.fused import FusedStep

# Each has state in the layout of whole chunks, so an optimizer for every parameter would multiply that memory.
_MOST_FUSED = 4

Fusing = Callable[[FusedStep, dict[str, Any]], AbstractContextManager[None]]


class InnerOptimizers:
    def __init__(self, fuse: Callable[[Optimizer], FusedStep | None]) -> None:
        """`fuse` gives None for an optimizer that is to keep its own step."""
        self._fuse = fuse
        self.fused: dict[Optimizer, FusedStep] = {}

    @contextmanager
    def watching(self, fusing: Fusing) -> Iterator[None]:
        """Within the block, `fusing` is entered around each look that such an optimizer takes at a group."""
        watched: set[Optimizer] = set()

        def notice(optimizer: Optimizer, *_: Any) -> None:
            if optimizer not in self.fused and len(self.fused) < _MOST_FUSED and (new := self._fuse(optimizer)):
                self.fused[optimizer] = new
            if optimizer not in watched and (fused := self.fused.get(optimizer)):
                assert fused.torch_step is not None
                watched.add(optimizer)
                undo.enter_context(torch_private.around_collecting(optimizer, fused.torch_step, partial(fusing, fused)))

        with ExitStack() as undo, register_optimizer_step_pre_hook(notice):
            yield
