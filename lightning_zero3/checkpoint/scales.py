"""Loads the scales of bitsandbytes' weights.

Its layers save them. But a 4-bit one reports them as unexpected on loading, and an 8-bit one that has run refuses them.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch import Tensor, nn

from lightning_zero3.model import bnb
from lightning_zero3.model.weights import layer_of

Scales = dict[str, dict[str, Tensor]]  # By the weight's name, and then by the library's own keys.


def split_off(module: nn.Module, saved: Mapping[str, Any]) -> tuple[Mapping[str, Any], Scales]:
    """Return a state dict without the scales of the module's 4-bit weights, and those scales."""
    names = {name for name, p in module.named_parameters(remove_duplicate=False) if bnb.has_4_bits(p) and name in saved}
    rest: Any = copy(saved)  # Keeps its `_metadata`.
    scales: Scales = {}
    for key in saved if names else ():
        if (name := bnb.weight_of_key(key)) in names:
            scales.setdefault(name, {})[key.removeprefix(f"{name}.")] = rest.pop(key)
    return rest, scales


@contextmanager
def loading(module: nn.Module, scales: Scales) -> Iterator[None]:
    """Around the module's `load_state_dict`."""
    for layer in module.modules():
        bnb.make_loadable(layer)
    yield
    for name, entries in scales.items():
        bnb.load_scales(layer_of(module, name), module.get_parameter(name), entries)
