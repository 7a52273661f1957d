"""The sharded tensor: true shape, dtype and device, and no storage.

Parameters, their gradients and the optimizer's state are all of this one class. Operators are served by
dispatch.py; this file covers the methods that never reach an operator, so that none of them meets the missing storage.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from functools import cache, cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_zero3 import torch_private
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor import pointers, tracing
from lightning_zero3.tensor.dispatch import dispatch
from lightning_zero3.tensor.layout import is_dense
from lightning_zero3.tensor.source import Cast, GradientBacking, Private, Source
from lightning_zero3.tensor.tracing import Outline
from lightning_zero3.tensor.view import (
    Geometry,
    SourceView,
    blank_like,
    extent_of,
    flat_in_order_of,
    is_whole,
    values_of,
)
from lightning_zero3.torch_private import compiler

# The descriptors that are overridden here.
_base_data: Any = Tensor.data
_base_grad: Any = Tensor.grad

_pointers_refused = ContextVar("pointers_refused", default=False)


class Binding(Protocol):
    """What ties a parameter to its slot for the length of a run."""

    def gradient(self) -> Tensor | None: ...
    def set_gradient(self, value: Tensor | None) -> None: ...
    def assign(self, value: Tensor) -> None: ...
    def keep_hook_last(self) -> None: ...
    def take_copy(self, copy: Tensor) -> None: ...


@compiler.never_compiled
class Bindable(Tensor):
    """A tensor whose `grad`, once it is bound to a slot, is in the accumulators."""

    zero3_source: Source
    zero3_binding: Binding | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries replace a parameter by `type(p)(value)`. They get the class that `p` stands in for."""
        plain = (base for base in cls.__mro__ if issubclass(base, Tensor) and not issubclass(base, Bindable))
        return next((base for base in plain if base not in ShardedTensor.__mro__), nn.Parameter)(*args, **kwargs)

    @cached_property
    def zero3_plain_class(self) -> type[Tensor]:
        """What it was before it was sharded. This default is for what never was, such as `nn.Parameter(p.data)`."""
        return nn.Parameter if isinstance(self, nn.Parameter) else Tensor

    @property
    def grad(self) -> Tensor | None:
        return plain_gradient(self) if self.zero3_binding is None else self.zero3_binding.gradient()

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self.zero3_binding is None:
            set_plain_gradient(self, value)
        else:
            self.zero3_binding.set_gradient(value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        handle = Tensor.register_post_accumulate_grad_hook(self, hook)
        if self.zero3_binding is not None:
            self.zero3_binding.keep_hook_last()
        return handle


@compiler.never_compiled
class ShardedTensor(Bindable, SourceView):
    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(operator, args, kwargs or {})

    def zero3_like(self, geometry: Tensor | Geometry, source: Source | None = None) -> "ShardedTensor":
        return wrap(source or self.zero3_source, geometry, self.device)

    # What `torch.compile` asks of a subclass. See Note [Compiling].

    zero3_handle = property(tracing.handle_of)
    _stable_hash_for_caching = tracing.cache_key

    def __tensor_flatten__(self) -> tuple[list[str], Outline]:
        return ["zero3_handle"], tracing.outline_of(self)

    @tracing.OnceCompiled
    def __tensor_unflatten__(cls: Any, inner: dict[str, Tensor], outline: Outline, size: Any, stride: Any) -> Tensor:
        tensor = torch_private.make_wrapper(cls, size, stride, outline.offset, outline.dtype, outline.device)
        tensor.zero3_source = tracing.source_of(inner["zero3_handle"], outline)
        tracing.mark_if_traced(tensor)
        return tensor

    @property
    def data(self) -> Tensor:
        return _base_data.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if _shows_the_same(self, value):
            return
        if self.zero3_binding is not None:
            self.zero3_binding.assign(value)
        elif isinstance(backing := self.zero3_source.backing, GradientBacking):  # The step must see `p.grad.data = x`.
            replace_values(self, value.to(self.device, self.dtype))
            backing.follow(self.zero3_source)
        else:
            become(self, value)

    def data_ptr(self) -> int:
        """See Note [Addresses]."""
        if self._is_for_compiler():
            return 0
        return self._storage().data_ptr() + int(self.storage_offset()) * self.element_size()

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        return super().untyped_storage() if self._is_for_compiler() else self._storage()

    def _is_for_compiler(self) -> bool:
        """It looks at storages only to learn what is a view of what, so nothing need be fetched."""
        return tracing.is_traced(self) or compiler.in_compiler()

    def _storage(self) -> torch.UntypedStorage:
        source = self.zero3_source
        if _pointers_refused.get():
            raise RuntimeError(
                f"The optimizer asked for the address of {source.name}, which is sharded: what its kernel wrote "
                "there would be lost. Use an optimizer made of torch operators; `torch.optim.AdamW` runs fused."
            )
        storage = pointers.storage_of(source, self.dtype, self.device)
        if source.backing.outlives_its_run:  # No pass will come to release the copy, so it ends with this tensor.
            vars(self)["zero3_storage"] = storage
        return storage

    def numpy(self, *, force: bool = False) -> Any:
        array = self._copy().requires_grad_(self.requires_grad).numpy(force=force)
        # A write to the array could not reach the shards. A cast is a copy already, so nobody expects it to.
        if not isinstance(self.zero3_source.backing, Cast):
            array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return values_of(self, HOST).tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self._is_for_compiler():
            return f"ShardedTensor(size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"
        return repr(self._as_plain_class(self._copy()))

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.ndim == 0 else object.__format__(self, format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as an ordinary tensor on the host, since a pickler keeps every tensor until it has seen them all."""
        if tracing.is_traced(self):  # torch 2.11 makes its cache keys by pickling.
            return str, (tracing.cache_key(self),)
        return self._as_plain_class(self._copy(HOST)).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A weight's copy is lazy, and later lives on the host: there may be no room for a second model."""
        if not self.is_leaf:
            raise RuntimeError("Only tensors created explicitly by the user (graph leaves) support deepcopy.")
        source = self.zero3_source
        if source.backing.copies_lazily:
            copy = self.zero3_like(self, source.lazy_copy(self.dtype, self.dtype))
        else:
            copy = on_host(self._copy(HOST), self.device, source.name)
        copy.requires_grad_(self.requires_grad)
        if isinstance(self, nn.Parameter):
            _disguise(copy, self.zero3_plain_class)
            if self.zero3_plain_class.__deepcopy__ is not nn.Parameter.__deepcopy__:  # A quantized one has its scales.
                memo[id(self)] = copy
                vars(copy).update(deepcopy(_users_attributes(self), memo))
            if self.zero3_binding is not None:
                self.zero3_binding.take_copy(copy)
        else:
            vars(copy).update(deepcopy(_users_attributes(self), memo))
        return copy

    def _copy(self, device: torch.device | None = None) -> Tensor:
        return values_of(self, device).clone()

    def _as_plain_class(self, values: Tensor) -> Tensor:
        plain = nn.Parameter(values, False) if isinstance(self, nn.Parameter) else values
        vars(plain).update(_users_attributes(self))
        return plain.requires_grad_(self.requires_grad)


def wrap(source: Source, geometry: Tensor | Geometry, device: torch.device) -> ShardedTensor:
    """A tensor that shows `source` with the shape, strides, offset and dtype of `geometry`."""
    tensor = torch_private.make_wrapper(
        ShardedTensor, geometry.shape, geometry.stride(), geometry.storage_offset(), geometry.dtype, device
    )
    tensor.zero3_source = source
    return tensor


def on_host(values: Tensor, device: torch.device, name: str) -> ShardedTensor:
    """A tensor that acts as if on `device`, while `values` stay where they are, on the host."""
    geometry = blank_like(values)
    return wrap(Source(name, values.numel(), Private(flat_in_order_of(geometry, values))), geometry, device)


def become(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`, where either may be sharded. The object, its attributes and its hooks stay."""
    was_sharded, is_sharded = isinstance(tensor, ShardedTensor), isinstance(value, ShardedTensor)
    tracing.drop_handle(tensor)
    if was_sharded and is_sharded:
        torch_private.set_data(tensor, value)
    else:
        plain_class = getattr(tensor, "zero3_plain_class", type(tensor))
        gradient, old = plain_gradient(tensor), value.data
        torch_private.swap_contents(tensor, old)
        if gradient is not None and gradient.shape == value.shape:  # `Module.to` expects to find it.
            set_plain_gradient(tensor, gradient.to(value.device, value.dtype))
        if is_sharded:
            _disguise(tensor, plain_class)
        else:  # Views and graphs made before now keep the old contents alive, and need their source.
            vars(old).update({key: vars(tensor).pop(key) for key in list(vars(tensor)) if key.startswith("zero3_")})
            tensor.__class__ = plain_class
            torch_private.set_parameter_flag(tensor, False)
    if isinstance(value, ShardedTensor):
        vars(tensor)["zero3_source"] = value.zero3_source


@contextmanager
def refusing_pointers() -> Iterator[None]:
    """Make `data_ptr` raise, around an optimizer's step. A pointer leads to a copy, so writes through it are lost."""
    token = _pointers_refused.set(True)
    try:
        yield
    finally:
        _pointers_refused.reset(token)


def replace_values(tensor: ShardedTensor, value: Tensor) -> None:
    """`tensor.data = value` for a value of the same type, in the same backing. Aliases keep the old values."""
    # A `p.data` that was kept brings its master back with it.
    dtype = value.zero3_source.backing.dtype if isinstance(value, ShardedTensor) and is_whole(value) else None
    values, old = flat_in_order_of(tensor, value, dtype), weakref.ref(tensor.zero3_source)
    tracing.drop_handle(tensor)
    tensor.zero3_source = Source(tensor.zero3_source.name, len(values), tensor.zero3_source.backing)
    if (kept := old()) is not None:
        kept.move_out()
    tensor.zero3_source.write(values.clone())
    if isinstance(value, ShardedTensor) and value.zero3_source is not kept:
        note_twin(tensor, value)


def note_twin(tensor: ShardedTensor, value: ShardedTensor) -> None:
    """Remember that `tensor` has got a copy of `value`, whose memory it would share in plain torch."""
    if is_dense(value.shape, value.stride()):
        tensor.zero3_source.twin = weakref.ref(value.zero3_source), extent_of(value)


def plain_gradient(tensor: Tensor) -> Tensor | None:
    """What autograd has left in the tensor's own `grad`."""
    return _base_grad.__get__(tensor)


def set_plain_gradient(tensor: Tensor, value: Tensor | None) -> None:
    _base_grad.__set__(tensor, value)


def has_same_type(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def shows_source(tensor: Tensor, source: Source, like: Tensor) -> bool:
    """Whether `tensor` is all of `source`, laid out as `like` is."""
    return (
        isinstance(tensor, ShardedTensor)
        and tensor.zero3_source is source
        and (tensor.shape, tensor.stride()) == (like.shape, like.stride())
        and is_whole(tensor)
    )


def _shows_the_same(tensor: ShardedTensor, value: Tensor) -> bool:
    return value is tensor or (shows_source(value, tensor.zero3_source, tensor) and has_same_type(tensor, value))


def _disguise(tensor: Tensor, plain_class: type[Tensor]) -> None:
    """Make a sharded tensor pass for an instance of the class that it stands in for."""
    if plain_class not in (Tensor, nn.Parameter):
        tensor.__class__ = _sharded_subclass(plain_class)
    vars(tensor)["zero3_plain_class"] = plain_class
    torch_private.set_parameter_flag(tensor, issubclass(plain_class, nn.Parameter))


@cache
def _sharded_subclass(plain_class: type[Tensor]) -> type[ShardedTensor]:
    return type(plain_class.__name__, (ShardedTensor, plain_class), {})


def _users_attributes(tensor: Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(tensor).items() if not key.startswith(("zero3_", "_is_param"))}


def _refuse_sharded_data(tensor: Tensor, value: Tensor) -> None:
    if isinstance(value, ShardedTensor) and not isinstance(
        tensor, ShardedTensor
    ):  # torch would crash at the next read.
        raise RuntimeError(
            f"An ordinary tensor cannot share the memory of {value.zero3_source.name}, which is sharded. "
            "Write `tensor.data = value.clone()` or `tensor.data.copy_(value)`."
        )


torch_private.guard_data_assignment(_refuse_sharded_data)
