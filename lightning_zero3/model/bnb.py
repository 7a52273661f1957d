"""All that we know of bitsandbytes' parameters. The library is optional, and never imported here.

Such a parameter is its packed bytes, so it is sharded like any other and keeps its class. Its scales are attributes,
which an 8-bit layer moves into its own `state` at the first forward, together with a second name for the bytes.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero3.tensor.resident import sharded_form
from lightning_zero3.tensor.sharded import ShardedTensor, become

_ADDED_KEY = re.compile(
    r"(?P<weight>.+)\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+)"  # By a 4-bit layer.
    r"|(?P<layer>(.*\.)?)(SCB|weight_format)"  # By an 8-bit one.
)


def is_packed(parameter: Any) -> bool:
    """Whether it is a frozen parameter of bitsandbytes' that has been quantized."""
    return _is_to_be_packed(parameter) and getattr(parameter, "bnb_quantized", parameter.dtype == torch.int8)


def awaits_packing(parameter: Tensor) -> bool:
    return _is_to_be_packed(parameter) and not is_packed(parameter)


def has_4_bits(parameter: Tensor) -> bool:
    return is_packed(parameter) and getattr(parameter, "quant_state", None) is not None


def unpacked_shape(parameter: Any) -> list[int]:
    return list(parameter.quant_state.shape if has_4_bits(parameter) else parameter.shape)


def pack(layer: nn.Module, device: torch.device) -> None:
    """Quantize those of a layer's parameters that DDP's move to the device would. They end where they were."""
    for parameter in layer.parameters(recurse=False):
        if awaits_packing(parameter) and not parameter.is_meta:
            home = parameter.device
            parameter.to(device)
            for tensor in (parameter, *dict(scales_of(layer, parameter)).values()):
                tensor.data = tensor.data.to(home)
            relink(layer, parameter)


def scales_of(layer: nn.Module | None, parameter: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield what a packed parameter's values depend on, by name. The constant tables are left out."""
    if (state := getattr(parameter, "quant_state", None)) is not None:
        yield "absmax", state.absmax
        if state.nested:
            yield from (("nested_absmax", state.state2.absmax), ("offset", state.offset))
    elif held := _holders(layer, parameter, "SCB"):
        yield "SCB", held[0].SCB


def parts_of_4_bits(module: nn.Module) -> Iterator[Tensor]:
    """Yield a module's 4-bit parameters and their scales. An 8-bit layer reads its bytes by their second name."""
    for parameter in filter(has_4_bits, module.parameters()):
        yield parameter
        yield from (scale for _, scale in scales_of(None, parameter))


def weight_of_key(key: str) -> str | None:
    """Return the name of the weight that a state dict's key belongs to, if it is one that the library adds."""
    if match := _ADDED_KEY.fullmatch(key):
        return match["weight"] or f"{match['layer']}weight"
    return None


def make_loadable(layer: nn.Module) -> None:
    """Show an 8-bit layer's scales in its weight again, which is the only place that its loader looks."""
    for weight in filter(is_packed, layer.parameters(recurse=False)):
        if held := _holders(layer, weight, "SCB"):
            vars(weight)["SCB"] = held[0].SCB


def load_scales(layer: Any, parameter: Any, entries: Mapping[str, Tensor]) -> None:
    """Give a 4-bit parameter the scales that were saved with it."""
    copies = {key: value.clone() for key, value in entries.items()}
    layer.quant_state = parameter.quant_state = type(parameter.quant_state).from_dict(copies, parameter.device)


def relink(layer: nn.Module | None, parameter: Any) -> list[Tensor]:
    """Make an 8-bit layer's second name for its bytes show the parameter again. Return the tensors that it now has."""
    holders = _holders(layer, parameter, "CB") if is_packed(parameter) else []
    for holder in holders:
        holder.CB = parameter.data
    return [holder.CB for holder in holders]


def serve() -> None:
    """Let the library's classes be made from sharded data, as their `to` does. Nothing changes for ordinary data."""
    for cls in _classes():
        _accept_sharded_data(cls)


def _classes() -> tuple[type, ...]:
    library = sys.modules.get("bitsandbytes.nn")
    return () if library is None else (library.Params4bit, library.Int8Params)


def _is_to_be_packed(parameter: Any) -> bool:
    is_theirs = isinstance(parameter, _classes())
    return is_theirs and not parameter.requires_grad and not getattr(parameter, "has_fp16_weights", False)


def _holders(layer: nn.Module | None, parameter: Tensor, attribute: str) -> list[Any]:
    return [each for each in (parameter, getattr(layer, "state", None)) if getattr(each, attribute, None) is not None]


@cache
def _accept_sharded_data(library_class: Any) -> None:
    make = library_class.__new__

    @wraps(make)
    def new(cls: type, data: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(data := None if data is None else sharded_form(data), ShardedTensor):
            return make(cls, data, *args, **kwargs)
        if not kwargs.get("bnb_quantized", data.dtype == torch.int8):  # It is about to be quantized in place.
            return make(cls, data.clone(), *args, **kwargs)
        become(parameter := make(cls, data.new_empty(0), *args, **kwargs), data.detach())
        return parameter

    library_class.__new__ = staticmethod(new)
