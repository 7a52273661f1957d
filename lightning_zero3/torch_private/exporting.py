"""The places where TorchScript's C++ reads a weight's memory, which would crash for a tensor that has none."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T", bound=Tensor)

_C: Any = torch._C
_READERS = [
    *((_C.ScriptModule, name) for name in ("save", "save_to_buffer", "_save_for_mobile", "_save_to_buffer_for_mobile")),
    (_C, "_freeze_module"),
]


@cache
def serve_torchscript(cls: type[T], copy: Callable[[T], Tensor]) -> None:
    """Make scripted modules hold `copy(weight)` for each weight of this class, while they are saved or frozen."""

    def with_copies(read: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            copies: dict[int, Tensor] = {}  # Tied weights stay tied.
            with ExitStack() as restore:
                for part in _parts(module):
                    for name, weight in _C.ParameterDict(part).items():
                        if isinstance(weight, cls):
                            restore.callback(part.setattr, name, weight)
                            part.setattr(name, copies.setdefault(id(weight), copy(weight)))
                return read(module, *args, **kwargs)

        return call

    for owner, name in _READERS:
        setattr(owner, name, with_copies(getattr(owner, name)))


@cache
def guard_old_onnx_exporter(check: Callable[[torch.nn.Module], None]) -> None:
    """Call `check(module)` when `torch.onnx.export(dynamo=False)` starts. Nothing else uses this name."""
    jit: Any = torch.jit
    state_dict = jit._unique_state_dict

    def checked(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        check(module)
        return state_dict(module, *args, **kwargs)

    jit._unique_state_dict = checked


def _parts(module: Any) -> Iterator[Any]:
    yield module
    for _, child in _C.ModuleDict(module).items():
        yield from _parts(child)
