"""Finds the tensors that are sharded for a module's parameters.

Usually that is the parameter. A frozen, quantized one has several, such as packed bytes and scales. Each is sharded as
a weight of its own, and the library that made them does the arithmetic.
"""

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from lightning_zero3 import torch_private
from lightning_zero3.model import bnb
from lightning_zero3.shards.chunk import InSlot
from lightning_zero3.tensor.sharded import Bindable, ShardedTensor, has_same_type, shows_source


def named_weights(module: nn.Module, remove_duplicate: bool = True) -> dict[str, Tensor]:
    """As `named_parameters`, with each quantized parameter in its parts. One that stays whole is left out."""
    weights: dict[str, Tensor] = {}
    seen: set[int] = set()
    for name, parameter in module.named_parameters(remove_duplicate=remove_duplicate):
        if not has_own_ways(parameter):
            weights[name] = parameter
            continue
        for suffix, part in weights_of(layer_of(module, name), parameter).items():
            if id(part) not in seen or not remove_duplicate:
                weights[name + suffix] = part
            seen.add(id(part))
    return weights


def ids_of_weights(module: nn.Module) -> set[int]:
    """Those of `named_weights`, quickly enough to be asked before every batch."""
    return {
        id(weight)
        for layer, parameter in torch_private.parameters_with_layers(module)
        for weight in (weights_of(layer, parameter).values() if has_own_ways(parameter) else (parameter,))
    }


def weights_of(layer: nn.Module | None, parameter: Tensor) -> dict[str, Tensor]:
    """Return one parameter's weights, by what their names add to its own."""
    if bnb.is_packed(parameter):
        return {"": parameter} | {f".{name}": scale for name, scale in bnb.scales_of(layer, parameter)}
    if _is_quantized_wrapper(parameter):
        return dict(_inner_tensors(parameter, ""))
    return {} if stays_whole(parameter) else {"": parameter}


def ignored_by_ddp(module: nn.Module) -> Collection[str]:
    """The names of the parameters and buffers of which each rank has its own."""
    return getattr(module, "_ddp_params_and_buffers_to_ignore", ())


def round_as_ddp_does(module: nn.Module) -> None:
    """Quantize each of torchao's NF4 weights once more, which moves some of its scales by a step. Collective.

    DDP does so on every rank: its first broadcast dequantizes such a weight, and copies the result back in.
    """
    ignored = ignored_by_ddp(module)
    for name, parameter in module.named_parameters():
        if type(parameter).__name__ == "NF4Tensor" and name not in ignored:
            parameter.detach().copy_(parameter.to(parameter.dtype))


def layer_of(module: nn.Module, parameter_name: str) -> nn.Module:
    return module.get_submodule(parameter_name.rpartition(".")[0])


def is_quantized_part(weight: Tensor) -> bool:
    """Whether a weight's values mean something only to the library that quantized it."""
    return not weight.requires_grad and (not isinstance(weight, nn.Parameter) or bnb.is_packed(weight))


def is_made(parameter: Tensor) -> bool:
    return not (nn.parameter.is_lazy(parameter) or parameter.is_meta)


def has_own_ways(tensor: Tensor) -> bool:
    """Whether its class manages its memory, or if it is frozen, has a say in what operators do with it."""
    cls = tensor.zero3_plain_class if isinstance(tensor, Bindable) else type(tensor)
    if cls is nn.Parameter or (cls is Tensor and not tensor.requires_grad):
        return False
    intercepts = not tensor.requires_grad and torch_private.intercepts_operators(cls)
    return not issubclass(cls, nn.Parameter) or cls.to is not Tensor.to or intercepts


def stays_whole(parameter: Tensor) -> bool:
    """Whether it is frozen, and of a kind whose parts we cannot find."""
    is_known = isinstance(parameter, Bindable) or bnb.is_packed(parameter) or _is_quantized_wrapper(parameter)
    return _is_frozen_subclass(parameter) and not is_known


def _is_frozen_subclass(tensor: Tensor) -> bool:
    is_dtensor = hasattr(tensor, "device_mesh")  # It is sharded already, in another way.
    return has_own_ways(tensor) and is_made(tensor) and not tensor.requires_grad and not is_dtensor


def _is_quantized_wrapper(tensor: Tensor) -> bool:
    return not isinstance(tensor, Bindable) and hasattr(tensor, "__tensor_flatten__") and _is_frozen_subclass(tensor)


def _inner_tensors(wrapper: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for attribute in wrapper.__tensor_flatten__()[0]:
        inner = getattr(wrapper, attribute)
        if type(inner) in (Tensor, nn.Parameter, ShardedTensor):
            setattr(wrapper, attribute, inner := _to_shard(inner))
            yield f"{prefix}.{attribute}", inner
        elif isinstance(inner, Tensor) and _is_quantized_wrapper(inner):
            yield from _inner_tensors(inner, f"{prefix}.{attribute}")


def _to_shard(inner: Tensor) -> Tensor:
    """Return the object that a wrapper is to hold. An ordinary one may be a table that its library uses elsewhere."""
    if not isinstance(inner, ShardedTensor):
        return inner.detach()
    # `Module.to` rebuilds a wrapper around new aliases, even when it has nothing to move.
    backing = inner.zero3_source.backing
    owner = backing.owner() if isinstance(backing, InSlot) else None
    is_alias = owner is not None and has_same_type(inner, owner) and shows_source(owner, inner.zero3_source, inner)
    return owner if owner is not None and is_alias else inner
