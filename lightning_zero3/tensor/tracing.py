"""Sharded tensors under `torch.compile`.

Note [Compiling]
To the compiler, a sharded tensor wraps one small tensor on the host: its handle, whose number says which source to
read. The number is an input of the graph, so blocks of the same shape share one. While a graph is traced, views stay
storage-less as they do outside it, and each read becomes a call of `zero3::fetch` on the handle. Backward makes those
calls again, so it is the handle that is saved. A write cannot be traced: it ends the graph, and runs outside.

A compiler takes an operator's result for its own, to overwrite, reuse or return. So `fetch` gives a copy. Only when
Inductor has finished rewriting the graph, and the values go to operators that just read, does it become `borrow`.
"""

import operator as python_operator
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.dispatch import dispatch
from lightning_zero3.tensor.source import Backing, Cast, Source
from lightning_zero3.tensor.view import SourceView, map_views, shown_in, values_of
from lightning_zero3.torch_private import Operator, compiler

aten = torch.ops.aten

_INDUCTOR_ALIGNMENT_BYTES = 16  # Its kernels assume this of an operator's result.
# These never write to a weight or return it, whatever Inductor makes of them. They also have the large weights.
_ONLY_READ = (
    *(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward),
    *(aten.embedding, aten.index),
)
_REARRANGE = (aten.cat, aten.clone, aten._to_copy, aten._unsafe_view, torch.ops.prims.convert_element_type)


class Outline(NamedTuple):
    """What a graph depends on, besides a sharded tensor's shape and strides."""

    numel: int  # Of its source.
    offset: int | torch.SymInt
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class _Referent:
    """The tensor that a handle refers to. It lives as long as the handle, which backward may keep past the tensor."""

    alias: SourceView  # Has the tensor's source and its version counter, but no reference to the tensor.
    version: int


_referents: weakref.WeakValueDictionary[int, _Referent] = weakref.WeakValueDictionary()
_numbers = count()


class OnceCompiled:
    """A class method that a tensor lacks until `torch.compile` has seen it.

    torch treats traceable subclasses specially elsewhere too: `torch.export` would store handles instead of weights.
    """

    def __init__(self, method: Callable[..., Tensor]) -> None:
        self.__func__ = method

    def __get__(self, view: SourceView | None, cls: type) -> Callable[..., Tensor]:
        if view is None or "zero3_last_handle" in vars(view) or compiler.in_dynamo() or is_traced(view):
            return MethodType(self.__func__, cls)
        raise AttributeError(self.__func__.__name__)


def handle_of(view: SourceView) -> Tensor:
    """Return the tensor's handle. A new one is made on first use, and after each change to the values."""
    if isinstance(backing := view.zero3_source.backing, Traced):
        return backing.handle
    handle, version = vars(view).get("zero3_last_handle"), compiler.version(view)
    if handle is None or vars(handle)["zero3_referent"].version != version:
        with compiler.outside_tracing(), torch.inference_mode(False):
            number, referent = next(_numbers), _Referent(view.detach(), version)  # type: ignore[arg-type]
            handle = torch.tensor([number], device=HOST)  # Not a scalar, which Inductor would move to the GPU.
        _referents[number] = vars(handle)["zero3_referent"] = referent
        vars(view)["zero3_last_handle"] = handle
        compiler.exempt_from_swapping(SourceView)
    return handle


def was_compiled(tensor: Tensor) -> bool:
    return "zero3_last_handle" in vars(tensor)


def drop_handle(tensor: Tensor) -> None:
    """Invalidate the tensor's handle. Call it before the tensor gets another source."""
    if "zero3_last_handle" in vars(tensor):
        vars(tensor)["zero3_last_handle"] = None


def outline_of(view: SourceView) -> Outline:
    source, offset = view.zero3_source, view.storage_offset()
    if type(offset) is not int and isinstance(source.backing, Traced) and compiler.is_functional(source.backing.handle):
        offset = int(offset)  # The view enters or leaves the graph, and an outline cannot vary from call to call.
    return Outline(source.numel, offset, view.dtype, view.device)


def source_of(handle: Tensor, outline: Outline) -> Source:
    if type(handle) is Tensor and not handle.is_meta:
        return _referent_of(handle).alias.zero3_source
    return Source("a sharded tensor", outline.numel, Traced(handle, outline))


def _referent_of(handle: Tensor) -> _Referent:
    if (referent := _referents.get(int(handle))) is None:
        raise RuntimeError(
            "A compiled graph asked for a sharded tensor that has since been changed or freed. Run backward before "
            "the optimizer's step, and export or save a model only after `fit` has returned."
        )
    return referent


def _read(handle: Tensor, shown: torch.dtype, dtype: torch.dtype, device: torch.device) -> Tensor:
    referent = _referent_of(handle)
    source = referent.alias.zero3_source
    if compiler.version(referent.alias) != referent.version:  # Autograd has checked only the handle.
        raise RuntimeError(
            f"{source.name} is needed for gradient computation, but has been modified by an inplace operation or "
            "an optimizer's step since the forward pass. Run backward first."
        )
    return (source.backing if dtype == shown else Cast(source, shown, dtype)).read(dtype, device)


def _fetch(handle: Tensor, numel: int, shown: torch.dtype, dtype: torch.dtype, device: torch.device, _: int) -> Tensor:
    return _read(handle, shown, dtype, device).clone()


def _borrow(handle: Tensor, numel: int, shown: torch.dtype, dtype: torch.dtype, device: torch.device, _: int) -> Any:
    values = _read(handle, shown, dtype, device)
    return [values.clone() if values.data_ptr() % _INDUCTOR_ALIGNMENT_BYTES else values]


def _blank(handle: Tensor, numel: int, shown: torch.dtype, dtype: torch.dtype, device: torch.device, _: int) -> Tensor:
    return torch.empty(numel, dtype=dtype, device=device)


_library = torch.library.Library("zero3", "DEF")
for _name, _kernel, _fake, _result in (
    ("fetch", _fetch, _blank, "Tensor"),
    ("borrow", _borrow, lambda *args: [_blank(*args)], "Tensor[]"),
):
    _library.define(
        f"{_name}(Tensor handle, int numel, ScalarType shown, ScalarType dtype, Device device, int use) -> {_result}",
        tags=[torch.Tag.cudagraph_unsafe],  # It waits on the host, and its result is at another address each time.
    )
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"zero3::{_name}", _fake, lib=_library)
FETCH, BORROW = torch.ops.zero3.fetch.default, torch.ops.zero3.borrow.default

compiler.hide_from_dynamo("lightning_zero3")  # A compiled `training_step` may run backward and the step.


class Traced(Backing):
    """The backing of the fake tensors with which a graph is traced."""

    def __init__(self, handle: Tensor, outline: Outline) -> None:
        self.handle, self.dtype, self._numel = handle, outline.dtype, outline.numel
        # Equal calls would be merged, and a shared weight then held from its first use to its last.
        self._uses = count(_revision())

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        compiler.add_joint_pass(_fetch_again_in_backward)
        compiler.lower_in_place(FETCH, BORROW, _is_only_read)
        return FETCH(self.handle, self._numel, self.dtype, dtype, device, next(self._uses))

    def write(self, values: Tensor) -> bool:
        _end_graph("A write to")


def is_traced(view: SourceView) -> bool:
    return isinstance(view.zero3_source.backing, Traced)


def mark_if_traced(view: SourceView) -> None:
    """Give a fake tensor the tracing dispatch. It must have the real class, and real tensors should not pay a check."""
    if is_traced(view):
        compiler.set_own_dispatch(view, _dispatch_traced)
        compiler.serve_triton_kernels(SourceView, values_of, _refuse_kernel)


def cache_key(view: SourceView) -> str:
    """All that a fake tensor contributes to a compiled graph, for the compiler's caches on disk."""
    geometry = view.zero3_source.numel, view.shape, view.stride(), view.storage_offset()
    return repr((_revision(), type(view).__name__, geometry, view.dtype, view.device, view.requires_grad))


@cache
def _revision() -> int:
    """Return a checksum of this code for graphs and cache keys, so that graphs of other versions are not reused."""
    return zlib.crc32(Path(__file__).read_bytes() + Path(compiler.__file__).read_bytes())


def _dispatch_traced(operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs, first = kwargs or {}, args[0] if args else None
    if not isinstance(first, SourceView):
        return dispatch(operator, args, kwargs)
    if torch.Tag.inplace_view in operator.tags or operator.overloadpacket is aten.set_:
        _end_graph("A change to the shape or the data of")
    if operator is aten._to_copy.default and _narrows(first, kwargs.get("dtype") or first.dtype):
        return operator(shown_in(first.zero3_source.backing.read(kwargs["dtype"], first.device), first), **kwargs)

    def mark(view: SourceView) -> None:
        if view.zero3_source is not first.zero3_source:
            _end_graph("A view as another dtype of")
        if not compiler.is_functional(handle := handle_of(first)):
            # This may be the fake tensor for an input. Another call may pass a view of another tensor in its place.
            view.zero3_source = source_of(handle.clone(), outline_of(first))
        mark_if_traced(view)
        compiler.share_storage(view, first)  # By this, the compiler knows an output for a view of an input.

    result = dispatch(operator, args, kwargs)
    map_views(mark, result)
    return result


def _refuse_kernel() -> None:
    raise RuntimeError(
        "A Triton kernel in a compiled graph may write to a sharded tensor, and that write would be lost. "
        "If the kernel only reads the tensor, pass it `tensor.clone()`."
    )


def _narrows(view: SourceView, dtype: torch.dtype) -> bool:
    """Whether this is autocast's cast, which the 16-bit flat buffer serves. Other casts are left to be fused."""
    return view.dtype == torch.float32 and dtype in (torch.bfloat16, torch.float16)


def _end_graph(what: str) -> NoReturn:
    """Raise the type of error that makes Dynamo break the graph."""
    raise NotImplementedError(f"{what} a sharded tensor cannot be part of a compiled graph. Do it outside.")


def _fetch_again_in_backward(graph: fx.Graph) -> None:
    """Forbid saving a fetched weight, or what is cheaply made from weights alone, such as `w.t()` or `1 + w`."""
    weights: set[fx.Node] = set()
    for node in graph.nodes:
        inputs = [each for each in node.all_input_nodes if not isinstance(each.meta.get("val"), torch.SymInt)]
        if node.target is FETCH or (inputs and weights.issuperset(inputs) and _is_cheap(node.target)):
            weights.add(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.meta.pop("ac_graph_id", None)  # What two checkpointed regions share would be saved after all.


def _is_cheap(target: Any) -> bool:
    if not isinstance(target, Operator):
        return target is python_operator.getitem
    is_pointwise = torch.Tag.pointwise in target.tags and torch.Tag.nondeterministic_seeded not in target.tags
    return is_pointwise or target.is_view or target.overloadpacket in _REARRANGE


def _is_only_read(node: fx.Node) -> bool:
    return all(
        isinstance(user.target, Operator)
        and (_is_only_read(user) if user.target.is_view else user.target.overloadpacket in _ONLY_READ)
        for user in node.users
    )
