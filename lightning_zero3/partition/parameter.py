"""Ties a parameter to its slot: takes its gradients as they arrive, and serves `p.grad` and `p.data = x`.

A gradient is normally in the accumulators. It stays in the parameter's own `grad`, as an ordinary tensor, until
the next backward or step if the user assigned it or ran backward behind Lightning's back, and for good if it is
sparse or itself part of a graph.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.partition.chunk import InSlot, Slot
from lightning_zero3.partition.construction import Draft
from lightning_zero3.partition.intake import Intake
from lightning_zero3.partition.source import Source, Unreadable
from lightning_zero3.partition.tensor import (
    ShardedTensor,
    become,
    has_same_type,
    plain_gradient,
    replace_values,
    set_plain_gradient,
    shows_source,
    wrap,
)
from lightning_zero3.partition.view import blank_like, flat_in_order_of, is_whole


class BoundParameter:
    def __init__(self, parameter: Tensor, home: InSlot, intake: Intake, hold: Callable[[Tensor], None]) -> None:
        self.slot: Slot = home.slot
        self.home, self.hold, self._intake = home, hold, intake
        source = Source(self.slot.name, self.slot.span.numel, home)
        if isinstance(parameter, ShardedTensor) and isinstance(parameter.zero3_source.home, Draft):
            source = parameter.zero3_source if is_whole(parameter) else source  # Views made meanwhile come along.
            source.name, source.home = self.slot.name, home
        become(parameter, wrap(source, blank_like(parameter), self.slot.chunk.store.device))
        assert isinstance(parameter, ShardedTensor)
        self.parameter = parameter
        parameter.zero3_binding = self
        self._last_gradient: Callable[[], Tensor | None] = lambda: None  # So that `p.grad is p.grad`.
        self._hook = None
        if parameter.is_floating_point() or parameter.is_complex():
            trainable = parameter.requires_grad  # A frozen parameter takes no hook, but may be unfrozen later.
            self._hook = parameter.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
            parameter.requires_grad_(trainable)

    @property
    def is_bound(self) -> bool:
        return getattr(self.parameter, "zero3_binding", None) is self

    def unbind(self) -> None:
        """Leave the parameter a sharded tensor that nothing updates. Its accumulated gradient is dropped."""
        if self.is_bound:
            self.parameter.zero3_binding = None
            if self._hook is not None:
                self._hook.remove()

    def gradient(self) -> Tensor | None:
        parameter, intake = self.parameter, self._intake
        if not intake.make_readable(self):
            why = (
                f"The gradient of {self.slot.name} cannot be used now: part of it is averaged over the ranks and part "
                "is not. Use it in `on_after_backward` or later, and get other gradients from `torch.autograd.grad`."
            )
            return parameter.zero3_like(parameter, Source(why, parameter.numel(), Unreadable(parameter.dtype, why)))
        if (plain := plain_gradient(parameter)) is not None or not intake.shows_sum(self.slot):
            return plain
        source, gradient = intake.accumulators.source(self.slot), self._last_gradient()
        if gradient is None or gradient.dtype != parameter.dtype or not shows_source(gradient, source, parameter):
            gradient = parameter.zero3_like(parameter, source)
            self._last_gradient = weakref.ref(gradient)
        return gradient

    def set_gradient(self, value: Tensor | None) -> None:
        if isinstance(value, ShardedTensor):
            if shows_source(value, self._intake.accumulators.source(self.slot), self.parameter):
                return  # `p.grad *= x` assigns what it has just written.
            value = value.clone()
        set_plain_gradient(self.parameter, value)
        self._intake.accumulators.clear(self.slot)

    def take_gradient(self) -> Tensor | None:
        """Empty the parameter's own `grad`, and return it dense and flat."""
        if (gradient := plain_gradient(self.parameter)) is None:
            return None
        set_plain_gradient(self.parameter, None)
        return flat_in_order_of(self.parameter, gradient.to_dense() if gradient.is_sparse else gradient)

    def assign(self, value: Tensor) -> None:
        if has_same_type(self.parameter, value):
            replace_values(self.parameter, value)
        else:  # It no longer fits its slot. The next forward pass gives it another.
            gradient = self.gradient() if value.shape == self.parameter.shape else None
            self.set_gradient(None if gradient is None else gradient.clone())
            self.unbind()
            become(self.parameter, value)

    def take_copy(self, copy: Tensor) -> None:
        """A deep copy is sharded if and when it joins the module."""

    def show_as(self, dtype: torch.dtype) -> None:
        """Change the dtype that the parameter and its gradient show, and nothing else."""
        become(self.parameter, self.parameter.zero3_like(blank_like(self.parameter, dtype)))

    def keep_hook_last(self) -> None:
        """The user's own post-accumulate hooks must still find the gradient."""
        if self._hook is not None:
            torch_private.run_hook_last(self.parameter, self._hook)

    def _on_gradient(self, parameter: Tensor) -> None:
        self._intake.arrive(self)
