"""Every private torch API that we use, each behind a name that says what it is for.

tests/test_torch_private.py checks each one, so a new torch that changes it fails there first.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch.utils import _python_dispatch

Operator = torch._ops.OpOverload
DispatchMode = _python_dispatch.TorchDispatchMode
T = TypeVar("T", bound=Tensor)
C = TypeVar("C", bound=type)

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
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    torch._C._swap_tensor_impl(tensor, other)
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(tensor, hooks) is not None:
            setattr(tensor, hooks, getattr(tensor, hooks))  # Assigning them attaches them to the new contents.


def set_parameter_flag(tensor: Tensor, flag: bool) -> None:
    """Decide `isinstance(tensor, nn.Parameter)` for a tensor subclass."""
    if flag:
        vars(tensor)["_is_param"] = True
    else:
        vars(tensor).pop("_is_param", None)


def run_hook_last(parameter: Tensor, handle: torch.utils.hooks.RemovableHandle) -> None:
    """Move one of a parameter's post-accumulate hooks behind the others."""
    hooks: Any = parameter._post_accumulate_grad_hooks
    hooks[handle.id] = hooks.pop(handle.id)


def run_step_hook_first(optimizer: torch.optim.Optimizer, handle: torch.utils.hooks.RemovableHandle) -> None:
    """Move one of an optimizer's post-step hooks before the others."""
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(handle.id, last=False)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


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


def wait_for_collective(work: Any) -> None:
    """Wait for the boxed handle that a `c10d` operator returns."""
    if (unboxed := torch.distributed.Work.unbox(work)) is not None:  # NCCL gives none to a synchronous call.
        unboxed.wait()


def rendezvous_store() -> torch.distributed.Store:
    """The key-value store through which the ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def has_memory_to_itself(tensor: Tensor) -> bool:
    """Whether no other tensor views the same storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2  # The tensor's, and this storage object's.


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


def put_in_place_of_parameter(module: torch.nn.Module, name: str, tensor: Any) -> None:
    """`setattr`, which would refuse a tensor that is part of a graph."""
    module._parameters[name] = tensor


@cache
def exempt_from_swapping(cls: type[Tensor]) -> None:
    """Have `Module.to` and `parametrize` assign to `.data` of this class, as they do unless it can be compiled.

    Otherwise they call `swap_tensors`, even to change nothing, and that has the faults listed at `swap_contents`.
    """
    user: Any
    for user in (torch.nn.modules.module, torch.nn.utils.parametrize):

        def wants_swap(tensor: object, others: Any = user.is_traceable_wrapper_subclass) -> bool:
            return not isinstance(tensor, cls) and others(tensor)

        user.is_traceable_wrapper_subclass = wants_swap


def version(tensor: Tensor) -> int:
    """How often the tensor was written in place, if that is counted."""
    return 0 if tensor.is_inference() else tensor._version


def in_compiler() -> bool:
    """Whether this thread is compiling, as opposed to running what was compiled."""
    return torch._guards.CompileContext.try_get() is not None


def recheck_parameters(module: torch.nn.Module) -> None:
    """Call after parameters have changed their class in place, or a graph compiled for plain ones would crash on them.

    torch 2.11 checks a module's parameters against a graph only if the dictionary that holds them has changed.
    """
    for part in module.modules():
        part._parameters[""] = None
        del part._parameters[""]


def is_functional(tensor: Tensor) -> bool:
    """Whether this is a stand-in of the compiler's second trace, the one that records operators."""
    return isinstance(tensor, torch._subclasses.functional_tensor.FunctionalTensor)


def hide_from_dynamo(package: str) -> None:
    """Have a call into the package end a graph, and its own functions run as they are."""
    from torch._dynamo import trace_rules

    trace_rules.add(package)


def never_compiled(cls: C) -> C:
    """Have the methods of a class run as they are, and also whatever they call.

    Unlike `torch.compiler.disable`, this adds no cost to a call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for member in vars(cls).values():
        parts = (member.fget, member.fset, member.fdel) if isinstance(member, property) else (member,)
        for function in (getattr(part, "__func__", part) for part in parts):
            if isinstance(function, FunctionType):
                frames.set_code_exec_strategy(function.__code__, skip)
    return cls


@cache
def serve_triton_kernels(cls: type[T], read: Callable[[T], Tensor], on_write: Callable[[], None]) -> None:
    """A Triton kernel in a graph gets `read(tensor)` for each tensor of this class. torch would refuse the call."""
    from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    handlers: Any = triton_kernel_wrapper_mutation.python_key_table
    record = handlers[FunctionalTensorMode]

    def read_and_record(mode: Any, *, kwargs: dict[str, Any], **launch: Any) -> Any:
        with mode:
            values: Any = {name: read(value) for name, value in kwargs.items() if isinstance(value, cls)}
        result = record(mode, kwargs=kwargs | values, **launch)
        if any(torch._functionalize_has_data_mutation(value.elem) for value in values.values()):  # type: ignore[attr-defined]
            on_write()
        return result

    handlers[FunctionalTensorMode] = read_and_record


def outside_tracing() -> AbstractContextManager[Any]:
    """Within this, new tensors are real and no operator is recorded."""
    return _python_dispatch._disable_current_modes()


def set_own_dispatch(wrapper: Tensor, dispatch: Callable[..., Any]) -> None:
    """Give one tensor another `__torch_dispatch__` than its class has."""
    vars(wrapper)["__torch_dispatch__"] = dispatch


def share_storage(wrapper: Tensor, base: Tensor) -> None:
    """Give a wrapper the empty storage of another, and leave it its geometry."""
    torch._functionalize_unsafe_set(wrapper, base)


@dataclass(frozen=True)
class _JointPasses:
    earlier: Any
    edit: Callable[[fx.Graph], None]

    def __call__(self, module: fx.GraphModule, inputs: Any) -> fx.GraphModule:
        module = self.earlier(module, inputs) if self.earlier else module
        self.edit(module.graph)
        return module


def add_joint_pass(edit: Callable[[fx.Graph], None]) -> None:
    """Run `edit` on each graph of forward and backward before it is split, after any pass that is set now."""
    from torch._functorch import config

    present: Any = config.joint_custom_pass
    if not (isinstance(present, _JointPasses) and present.edit is edit):
        config.joint_custom_pass = _JointPasses(present, edit)


@cache
def lower_in_place(operator: Operator, borrowing: Operator, may_borrow: Callable[[fx.Node], bool]) -> None:
    """Have Inductor call `operator` no earlier than the graph does, and `borrowing` instead where it `may_borrow`.

    Both must give aligned memory. Inductor frees that of `borrowing` as usual, but neither writes to it nor reuses it.
    """
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    def lower(*args: Any) -> Any:
        graph = V.graph
        # Only these are never fused with what follows, so waiting for one costs no fusion.
        kinds = (ir.ExternKernelOut, ir.ExternKernelAlloc, ir.TemplateBuffer)
        before = next((each for each in reversed(graph.operations) if isinstance(each, kinds)), None)
        borrows = may_borrow(graph.current_node)
        result = lowering.fallback_handler(borrowing if borrows else operator, False)(*args)
        call = next(each for each in reversed(graph.operations) if isinstance(each, ir.FallbackKernel))
        # It would guess from the input on the host that the result is not aligned, and write slower kernels.
        graph.unaligned_buffers.discard(call.outputs[0].get_name())
        if borrows:  # An alias is left alone. An alias of the operator's input would also live as long as that does.
            call.outputs[0].get_inputs_that_alias_output = lambda: [call.get_name()]
        if before is not None:
            graph.additional_buffer_deps[call.get_operation_name()].add(before.get_name())
        return result

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)
