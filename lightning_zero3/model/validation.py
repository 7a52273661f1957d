"""Refuses, by name, the parameters that cannot be sharded faithfully."""

import hashlib
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero3.distributed.world import World
from lightning_zero3.storage import machine
from lightning_zero3.storage.sizes import format_bytes
from lightning_zero3.tensor.layout import is_dense
from lightning_zero3.tensor.sharded import Bindable, ShardedTensor

_LONGEST_LIST = 10_000  # A longer one is data.


def check_parameters(
    module: nn.Module, parameters: dict[str, nn.Parameter], world: World, device: torch.device
) -> None:
    """Raise for a parameter that cannot be sharded, or that differs between the ranks. Collective."""
    for name, parameter in parameters.items():
        if problem := why_not_shardable(parameter):
            raise TypeError(f"The parameter {name} cannot be sharded: {problem}")
    _check_no_overlap(parameters)
    _check_no_other_view(module, parameters, device)
    _check_same_on_all_ranks(parameters, world)
    if parameters and device.type == "cuda":
        name, largest = max(parameters.items(), key=lambda item: item[1].nbytes)
        if not largest.is_cuda and largest.nbytes > (free := machine.free_device_bytes(device)):
            raise MemoryError(
                f"The parameter {name} takes {format_bytes(largest.nbytes)}, but only {format_bytes(free)} of {device} "
                "is free, and an operator needs its weight whole. Split the layer, or use a 16-bit precision."
            )


def check_untied(parameters: dict[str, nn.Parameter]) -> None:
    """Raise for sharded parameters that would share memory in plain torch. Call it between steps."""
    sources = {name: p.zero3_source for name, p in parameters.items() if isinstance(p, Bindable)}
    owners = {source: name for name, source in sources.items()}
    for name, source in sources.items():
        twin = source.twin() if source.twin else None
        if (other := owners[twin] if twin in owners else owners[source]) != name:
            raise _sharing_error(name, other)


def why_not_shardable(parameter: nn.Parameter) -> str | None:
    if nn.parameter.is_lazy(parameter):
        return "it has no shape yet. Run the lazy module once in `setup` or `configure_model`."
    if parameter.is_meta:
        return "it is on the meta device and has no values. Create or load it in `configure_model`."
    if parameter.layout != torch.strided or parameter.is_quantized:
        return "it is not a dense tensor. Register it as a buffer if it is frozen."
    cls = type(parameter)
    has_own_ways = not issubclass(cls, nn.Parameter) or cls.to is not Tensor.to
    if has_own_ways and not isinstance(parameter, ShardedTensor):
        return f"it is a {cls.__name__}, which manages its own memory. Load the model without quantization or DTensor."
    return None


def _check_no_overlap(parameters: dict[str, nn.Parameter]) -> None:
    extents = sorted(
        (str(parameter.device), parameter.data_ptr(), parameter.data_ptr() + parameter.nbytes, name)
        for name, parameter in parameters.items()
        if not isinstance(parameter, ShardedTensor)
        and parameter.numel()
        and is_dense(parameter.shape, parameter.stride())
    )
    for (device, _, end, first), (next_device, start, _, second) in pairwise(extents):
        if device == next_device and start < end:
            raise _sharing_error(first, second)


def _check_no_other_view(module: nn.Module, parameters: dict[str, nn.Parameter], device: torch.device) -> None:
    """Raise for a view that would keep the old values. DDP too leaves views on another device behind."""

    def storage(tensor: Any) -> int | None:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.device == device
        return tensor.untyped_storage().data_ptr() if is_plain else None

    owners = {storage(parameter): name for name, parameter in parameters.items() if parameter.numel()}
    for prefix, part in module.named_modules():
        for name, value in (*vars(part).items(), *part.named_buffers(recurse=False)):
            if hasattr(part, f"{name}_orig"):
                continue  # `nn.utils.spectral_norm` leaves such a view, and replaces it before each use.
            for item in value if type(value) in (list, tuple) and len(value) < _LONGEST_LIST else [value]:
                if not isinstance(item, nn.Parameter) and (address := storage(item)) and address in owners:
                    raise ValueError(
                        f"{prefix}{'.' * bool(prefix)}{name} shares memory with the parameter {owners[address]}, and "
                        "would stop following it once that is sharded. Take the view where it is used, or clone it."
                    )


def _sharing_error(first: str, second: str) -> ValueError:
    return ValueError(
        f"The parameters {first} and {second} share memory, which sharding would undo. Tie them by using one "
        "Parameter (`a.weight = b.weight`), or give each its own memory with `.clone()`."
    )


def _check_same_on_all_ranks(parameters: dict[str, nn.Parameter], world: World) -> None:
    own = [
        f"{name} ({p.dtype}, {tuple(p.shape)}{'' if p.requires_grad else ', frozen'})" for name, p in parameters.items()
    ]
    digests = world.exchange("the sharding of new parameters", hashlib.sha256(repr(own).encode()).digest())
    if len(set(digests)) > 1:
        everyones = world.exchange("the sharding of new parameters", [*own, "nothing more"])
        rank = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        first, second = next(pair for pair in zip(everyones[0], everyones[rank], strict=False) if pair[0] != pair[1])
        raise ValueError(
            f"Every rank must build the same model, but rank 0 has {first} where rank {rank} has {second}."
        )
