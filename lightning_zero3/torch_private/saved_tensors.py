"""The private APIs of autograd's stack of saved-tensor hooks, of which only the innermost pair is ever called."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from lightning_zero3.torch_private import in_backward, is_recording

_autograd: Any = torch._C._autograd
_disable, _enable = _autograd._saved_tensors_hooks_disable, _autograd._saved_tensors_hooks_enable


def can_be_hooked() -> bool:
    """Whether hooks may be added here, and would last: backward runs on a copy of the stack."""
    return _autograd._saved_tensors_hooks_is_enabled() and not in_backward() and not is_recording()


def are_free() -> bool:
    """Whether nobody has hooks installed, or has forbidden them."""
    return can_be_hooked() and _innermost() is None


def inputs_of_saving_function() -> tuple[Any, ...] | None:
    """The arguments of the custom `autograd.Function` for which the asking pack hook was called, or else None."""
    caller = sys._getframe(1).f_back  # None on autograd's own thread, which saves tensors for a second derivative.
    if caller is None or caller.f_code is not torch.autograd.Function.apply.__code__:
        return None
    return (*caller.f_locals["args"], *caller.f_locals["kwargs"].values())


@contextmanager
def hooking_outermost(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Iterator[None]:
    """Put hooks beneath any that are active, which must all have ended when the block does.

    They step aside for code that forbids hooks, as `torch.func` does.
    """
    is_aside = False

    def disable(*args: Any, **kwargs: Any) -> None:
        nonlocal is_aside
        if _innermost() == (pack, unpack):
            _autograd._pop_saved_tensors_default_hooks()
            is_aside = True
        _disable(*args, **kwargs)

    def enable() -> None:
        nonlocal is_aside
        _enable()
        if is_aside:
            _autograd._push_saved_tensors_default_hooks(pack, unpack)
            is_aside = False

    others = []
    while (hooks := _innermost()) is not None:
        others.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in ((pack, unpack), *reversed(others)):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    try:
        with patch.multiple(_autograd, _saved_tensors_hooks_disable=disable, _saved_tensors_hooks_enable=enable):
            yield
    finally:
        if not is_aside:
            _autograd._pop_saved_tensors_default_hooks()


def _innermost() -> tuple[Any, Any] | None:
    return _autograd._top_saved_tensors_default_hooks(True)
