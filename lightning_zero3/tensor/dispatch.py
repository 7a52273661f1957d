"""What each operator does with a sharded tensor.

A view or a cast gives another sharded tensor and fetches nothing, so that is also what autograd saves. A read
fetches and gives an ordinary tensor. A write runs on a copy of the whole value, which then goes to the shards.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.ops.master import REST_DTYPE
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.source import Flipped, GradientBacking, Reinterpreted, Source
from lightning_zero3.tensor.view import Geometry, SourceView, blank_like, is_whole, map_views, shown_in, values_of
from lightning_zero3.torch_private import Operator, collectives

Handler = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]

_HANDLERS: dict[str, Handler] = {}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_"}
_state_maker: ContextVar[Callable[[Tensor, str], Tensor] | None] = ContextVar("state_maker", default=None)


def dispatch(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _handler_for(operator)(operator, args, kwargs)


@contextmanager
def making_state(maker: Callable[[Tensor, str], Tensor] | None) -> Iterator[None]:
    """Pass each `zeros_like` or `clone` of a whole sharded tensor through `maker`: optimizers make state that way."""
    token = _state_maker.set(maker)
    try:
        yield
    finally:
        _state_maker.reset(token)


@cache
def _handler_for(operator: Operator) -> Handler:
    name = _name(operator)
    if operator.namespace == "c10d":
        return _collective
    if operator.namespace == "aten" and name in _HANDLERS:
        return _HANDLERS[name]
    if torch_private.is_composite(operator):
        return torch_private.decompose
    if torch.Tag.inplace_view in operator.tags:
        return _change_geometry
    if operator.is_view:
        return _view
    written = torch_private.written_names(operator)
    if written == ["self"] and operator.namespace == "aten" and not name.startswith("_"):
        return _write_first
    handler: Handler = partial(_write, written=written) if written else _read
    return partial(_one_at_a_time, handler=handler) if name.startswith(("_foreach_", "_fused_")) else handler


def _name(operator: Operator) -> str:
    return operator.overloadpacket.__name__


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def _call(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], unwrap: Callable[..., Tensor]) -> Any:
    plain = [unwrap(arg) if isinstance(arg, SourceView) else map_views(unwrap, arg) for arg in args]
    return torch_private.call_from_dispatch(operator, plain, {key: map_views(unwrap, kwargs[key]) for key in kwargs})


def _read(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call(operator, args, kwargs, values_of)


def _write_first(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As `_write`, with less Python, for most of an optimizer's operators: in place, and all in one dtype."""
    target = args[0]
    if isinstance(target, SourceView) and all(_is_beside(arg, target.dtype) for arg in (*args[1:], *kwargs.values())):
        source = target.zero3_source
        if (values := source.backing.in_place(target.dtype, target.device)) is not None:
            source.release_copies()
            stand_in = shown_in(values, target)
            _call(operator, args, kwargs, lambda view: stand_in if view is target else values_of(view))
            source.write(values)
            return target
    return _write(operator, args, kwargs, ["self"])


def _is_beside(operand: Any, dtype: torch.dtype) -> bool:
    return operand.dtype == dtype if isinstance(operand, SourceView) else type(operand) is not list


def _write(
    operator: Operator,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    written: list[str],
    finish: Callable[[Any], None] = lambda result: None,
) -> Any:
    given = dict(zip(torch_private.argument_names(operator), args, strict=False)) | kwargs
    targets: list[SourceView] = []
    map_views(targets.append, [given.get(name) for name in written])
    copies: dict[Source, Tensor] = {}
    dtype_of = _dtypes_beside_state(list(given.values()), given.get(written[0]) if written else None)
    for target in targets:
        source, dtype = target.zero3_source, dtype_of(target)
        overwrites = _name(operator) in _OVERWRITES and is_whole(target) and not any(a is target for a in args[1:])
        if (values := source.backing.in_place(dtype, target.device)) is not None:
            source.release_copies()
            copies[source] = values
        elif overwrites:
            copies[source] = torch.empty(source.numel, dtype=dtype, device=target.device)
        elif source not in copies:
            copies[source] = source.backing.read(dtype, target.device).clone()
    stand_ins = {id(target): shown_in(copies[target.zero3_source], target) for target in targets}

    def unwrap(view: SourceView) -> Tensor:
        if id(view) in stand_ins:
            return stand_ins[id(view)]
        return shown_in(view.zero3_source.backing.read(dtype_of(view), view.device), view)

    result = _call(operator, args, kwargs, unwrap)
    finish(result)
    if any(stand_ins[id(target)].shape != target.shape for target in targets):
        raise RuntimeError(f"{operator} would resize a sharded tensor. Assign the new value to `.data` instead.")
    for source, values in copies.items():
        source.write(values)
    originals = {id(stand_ins[id(target)]): target for target in targets}
    if isinstance(result, tuple):
        return tuple(originals.get(id(item), item) for item in result)
    return originals.get(id(result), result)


def _dtypes_beside_state(operands: list[Any], target: Any) -> Callable[[SourceView], torch.dtype]:
    """Return the dtype in which a write uses each sharded operand.

    Under DDP an optimizer's state has its parameter's 16 bits, so the two may be mixed outside the step. Here the state
    is fp32. A sharded parameter then comes as its master, and for an ordinary target the state is rounded.
    """
    views: list[SourceView] = []
    map_views(views.append, operands)
    state: list[Tensor] = [view for view in views if view.zero3_source.backing.is_optimizer_state]
    if isinstance(target, SourceView) and target.zero3_source.numel == 1:  # A scalar's state is not sharded.
        state += [each for each in operands if type(each) is Tensor]
    if not any(each.dtype == torch.float32 for each in state):
        return lambda view: view.dtype
    if type(target) in (Tensor, torch.nn.Parameter) and target.dtype in REST_DTYPE and _state_maker.get() is None:
        return lambda view: target.dtype if view.dtype == torch.float32 else view.dtype
    return lambda view: torch.float32 if view.zero3_source.backing.dtype == torch.float32 else view.dtype


def _collective(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`dist.broadcast(p.data)` and the like write their first argument, though their schemas do not say so."""

    def wait(result: Any) -> None:
        if (work := result[-1] if isinstance(result, tuple) else result) is not None:
            collectives.wait_for(work)

    written = [] if _name(operator) == "send" else torch_private.argument_names(operator)[:1]
    targets: list[SourceView] = []
    map_views(targets.append, args[0] if written else None)
    if targets and not (source := targets[0].zero3_source).backing.takes_lone_writes:
        # Inside the collective, this rank could not notice one that writes alone.
        source.backing.await_all_ranks(f"a collective on {source.name}")
    return _write(operator, args, kwargs, written, finish=wait)


@_handles("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
def _batch_norm(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Running statistics are written, unannounced. Some models keep them as frozen parameters."""
    return _write(operator, args, kwargs, ["running_mean", "running_var"] if args[5] else [])


def _one_at_a_time(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], handler: Handler) -> Any:
    """An operator over lists would otherwise have a whole model on the device at once."""
    if not isinstance(args[0], list):
        return handler(operator, args, kwargs)
    names = torch_private.argument_names(operator)
    results: list[Tensor] = []
    for index in range(len(args[0])):
        own = (
            arg[index : index + 1] if isinstance(arg, list) or name == "scalars" else arg
            for name, arg in zip(names, args, strict=False)
        )
        results.extend(handler(operator, tuple(own), kwargs) or ())
    return results or None


def _geometry(view: SourceView) -> Tensor:
    return shown_in(torch.empty(view.zero3_source.numel, dtype=view.dtype, device="meta"), view)


@_handles("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")  # Views, though their schemas do not say so.
def _view(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base, source = args[0], args[0].zero3_source
    geometry = operator(_geometry(base), *args[1:], **kwargs)
    with _as_inference_as(base):
        if not isinstance(geometry, Tensor):
            return [base.zero3_like(part) for part in geometry]
        if geometry.dtype != base.dtype:
            numel = source.numel * base.dtype.itemsize // geometry.dtype.itemsize
            source = Source(source.name, numel, Reinterpreted(source, base.dtype, geometry.dtype))
        return base.zero3_like(geometry, source)


@_handles("t")
def _transpose(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As `_view`, but with no tensor on the meta device. Each linear layer comes here, and then to `_multiply`."""
    (base,) = args
    if base.ndim != 2:
        return _view(operator, args, kwargs)
    with _as_inference_as(base):
        return base.zero3_like(Geometry(base.shape[::-1], base.stride()[::-1], base.storage_offset(), base.dtype))


@_handles("mm", "addmm")
def _multiply(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "out" in kwargs:
        return _write(operator, args, kwargs, ["out"])
    if args[0].is_complex():
        return _read(operator, args, kwargs)
    return operator(*[values_of(arg) if isinstance(arg, SourceView) else arg for arg in args], **kwargs)


@_handles("detach", "alias")
def _alias(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _as_inference_as(args[0]):
        return args[0].zero3_like(args[0])


def _as_inference_as(base: Tensor) -> Any:
    """A view shares its base's version counter, which inference tensors lack."""
    wanted = base.is_inference()
    return nullcontext() if wanted == torch.is_inference_mode_enabled() else torch.inference_mode(wanted)


@_handles("_conj", "_neg_view")  # A geometry has no room for their flags.
def _flagged_view(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    view, source = args[0], args[0].zero3_source
    flipped = Flipped(source, view.dtype, torch.conj_physical if _name(operator) == "_conj" else torch.neg)
    with _as_inference_as(view):
        return view.zero3_like(view, Source(source.name, source.numel, flipped))


def _change_geometry(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    view = args[0]
    if not isinstance(view, SourceView):
        return _read(operator, args, kwargs)
    geometry = operator(_geometry(view), *args[1:], **kwargs)
    if geometry.numel() != view.numel():
        raise RuntimeError(f"{operator} would resize a sharded tensor. Assign the new value to `.data` instead.")
    torch_private.set_geometry(view, geometry.shape, geometry.stride(), geometry.storage_offset())
    return view


@_handles("set_")  # Used by `parametrize`.
def _set(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) != 2 or not isinstance(args[1], Tensor):
        raise RuntimeError("A sharded tensor has no storage to set. Assign the new value to `.data` instead.")
    if not isinstance(args[0], SourceView):
        return operator(args[0], map_views(values_of, args[1]).clone())
    args[0].data = args[1]
    return args[0]


@_handles("_to_copy")
def _cast(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Kept lazy, autocast's copy of a weight is held neither by its cache nor by autograd."""
    view, source = args[0], args[0].zero3_source
    dtype, device = kwargs.get("dtype") or view.dtype, kwargs.get("device") or view.device
    if (
        source.backing.copies_lazily
        and device == view.device
        and dtype != view.dtype
        and dtype.is_floating_point
        and view.dtype.is_floating_point  # Integers are cast to be scaled, often in place.
        and kwargs.get("memory_format") in (None, torch.preserve_format)
        and is_whole(view)
    ):
        return view.zero3_like(blank_like(view, dtype), source.lazy_copy(view.dtype, dtype))
    return operator(values_of(view, HOST if device.type == "cpu" else None), **kwargs)


@_handles("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "clone")
def _make_like(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    view = args[0]
    result = _read(operator, args, kwargs) if _name(operator) == "clone" else _make_new(operator, args, kwargs)
    maker = _state_maker.get()
    is_state = view.ndim > 0 and is_whole(view) and result.device == view.device
    return (
        maker(result, f"the optimizer's state for {view.zero3_source.name}")
        if maker is not None and is_state
        else result
    )


@_handles("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided")
def _make_new(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """These read no values, so nothing is fetched."""
    return _call(operator, args, kwargs, lambda view: blank_like(view, device=view.device))


@_handles("record_stream")  # The cache looks after its own copies.
def _ignore(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    return None


@_handles("_amp_foreach_non_finite_check_and_unscale_")  # Called by `GradScaler`.
def _unscale(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    gradients, found_inf, inverse_scale = args
    backings, others = [], []
    for gradient in gradients:
        if isinstance(gradient, SourceView) and isinstance(backing := gradient.zero3_source.backing, GradientBacking):
            backings.append(backing)
        else:
            others.append(gradient)
    if others:
        _write(operator, (others, found_inf, inverse_scale), kwargs, ["self"])
    if backings and not backings[0].unscale(backings, float(inverse_scale)):
        found_inf.fill_(1)
