"""A hash of a tensor's bits, taken on the device that holds them. It tells values apart, and resists no attacker."""

from functools import cache

import torch
from torch import Tensor

_TILE_NUMEL = 1 << 20
_WORDS = {1: torch.int8, 2: torch.int16}  # Else 32 bits: in wider words, two changes of sign would cancel.


def fingerprint(values: Tensor) -> int:
    """Hash flat values. Each word is multiplied by its position's own random factor, modulo 2^64."""
    words, factors = values.view(_WORDS.get(values.element_size(), torch.int32)), _factors(values.device)
    sums = [(tile * factors[: len(tile)]).sum() for tile in words.split(_TILE_NUMEL)]
    return hash((len(words), *torch.stack(sums).tolist()))


@cache
def _factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, (_TILE_NUMEL,), generator=generator, device="cpu") * 2 + 1).to(device)
