"""Catches an operator that runs out of device memory, has memory given back, and runs the operator again.

torch's allocator has no hook that could do so, which leaves a dispatch mode. That costs 15 µs an operator, so the
planner suspends it for the passes whose needs it knows. In a hook that runs very many operators, such as `generate`,
it stands down until the next batch if half of the device is free.
"""

import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from lightning_zero3 import torch_private
from lightning_zero3.tensor.view import SourceView

_MANY_OPERATORS = 500

_is_composite = cache(torch_private.is_composite)


class OomRetryMode(torch_private.DispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        device: torch.device,
        rescue: Callable[[], bool],
        after_operator: Callable[[], None],
        may_stand_down: Callable[[], bool],
    ) -> None:
        """`rescue` says whether it has freed anything."""
        super().__init__()
        self._device, self._rescue, self._after_operator = device, rescue, after_operator
        self._may_stand_down, self._operators, self._stood_down = may_stand_down, 0, False
        self._hook: RemovableHandle | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise the mode would switch `torch.compile` off.

    def arm(self) -> None:
        torch_private.add_dispatch_mode(self)
        _armed.add(self)

    def disarm(self) -> None:
        torch_private.remove_dispatch_mode(self)
        _armed.discard(self)
        self._stood_down = False
        self.resume()

    def resume(self) -> None:
        """Undo standing down, and count operators anew."""
        if self._stood_down:
            torch_private.add_dispatch_mode(self)
        self._operators, self._stood_down = 0, False
        if self._hook is not None:
            self._hook.remove()

    def suspended(self) -> AbstractContextManager[None]:
        return torch_private.without_dispatch_mode(self)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(operator, torch_private.Operator):  # Control flow and flex attention.
            return operator(*args, **kwargs)
        if any(issubclass(cls, SourceView) for cls in types):
            return NotImplemented  # It goes first, and the plain operators that it runs come back here.
        if any(map(torch_private.has_own_dispatch, types)):
            return operator(*args, **kwargs)
        if _is_composite(operator) and not any(isinstance(arg, torch.Tensor) and arg.is_nested for arg in args):
            with self:  # It comes whole in inference mode, and its parts must still see autocast.
                return torch_private.decompose(operator, args, kwargs)
        if operator.is_view:
            return operator(*args, **kwargs)
        result = self._retrying(operator, args, kwargs)
        self._after_operator()
        self._operators += 1
        if self._operators == _MANY_OPERATORS and self._may_stand_down():
            # A mode cannot leave the stack from inside its own dispatch, so it does at the next module's call.
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._stand_down)
        return result

    def _stand_down(self, *_: object) -> None:
        if self._hook is not None and torch_private.remove_dispatch_mode(self):
            self._hook.remove()
            self._stood_down = True

    def _retrying(self, operator: torch_private.Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operator may draw random numbers before it allocates."""
        generator = None
        if torch.Tag.nondeterministic_seeded in operator.tags:
            given = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Generator))
            generator = next(given, None) or _default_generator(self._device)
        before = generator.get_state() if generator else None
        while True:
            try:
                return torch_private.call_from_dispatch(operator, args, kwargs)
            except torch.OutOfMemoryError:
                if not self._rescue() or not _can_run_again(operator):
                    raise
            if generator and before is not None:
                generator.set_state(before)


@cache
def _can_run_again(operator: torch_private.Operator) -> bool:
    """torch's own operators allocate before they write, unless they go through a list. Others may have written."""
    goes_through_a_list = operator.overloadpacket.__name__.startswith(("_foreach_", "_fused_", "_amp_foreach_"))
    return not torch_private.written_names(operator) or (operator.namespace == "aten" and not goes_through_a_list)


def _default_generator(device: torch.device) -> torch.Generator | None:
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return torch.default_generator
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.default_generators[device.index]


def _disarm_all() -> None:
    for mode in list(_armed):
        mode.disarm()


_armed: weakref.WeakSet[OomRetryMode] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disarm_all)  # A DataLoader worker has no business with the GPU.
