"""Views that were taken of a parameter before it is sharded, wherever they are kept, become views of the shards."""

import gc
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_zero3 import torch_private
from lightning_zero3.tensor.layout import is_dense
from lightning_zero3.tensor.sharded import ShardedTensor, become, wrap


class Alias(NamedTuple):
    tensor: Tensor
    parameter: Tensor
    offset: int  # In the parameter.

    def follow(self) -> ShardedTensor:
        """Call once the parameter is sharded."""
        tensor, parameter = self.tensor, self.parameter
        assert isinstance(parameter, ShardedTensor)
        flat = torch.empty(parameter.numel(), dtype=tensor.dtype, device="meta")
        geometry = flat.as_strided(tensor.shape, tensor.stride(), self.offset)
        become(tensor, wrap(parameter.zero3_source, geometry, parameter.device))
        assert isinstance(tensor, ShardedTensor)
        return tensor


def find_aliases(module: nn.Module, parameters: dict[str, Tensor], device: torch.device) -> list[Alias]:
    """Raise for an alias that cannot follow. Those on another device are left behind, as they are under DDP."""
    owners: dict[torch.UntypedStorage, list[str]] = {}
    for name, parameter in parameters.items():
        if _is_plain(parameter, device) and not torch_private.has_memory_to_itself(parameter):
            owners.setdefault(parameter.untyped_storage(), []).append(name)
    if not owners:
        return []
    gc.collect()
    known = {id(parameter) for parameter in parameters.values()} | set(map(id, _replaced_before_use(module)))
    return [
        _alias(tensor, name, parameters[name], module)
        for tensor in gc.get_objects()
        if _is_plain(tensor, device) and id(tensor) not in known
        for name in owners.get(tensor.untyped_storage(), ())
        if _is_view_of(tensor, parameters[name])
    ]


def _is_view_of(tensor: Tensor, parameter: Tensor) -> bool:
    """The tensor that a frozen parameter was made from stays as it is: it may be a dataset's, for its workers."""
    inner, outer = _bytes(tensor), _bytes(parameter)
    is_origin = not parameter.requires_grad and (tensor.shape, tensor.stride()) == (parameter.shape, parameter.stride())
    return outer.start <= inner.start and inner.stop <= outer.stop and not is_origin


def _alias(tensor: Tensor, name: str, parameter: Tensor, module: nn.Module) -> Alias:
    is_buffer = any(tensor is buffer for buffer in module.buffers())
    is_simple = tensor.dtype == parameter.dtype and is_dense(parameter.shape, parameter.stride())
    if tensor.grad_fn is not None or tensor.is_conj() or is_buffer or not is_simple:
        attributes = (pair for part in module.modules() for pair in (*vars(part).items(), *part.named_buffers()))
        label = next((key for key, value in attributes if value is tensor), f"A {tuple(tensor.shape)} tensor")
        raise ValueError(
            f"{label} shares memory with the parameter {name}, and would stop following it once that is sharded. "
            "Take the view where it is used, or clone it."
        )
    if not tensor.untyped_storage().resizable():  # A numpy array may lead to it, and must not be left dangling.
        weakref.finalize(tensor, id, tensor.untyped_storage())
    return Alias(tensor, parameter, int(tensor.storage_offset() - parameter.storage_offset()))


def _is_plain(value: object, device: torch.device) -> bool:
    if type(value) not in (Tensor, nn.Parameter):  # `isinstance` would wake proxies and lazy modules.
        return False
    assert isinstance(value, Tensor)
    is_ordinary = value.layout == torch.strided and not value.is_nested and torch_private.has_storage(value)
    return is_ordinary and value.device == device and value.numel() > 0


def _bytes(tensor: Tensor) -> range:
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)


def _replaced_before_use(module: nn.Module) -> list[object]:
    """`nn.utils.spectral_norm` leaves a view of `weight_orig` in `weight`, and replaces it before each use."""
    return [value for part in module.modules() for name, value in vars(part).items() if hasattr(part, f"{name}_orig")]
