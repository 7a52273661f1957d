"""Ties a parameter to its slot: takes its gradients as they arrive, and serves `p.grad` and `p.data = x`.

A gradient is normally in the accumulators. It stays in the parameter's own `grad`, as an ordinary tensor, until
the next backward or step if the user assigned it or ran backward behind Lightning's back, and for good if it is
sparse or itself part of a graph. gradients/assigned.py has one more such case.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from lightning_zero3 import torch_private
from lightning_zero3.gradients.accumulators import InAccumulator
from lightning_zero3.gradients.hooks import GradientHooks
from lightning_zero3.model.init_shard import InitShard
from lightning_zero3.ops.master import REST_DTYPE
from lightning_zero3.shards.backings import InBuffer
from lightning_zero3.shards.chunk import InSlot, Slot
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.resident import PlainContents
from lightning_zero3.tensor.sharded import (
    ShardedTensor,
    become,
    has_same_type,
    plain_gradient,
    replace_values,
    set_plain_gradient,
    shows_source,
    wrap,
)
from lightning_zero3.tensor.source import Source, Unreadable
from lightning_zero3.tensor.view import Geometry, blank_like, flat_in_order_of, is_whole, shown_in


class BoundParameter:
    def __init__(
        self,
        parameter: Tensor,
        backing: InSlot,
        hooks: GradientHooks,
        leave_views_behind: Callable[["BoundParameter"], None],
    ) -> None:
        self._leave_views_behind = leave_views_behind
        self.slot: Slot = backing.slot
        self.backing, self._hooks = backing, hooks
        source = Source(self.slot.name, self.slot.span.numel, backing)
        if isinstance(parameter, ShardedTensor) and isinstance(parameter.zero3_source.backing, InitShard):
            source = parameter.zero3_source if is_whole(parameter) else source  # Views made meanwhile come along.
            source.name, source.backing = self.slot.name, backing
        become(parameter, wrap(source, blank_like(parameter), self.slot.chunk.store.device))
        assert isinstance(parameter, ShardedTensor)
        self.parameter, backing.owner = parameter, weakref.ref(parameter)
        parameter.zero3_binding = hooks.owners[self.slot] = self
        self._last_gradient: Callable[[], Tensor | None] = lambda: None  # So that `p.grad is p.grad`.
        self._hook = None
        if parameter.is_floating_point() or parameter.is_complex():
            trainable = parameter.requires_grad  # A frozen parameter takes no hook, but may be unfrozen later.
            self._hook = parameter.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
            parameter.requires_grad_(trainable)

    @property
    def is_bound(self) -> bool:
        return getattr(self.parameter, "zero3_binding", None) is self

    @property
    def contents(self) -> PlainContents | None:
        """None unless the parameter is resident."""
        return vars(self.parameter).get("zero3_contents")

    def unbind(self) -> None:
        """Leave the parameter a sharded tensor that nothing updates. Its accumulated gradient is dropped."""
        self._hooks.owners.pop(self.slot, None)
        self._hooks.assigned.note(self.slot, None)
        self._hooks.local.pop(self.slot)
        if self.is_bound:
            if self.contents is not None:
                self.contents.withdraw()
            self.parameter.zero3_binding = None
            if self._hook is not None:
                self._hook.remove()

    def gradient(self) -> Tensor | None:
        parameter, hooks = self.parameter, self._hooks
        if self.slot in hooks.hidden:
            return plain_gradient(parameter)
        if not hooks.make_readable(self):
            why = (
                f"The gradient of {self.slot.name} cannot be used now: part of it is averaged over the ranks and part "
                "is not. Use it in `on_after_backward` or later, and get other gradients from `torch.autograd.grad`."
            )
            return wrap(Source(why, parameter.numel(), Unreadable(parameter.dtype, why)), parameter, parameter.device)
        if (plain := plain_gradient(parameter)) is not None or not hooks.shows_sum(self.slot):
            return plain
        source, gradient = hooks.accumulators.source(self.slot), self._last_gradient()
        if gradient is None or gradient.dtype != parameter.dtype or not shows_source(gradient, source, parameter):
            gradient = wrap(source, parameter, parameter.device)
            self._last_gradient = weakref.ref(gradient)
        return gradient

    def set_gradient(self, value: Tensor | None) -> None:
        copied: object = None
        if isinstance(value, ShardedTensor):
            if shows_source(value, self._hooks.accumulators.source(self.slot), self.parameter):
                return  # `p.grad *= x` assigns what it has just written.
            backing = value.zero3_source.backing
            if isinstance(backing, InAccumulator) and (other := self._hooks.owners.get(backing.slot, self)) is not self:
                flat = backing.read(value.dtype, value.device).clone()  # From now on, the two share this.
                other.set_gradient(shown_in(flat, other.parameter))
                value = shown_in(flat, value)
            else:
                copied = value.zero3_source if isinstance(backing, InBuffer) and backing.is_apart else None
                value = value.clone()
        elif value is not None and value.dtype != self.slot.chunk.dtype and not value.is_sparse:
            copied = value.untyped_storage()  # It is rounded when the parameter stops showing its master.
        if value is not None and self.parameter.dtype != value.dtype == self.slot.chunk.dtype:
            self.show_as(value.dtype)
        set_plain_gradient(self.parameter, value)
        self._hooks.assigned.note(self.slot, None if value is None else self.parameter, copied)
        self._hooks.local.pop(self.slot)
        self._hooks.accumulators.clear(self.slot)

    def take_gradient(self) -> Tensor | None:
        """Empty the parameter's own `grad`, and return it dense, flat and detached."""
        if (gradient := plain_gradient(self.parameter)) is None:
            return None
        set_plain_gradient(self.parameter, None)
        return flat_in_order_of(self.parameter, gradient.to_dense() if gradient.is_sparse else gradient)

    def assign(self, value: Tensor) -> None:
        if has_same_type(self.parameter, value):
            if self.contents is not None and not torch_private.has_memory_to_itself(self.contents.plain):
                self._leave_views_behind(self)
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
        parameter, gradient = self.parameter, plain_gradient(self.parameter)
        become(parameter, parameter.zero3_like(Geometry(parameter.shape, parameter.stride(), 0, dtype)))
        if gradient is not None:  # An optimizer's own step has assigned it.
            set_plain_gradient(parameter, gradient.to(dtype))

    def keep_hook_last(self) -> None:
        """The user's own post-accumulate hooks must still find the gradient."""
        if self._hook is not None:
            torch_private.run_hook_last(self.parameter, self._hook)

    def _on_gradient(self, parameter: Tensor) -> None:
        if parameter is not self.parameter:  # The graph was made before the parameter's contents were exchanged.
            gradient, earlier = plain_gradient(parameter), plain_gradient(self.parameter)
            set_plain_gradient(parameter, None)
            if gradient is not None:
                set_plain_gradient(self.parameter, gradient if earlier is None else earlier + gradient)
        self._hooks.arrive(self)


def as_sharded(parameter: Tensor, dtype: torch.dtype | None = None) -> AbstractContextManager[None]:
    """Within the block, a resident parameter is a sharded one, which may show another `dtype`."""
    contents = vars(parameter).get("zero3_contents")
    return nullcontext() if contents is None else contents.hidden(dtype)


def binding_of(parameter: Tensor) -> BoundParameter | None:
    binding = getattr(parameter, "zero3_binding", None)
    return binding if isinstance(binding, BoundParameter) else None


def bindings_of(parameters: Iterable[Tensor]) -> Sequence[BoundParameter]:
    return [bound for parameter in parameters if (bound := binding_of(parameter)) is not None]


def masters_of(module: nn.Module) -> dict[str, ShardedTensor]:
    """Return the fp32 masters of the 16-bit parameters that have one, by name."""
    return {
        name: wrap(bound.parameter.zero3_source, blank_like(parameter, torch.float32), HOST)
        for name, parameter in module.named_parameters()
        if (bound := binding_of(parameter)) and parameter.dtype in REST_DTYPE and not bound.slot.chunk.lacks_master
    }
