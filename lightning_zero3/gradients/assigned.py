"""Gradients that the user assigns, and whose memory they still hold, such as views of one flat buffer.

Such a gradient stays the parameter's own `grad`, and autograd adds to it. The accumulators get a copy when it is to be
averaged, clipped or stepped with, and then hand the result back.
"""

import weakref
from collections.abc import Container

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.gradients.accumulators import Accumulators
from lightning_zero3.shards.chunk import Slot
from lightning_zero3.tensor.sharded import plain_gradient, set_plain_gradient
from lightning_zero3.tensor.view import shown_in


class AssignedGradients:
    def __init__(self, accumulators: Accumulators) -> None:
        self._accumulators = accumulators
        self._new: dict[Slot, Tensor] = {}  # The parameters.
        self.shared: dict[Slot, tuple[Tensor, Tensor]] = {}  # Each parameter, and its gradient.
        self._copied: dict[Slot, tuple[Tensor, weakref.ref[object]]] = {}  # Each parameter, and what was assigned.

    def note(self, slot: Slot, parameter: Tensor | None, copied: object = None) -> None:
        """Call at each assignment, with None if the gradient is dropped. `copied` is memory that it cannot share."""
        self.shared.pop(slot, None)
        self._new.pop(slot, None)
        self._copied.pop(slot, None)
        if parameter is not None:
            self._new[slot] = parameter
            if copied is not None:
                self._copied[slot] = parameter, weakref.ref(copied)

    def check_copies(self) -> None:
        """Raise if the user still holds a gradient of which backward would only add to a copy."""
        copied, self._copied = self._copied, {}
        for slot, (parameter, memory) in copied.items():
            if parameter.dtype != slot.chunk.dtype:  # The step is still running.
                self._copied[slot] = parameter, memory
            elif memory() is not None:
                raise RuntimeError(
                    f"The optimizer keeps the tensor that it made in its step and assigned to {slot.name}.grad, but "
                    "backward would add to a copy, since that tensor is sharded, or is in fp32 beside a 16-bit "
                    "weight. Make it in the optimizer's `__init__`, with `torch.zeros(p.shape, dtype=p.dtype)`."
                )

    def find_shared(self) -> None:
        """Call before gradients are taken."""
        while self._new:
            slot, parameter = self._new.popitem()
            if (gradient := plain_gradient(parameter)) is None or gradient.is_sparse or gradient.requires_grad:
                continue
            original, values = weakref.ref(gradient), gradient.data
            del gradient
            set_plain_gradient(parameter, None)
            if not torch_private.has_memory_to_itself(values):
                kept = original()
                values = values if kept is None else kept
                self.shared[slot] = parameter, values
            set_plain_gradient(parameter, values)

    def keep_only(self, numbers: Container[int]) -> None:
        """The ranks must agree on which slots have a sum."""
        self.shared = {slot: pair for slot, pair in self.shared.items() if slot.number in numbers}

    def hand_back(self) -> None:
        """Call after gradients have been taken and used."""
        for slot, (parameter, gradient) in self.shared.items():
            if slot in self._accumulators.sums:
                with torch.no_grad():
                    gradient.copy_(shown_in(self._accumulators.read(slot, gradient.dtype, gradient.device), parameter))
                self._accumulators.clear(slot)
                set_plain_gradient(parameter, gradient)
