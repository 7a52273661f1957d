"""Refuses, by name, the parameters that cannot be sharded faithfully."""

import hashlib
import weakref
from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero3.distributed.world import World
from lightning_zero3.model.weights import has_own_ways, is_quantized_part
from lightning_zero3.storage import machine
from lightning_zero3.storage.sizes import format_bytes
from lightning_zero3.tensor.layout import is_dense
from lightning_zero3.tensor.resident import has_accumulator_hooks
from lightning_zero3.tensor.sharded import Bindable, ShardedTensor
from lightning_zero3.tensor.view import extent_of


def check_parameters(module: nn.Module, parameters: dict[str, Tensor], world: World, device: torch.device) -> None:
    """Raise for a parameter that cannot be sharded, or that differs between the ranks. Collective."""
    for name, parameter in parameters.items():
        if problem := why_not_shardable(parameter):
            raise TypeError(f"The parameter {name} cannot be sharded: {problem}")
        if has_accumulator_hooks(parameter):
            raise ValueError(
                f"A hook on the gradient accumulator of {name} would not be called once that is sharded. Use "
                "`register_post_accumulate_grad_hook`, or register it in `on_fit_start` or later."
            )
    _check_not_scripted(module, parameters)
    _check_no_overlap(parameters)
    _check_same_on_all_ranks(parameters, world)
    if parameters and device.type == "cuda":
        name, largest = max(parameters.items(), key=lambda item: item[1].nbytes)
        if not largest.is_cuda and largest.nbytes > (free := machine.free_device_bytes(device)):
            raise MemoryError(
                f"The parameter {name} takes {format_bytes(largest.nbytes)}, but only {format_bytes(free)} of {device} "
                "is free, and an operator needs its weight whole. Split the layer, or use a 16-bit precision."
            )


def have_own_sources(parameters: Collection[Bindable]) -> bool:
    """Whether no two of their sources and twins are the same. A twin that is gone is known by its weak reference."""
    sources = [parameter.zero3_source for parameter in parameters]
    twins = [source.twin[0]() or id(source.twin[0]) for source in sources if source.twin is not None]
    return len({*sources, *twins}) == len(sources) + len(twins)


def check_untied(parameters: dict[str, Tensor]) -> None:
    """Raise for sharded parameters that would share memory in plain torch. Call it between steps."""
    sharded = {name: p for name, p in parameters.items() if isinstance(p, Bindable)}
    if have_own_sources(sharded.values()):
        return
    extents, references = [], {name: weakref.ref(p.zero3_source) for name, p in sharded.items()}
    for name, parameter in sharded.items():
        source = parameter.zero3_source
        if is_dense(parameter.shape, parameter.stride()):  # An object has one plain weak reference, which outlives it.
            extents.append((id(references[name]), *extent_of(parameter), name))
        if source.twin is not None:
            extents.append((id(source.twin[0]), *source.twin[1], name))
    _check_apart(extents)


def why_not_shardable(parameter: Tensor) -> str | None:
    if nn.parameter.is_lazy(parameter):
        return "it has no shape yet. Run the lazy module once in `setup` or `configure_model`."
    if parameter.is_meta:
        return "it is on the meta device and has no values. Create or load it in `configure_model`."
    if parameter.layout != torch.strided or parameter.is_quantized:
        return "it is not a dense tensor. Register it as a buffer if it is frozen."
    if has_own_ways(parameter) and not isinstance(parameter, ShardedTensor) and not is_quantized_part(parameter):
        return (
            f"it is a {type(parameter).__name__}, which manages its own memory. Freeze a quantized parameter and train "
            "an adapter, or load the model without quantization or DTensor."
        )
    return None


def _check_no_overlap(parameters: dict[str, Tensor]) -> None:
    _check_apart(
        (str(parameter.device), parameter.data_ptr(), parameter.data_ptr() + parameter.nbytes, name)
        for name, parameter in parameters.items()
        if not isinstance(parameter, ShardedTensor) and not is_quantized_part(parameter)
        if is_dense(parameter.shape, parameter.stride())
    )


def _check_apart(extents: Iterable[tuple[Any, int, int, str]]) -> None:
    """Each extent is a memory, a start and an end in it, and a parameter's name."""
    filled = sorted(extent for extent in extents if extent[1] < extent[2])
    for (memory, _, end, first), (next_memory, start, _, second) in pairwise(filled):
        if memory == next_memory and start < end and first != second:
            raise _sharing_error(first, second)


def _check_not_scripted(module: nn.Module, parameters: dict[str, Tensor]) -> None:
    names = {id(parameter): name for name, parameter in parameters.items()}
    scripted = (part for part in module.modules() if isinstance(part, torch.jit.ScriptModule))
    for name in (names[id(weight)] for part in scripted for weight in part.parameters() if id(weight) in names):
        raise TypeError(
            f"The parameter {name} belongs to a TorchScript module, which would go on using the unsharded weight. "
            "Train the module as it was before `torch.jit.script` or `torch.jit.trace`, and script it after `fit`."
        )


def _sharing_error(first: str, second: str) -> ValueError:
    return ValueError(
        f"The parameters {first} and {second} share memory, which sharding would undo. Tie them by using one "
        "Parameter (`a.weight = b.weight`), or give each its own memory with `.clone()`. PEFT shares it for adapters "
        "on tied embeddings, unless `ensure_weight_tying=False`."
    )


def _check_same_on_all_ranks(parameters: dict[str, Tensor], world: World) -> None:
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
