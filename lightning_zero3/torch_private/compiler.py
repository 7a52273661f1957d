"""The private APIs of Dynamo, AOTAutograd and Inductor that are needed to compile with sharded tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, fx
from torch.utils import _python_dispatch

from lightning_zero3.torch_private import Operator

T = TypeVar("T", bound=Tensor)
C = TypeVar("C", bound=type)


@cache
def exempt_from_swapping(cls: type[Tensor]) -> None:
    """Make `Module.to` and `parametrize` assign to `.data` of this class, as they do for non-traceable tensors.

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


def in_dynamo() -> bool:
    """As `in_compiler`, but not for `torch.export`, which newer versions of torch count as compiling."""
    return in_compiler() and getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None) is not None


def restart() -> NoReturn:
    """Make Dynamo trace the present frame again, from its start."""
    from torch._dynamo.exc import RestartAnalysis

    raise RestartAnalysis(restart_reason="a parameter has changed its class")


def recheck_parameters(module: torch.nn.Module) -> None:
    """Make Dynamo recheck parameters whose class changed in place. A graph compiled for plain ones would crash.

    torch 2.11 checks a module's parameters against a graph only if the dictionary that holds them has changed.
    """
    for part in module.modules():
        if not isinstance(part, torch.jit.ScriptModule):
            part._parameters[""] = None
            del part._parameters[""]


def is_functional(tensor: Tensor) -> bool:
    """Whether this is a `FunctionalTensor` of AOTAutograd's trace, the one that records operators."""
    return isinstance(tensor, torch._subclasses.functional_tensor.FunctionalTensor)


def hide_from_dynamo(package: str) -> None:
    """Make Dynamo break the graph at a call into `package`, and run its functions eagerly."""
    from torch._dynamo import trace_rules

    trace_rules.add(package)


def never_compiled(cls: C) -> C:
    """Make the methods of a class, and whatever they call, run eagerly under `torch.compile`.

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
    """Pass `read(tensor)` to Triton kernels in a graph for each tensor of this class. torch would refuse the call."""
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


@cache
def serve_control_flow(cls: type[Tensor], run: Callable[..., Any]) -> None:
    """Call `run(operator, *arguments)` when `torch.cond` or its like gets a tensor of this class."""
    from torch._higher_order_ops import cond, scan, while_loop  # noqa: F401  They register their operators.

    for name in ("cond", "while_loop", "while_loop_stack_output", "scan", "map_impl"):
        operator = getattr(torch.ops.higher_order, name)
        operator.py_impl(cls)(partial(run, operator))


def outside_tracing() -> AbstractContextManager[Any]:
    """Within this, new tensors are real and no operator is recorded."""
    return _python_dispatch._disable_current_modes()


def set_own_dispatch(wrapper: Tensor, dispatch: Callable[..., Any]) -> None:
    """Give one tensor another `__torch_dispatch__` than its class has."""
    vars(wrapper)["__torch_dispatch__"] = dispatch


def share_storage(wrapper: Tensor, base: Tensor) -> None:
    """Make a wrapper tensor share the empty storage of `base`, keeping its own shape and strides."""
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
    """Make Inductor call `operator` no earlier than the graph does, and `borrowing` instead where `may_borrow` holds.

    Both must give aligned memory, `borrowing` in a list of one. Inductor frees that as usual, but neither writes to it
    nor reuses it.
    """
    from torch._inductor import config, ir, lowering
    from torch._inductor.virtualized import V

    def lower(*args: Any) -> Any:
        graph = V.graph
        # Only these are never fused with what follows, so waiting for one costs no fusion.
        kinds = (ir.ExternKernelOut, ir.ExternKernelAlloc, ir.TemplateBuffer)
        before = next((each for each in reversed(graph.operations) if isinstance(each, kinds)), None)
        # A CUDA graph would get that list as an input, and it copies the weight in anyway.
        borrows = may_borrow(graph.current_node) and not config.triton.cudagraphs
        result = lowering.fallback_handler(borrowing if borrows else operator, False)(*args)
        call = next(each for each in reversed(graph.operations) if isinstance(each, ir.FallbackKernel))
        output: Any = call.outputs[0] if call.outputs else call  # From torch 2.14 on, a lone result is the call.
        # Inductor would guess from the host input that the result is unaligned, and generate slower kernels.
        graph.unaligned_buffers.discard(output.get_name())
        if borrows:  # Inductor never reuses an alias. Alias the call: an alias of the input would live too long.
            output.get_inputs_that_alias_output = lambda: [call.get_name()]
        if before is not None:
            graph.additional_buffer_deps[call.get_operation_name()].add(before.get_name())
        return result[0] if borrows else result

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)
