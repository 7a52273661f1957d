"""Finds and replaces the tensors in a checkpoint's dictionaries, lists and tuples."""

from collections.abc import Callable, Hashable, Iterator
from copy import copy
from typing import Any

from torch import Tensor

from lightning_zero3.tensor.sharded import ShardedTensor

Place = tuple[Any, ...]  # The keys and indices that lead to a value.


def tensors_in(value: Any, place: Place = ()) -> Iterator[tuple[Place, Tensor]]:
    if isinstance(value, Tensor):
        yield place, value
    elif isinstance(value, dict) or type(value) in (list, tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, (*place, key))


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in `value`. Only the containers that lead to a tensor are copied."""
    if isinstance(value, Tensor):
        return function(value)
    if next(tensors_in(value), None) is None:
        return value
    if isinstance(value, dict):
        copied = copy(value)  # Keeps a state dict's `_metadata`.
        for key, item in value.items():
            copied[key] = map_tensors(function, item)
        return copied
    return type(value)(map_tensors(function, item) for item in value)


def identity(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tied tensors. The tensor must be strided and not empty."""
    memory = tensor.zero3_source if isinstance(tensor, ShardedTensor) else tensor.untyped_storage().data_ptr()
    return memory, tensor.device, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
