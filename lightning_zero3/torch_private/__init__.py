"""Every private torch API that we use, each behind a name that says what it is for. The compiler's are in compiler.py.

tests/test_torch_private.py checks each one, so a new torch that changes it fails there first.
"""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.optim import _muon
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils import _python_dispatch
from torch.utils.hooks import RemovableHandle

NEWEST_TESTED = (2, 16)

Operator = torch._ops.OpOverload
DispatchMode = _python_dispatch.TorchDispatchMode
T = TypeVar("T", bound=Tensor)

no_torch_function: Any = torch._C._disabled_torch_function_impl
_library = torch.library.Library("aten", "IMPL")


def make_wrapper(
    cls: type[T], size: Sequence[int], stride: Sequence[int], offset: Any, dtype: torch.dtype, device: torch.device
) -> T:
    """A tensor with a shape and no memory. C++ that asks for its pointer gets an error instead of a null."""
    wrapper = Tensor._make_wrapper_subclass(cls, size, stride, offset, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Exchange classes and values, but leave `tensor` its identity, its attributes and its hooks.

    `torch.utils.swap_tensors` refuses tensors with weak references or live views, and drops attributes and hooks.
    """
    other.requires_grad_(tensor.requires_grad)
    if not tensor._is_view() and tensor.is_leaf and tensor.grad_dtype != tensor.dtype:  # Asking a view may raise.
        other.grad_dtype = tensor.grad_dtype
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    torch._C._swap_tensor_impl(tensor, other)
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(tensor, hooks) is not None:
            setattr(tensor, hooks, getattr(tensor, hooks))  # Assigning them attaches them to the new contents.


def has_multi_grad_hook(tensor: Tensor) -> bool:
    """Whether `register_multi_grad_hook` waits for the tensor's gradient accumulator, on which it puts no hook."""
    names = (getattr(hook, "__qualname__", "") for hook in (tensor._backward_hooks or {}).values())
    return any(name.startswith("register_multi_grad_hook.") for name in names)


def set_data(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`, past any override of that."""
    torch._C.TensorBase.data.__set__(tensor, value)  # type: ignore[attr-defined]


def copy_version(tensor: Tensor, source: Tensor) -> None:
    """Give `tensor` the count of in-place changes that `source` has."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (source._version,))


def other_references(tensor: Tensor) -> int:
    """How many views, graph nodes and running operators refer to the tensor's contents."""
    return tensor._use_count() - 1  # type: ignore[attr-defined]


def is_in_a_graph(tensor: Tensor) -> bool:
    """Whether it has a `grad_fn`. Asking raises for a view from under `no_grad` whose base has changed since."""
    try:
        return tensor.grad_fn is not None
    except RuntimeError:
        return False


def is_wrapping_in_parameter() -> bool:
    """Whether the method that asks was called by `nn.Parameter(tensor)`."""
    return sys._getframe(2).f_code is torch.nn.Parameter.__new__.__code__


def set_parameter_flag(tensor: Tensor, flag: bool) -> None:
    """Decide `isinstance(tensor, nn.Parameter)` for a tensor subclass."""
    if flag:
        vars(tensor)["_is_param"] = True
    else:
        vars(tensor).pop("_is_param", None)


def run_hook_last(parameter: Tensor, handle: RemovableHandle) -> None:
    """Move one of a parameter's post-accumulate hooks behind the others."""
    hooks: Any = parameter._post_accumulate_grad_hooks
    hooks[handle.id] = hooks.pop(handle.id)


def run_step_hooks_innermost(optimizer: Any, before: RemovableHandle, after: RemovableHandle) -> None:
    """Move one of an optimizer's pre-step hooks after the others, and one of its post-step hooks before the others."""
    optimizer._optimizer_step_pre_hooks.move_to_end(before.id)
    optimizer._optimizer_step_post_hooks.move_to_end(after.id, last=False)


def has_step_pre_hooks(optimizer: Any) -> bool:
    """Whether a hook runs before the optimizer's step: one of its own, or one for all optimizers."""
    return bool(optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks)


def collects_by_group(cls: type) -> bool:
    """Whether `around_collecting` works on optimizers of this class."""
    return cls.__module__.split(".")[:2] == ["torch", "optim"] and hasattr(cls, "_init_group")


@contextmanager
def around_collecting(
    optimizer: Any, step: CodeType, around: Callable[[dict[str, Any]], AbstractContextManager[None]]
) -> Iterator[None]:
    """Within the block, enter `around(group)` while `step`, one of torch's, looks up a group's gradients."""
    collect = optimizer._init_group

    def surrounded(group: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        with around(group) if sys._getframe(1).f_code is step else nullcontext():
            return collect(group, *args, **kwargs)

    optimizer._init_group = surrounded
    try:
        yield
    finally:
        del optimizer._init_group


def orthogonalise(matrix: Tensor, coefficients: Any, iterations: int, eps: float) -> Tensor:
    """As `torch.optim.Muon` does, in bf16. A matrix in that dtype is overwritten."""
    return _muon._zeropower_via_newtonschulz(matrix, coefficients, iterations, eps)


def muon_rate(lr: float, adjustment: str | None, shape: torch.Size) -> float:
    """The learning rate that `torch.optim.Muon` uses for a matrix of this shape."""
    return _muon._adjust_lr(lr, adjustment, shape)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@cache
def argument_names(operator: Operator) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def written_names(operator: Operator) -> list[str]:
    """The arguments that the operator's schema marks as written."""
    return [arg.name for arg in operator._schema.arguments if arg.alias_info and arg.alias_info.is_write]


def is_composite(operator: Operator) -> bool:
    """Whether the operator is only ever a sequence of others. Such a one reaches a subclass in inference mode."""
    has_kernel = operator.has_kernel_for_dispatch_key
    return has_kernel(DispatchKey.CompositeImplicitAutograd) and not operator.has_kernel_for_any_dispatch_key(
        torch._C.DispatchKeySet(DispatchKey.CPU).add(DispatchKey.CUDA).add(DispatchKey.CompositeExplicitAutograd)
    )


def decompose(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a composite operator's C++ body as torch would for plain tensors, with the caller's autocast state."""
    # Restoring that state would also mark a view as a view twice, and views have no use for autocast.
    with nullcontext() if operator.is_view else torch.overrides.enable_reentrant_dispatch():
        return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def call_from_dispatch(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator from a `__torch_dispatch__`, whose switched-off keys its kernel's own calls may need.

    Without them, complex `pinv` ignores its conjugates, and a custom operator's body is not autocast.
    """
    exclude = torch._C._SetExcludeDispatchKeyGuard
    with exclude(DispatchKey.Conjugate, False), exclude(DispatchKey.Negative, False):
        if operator.namespace == "aten":
            if not operator._opname.startswith("_foreach_"):
                return operator(*args, **kwargs)
            with exclude(DispatchKey.ADInplaceOrView, False):  # Its parts count the writes.
                return operator(*args, **kwargs)
        with torch.overrides.enable_reentrant_dispatch():
            on_cpu, on_cuda = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        with exclude(DispatchKey.AutocastCPU, not on_cpu), exclude(DispatchKey.AutocastCUDA, not on_cuda):
            return operator(*args, **kwargs)


def has_own_dispatch(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def intercepts_operators(cls: type[Tensor]) -> bool:
    """Whether a subclass of `nn.Parameter` has a `__torch_function__` or a `__torch_dispatch__` of its own."""
    return cls.__torch_function__ is not no_torch_function or has_own_dispatch(cls)


def is_recording() -> bool:
    """Whether operators are being traced or captured, instead of simply run."""
    keys = torch._C._TorchDispatchModeKey
    is_traced = any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))
    return is_traced or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def set_geometry(wrapper: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> None:
    """Change a wrapper's shape in place, from inside its own dispatch."""
    with torch._C._DisableTorchDispatch():
        wrapper.as_strided_(size, stride, offset)


def guard_data_assignment(check: Callable[[Tensor, Tensor], None]) -> None:
    """Call `check(tensor, value)` before `tensor.data = value`, whenever either is a dispatching subclass."""
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def guarded(tensor: Tensor, value: Tensor) -> bool:
        check(tensor, value)
        return operator._op_dk(DispatchKey.CompositeImplicitAutograd, tensor, value)

    _library.impl(operator, guarded, "PythonTLSSnapshot")


def add_dispatch_mode(mode: DispatchMode) -> None:
    """Make `mode` this thread's outermost, whatever others have been entered."""
    others = [_python_dispatch._pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    for each in (mode, *reversed(others)):
        _python_dispatch._push_mode(each)


def remove_dispatch_mode(mode: DispatchMode) -> bool:
    """Take `mode` from anywhere in this thread's stack. Say whether it was there."""
    modes = [_python_dispatch._pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    for each in reversed(modes):
        if each is not mode:
            _python_dispatch._push_mode(each)
    return mode in modes


@contextmanager
def without_dispatch_mode(mode: DispatchMode) -> Iterator[None]:
    was_there = remove_dispatch_mode(mode)
    try:
        yield
    finally:
        if was_there:
            add_dispatch_mode(mode)


def profiler_range(name: str) -> AbstractContextManager[object]:
    """`record_function`, which takes 10 µs even when nothing is recorded, only while a profiler runs."""
    return torch.profiler.record_function(name) if torch.autograd.profiler._is_profiler_enabled else nullcontext()


def norms(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """The 2-norm of each tensor, computed in `dtype`, in a few launches."""
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def add_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_add_(targets, sources)


def allocator_settings() -> str:
    """The settings of torch's CUDA allocator, as in `PYTORCH_ALLOC_CONF`."""
    return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]


def set_allocator_settings(*settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(",".join(filter(None, settings)))


@cache
def warn_if_untested(version: str = torch.__version__) -> None:
    """Say once that this torch is newer than any against which these APIs were checked."""
    if tuple(map(int, version.split(".")[:2])) > NEWEST_TESTED:
        newest = ".".join(map(str, NEWEST_TESTED))
        warnings.warn(
            f"lightning-zero3 is tested up to torch {newest}, and this is {version}. It uses private APIs of torch's: "
            f"if a run fails inside it, upgrade lightning-zero3 or install torch {newest}.",
            stacklevel=1,
        )


def has_storage(tensor: Tensor) -> bool:
    """False for the wrappers of `torch.func`, and the zeros of forward-mode AD, which are of the plain class."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def has_memory_to_itself(tensor: Tensor) -> bool:
    """Whether no other tensor views the same storage."""
    return tensors_on(tensor.untyped_storage()) <= 1


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors, in Python or in C++, view a storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # Less this object's own reference.


def version_of(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def broadcast_coalesced(tensors: list[Tensor]) -> None:
    """Give every rank the values of rank 0, as DDP does for buffers: without bumping version counters."""
    torch.distributed._broadcast_coalesced(torch.distributed.group.WORLD, tensors, 250 << 20, 0)  # type: ignore[arg-type]


def saved_tensor_recipe(storage: object, tensor: Tensor) -> tuple[Any, ...]:
    """What `torch.save` pickles for a tensor of this geometry whose values are in `storage`."""
    geometry: tuple[Any, ...] = (0, tuple(tensor.shape), tensor.stride(), False, {})
    if saved_storage_type(tensor.dtype) is torch.UntypedStorage:
        return torch._utils._rebuild_tensor_v3, (storage, *geometry, tensor.dtype)
    return torch._utils._rebuild_tensor_v2, (storage, *geometry)


def saved_storage_type(dtype: torch.dtype) -> type:
    """The class by which a file of `torch.save` names a storage of `dtype`."""
    name = torch.storage._dtype_to_storage_type_map().get(dtype)
    return getattr(torch, name) if name else torch.UntypedStorage


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """`storage.untyped()` without its deprecation warning: pickling a tensor still yields typed storages."""
    return storage._untyped_storage


def parameters_with_layers(module: torch.nn.Module) -> list[tuple[torch.nn.Module, Tensor]]:
    """Each parameter with its layer, in any order. `parameters()` takes several times as long, to build their names."""
    layers, seen = [module], {None, module}
    for layer in layers:
        for child in layer._modules.values():
            if child not in seen:
                seen.add(child)
                layers.append(child)  # type: ignore[arg-type]
    return [(layer, parameter) for layer in layers for parameter in layer._parameters.values() if parameter is not None]


def put_in_place_of_parameter(module: torch.nn.Module, name: str, tensor: Any) -> None:
    """`setattr`, which would refuse a tensor that is part of a graph."""
    module._parameters[name] = tensor
