"""The shape of a sharded tensor: a source, and a geometry that says which of its elements the tensor shows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_zero3.tensor.layout import Span, is_dense
from lightning_zero3.tensor.source import Source


class SourceView(Tensor):
    """What operators need to know of a `ShardedTensor`.

    The names are prefixed because a parameter's attributes are also its user's.
    """

    zero3_source: Source

    def zero3_like(self, geometry: "Tensor | Geometry", source: Source | None = None) -> "SourceView":
        """A tensor on this device with the shape, strides, offset and dtype of `geometry`."""
        raise NotImplementedError


class Geometry(NamedTuple):
    """Stands in for a tensor of which only these are asked."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: torch.dtype

    def stride(self) -> Sequence[int]:
        return self.strides

    def storage_offset(self) -> int:
        return self.offset


def shown_in(flat: Tensor, view: Tensor) -> Tensor:
    """The elements of `flat` that `view` would show."""
    return flat.as_strided(view.shape, view.stride(), flat.storage_offset() + view.storage_offset())


def values_of(view: SourceView, device: torch.device | None = None) -> Tensor:
    """An ordinary tensor that may share memory with the cache, so it must be neither written nor handed out."""
    return shown_in(view.zero3_source.backing.read(view.dtype, device or view.device), view)


def is_whole(view: SourceView) -> bool:
    """Whether the tensor shows each element of its source once."""
    return view.numel() == view.zero3_source.numel and is_dense(view.shape, view.stride())


def extent_of(view: Tensor) -> Span:
    """The part of its source that a dense tensor shows."""
    return Span(start := int(view.storage_offset()), start + view.numel())


def blank_like(tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | str = "meta") -> Tensor:
    """An empty, dense tensor of the same shape, with the same strides if those are dense."""
    dtype = dtype or tensor.dtype
    if is_dense(tensor.shape, tensor.stride()):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=device)
    return torch.empty(tensor.shape, dtype=dtype, device=device)


def flat_in_order_of(geometry: Tensor, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The values of a tensor of either kind, flat, in the order that the dense `geometry` has them in memory."""
    if isinstance(tensor, SourceView):
        tensor = shown_in(tensor.zero3_source.backing.read(dtype or tensor.dtype, tensor.device), tensor)
    if tensor.requires_grad or dtype not in (None, tensor.dtype):
        tensor = tensor.detach().to(dtype or tensor.dtype)
    if tensor.stride() != geometry.stride():
        tensor = blank_like(geometry, tensor.dtype, tensor.device).copy_(tensor)
    return tensor.as_strided((tensor.numel(),), (1,))


def map_views(function: Callable[[SourceView], Any], value: Any) -> Any:
    """Apply `function` to the sharded tensors in an operator's argument, which may be a list."""
    if isinstance(value, SourceView):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_views(function, item) for item in value)
    return value
