"""Optimizer state in 16 or 8 bits. This defines the formats; gpu.py and csrc/compact.h give the same bits.

Note [Compact state]
In 8 bits, each block of 64 values shares an exponent, and a value is a small float below it, with 4 bits of mantissa.
`int8` has a sign and 3 bits of exponent. `uint8`, for averages of squares, has 4, and rounds nothing positive to zero,
since a step is divided by it. The shared exponent takes the lowest bit of the block's first 8 values. So a block
needs no memory beside its own, and no parameter, shard or tile cuts one: all are aligned to 64.

An average moves by far less than one rounding step, so the kernels round stochastically. The noise depends only on the
step's number and the place in the block, and so not on the tier or the ranks. Encoding decoded values loses nothing,
which lets a checkpoint hold them as fp32.
"""

import torch
from torch import Tensor

BLOCK_NUMEL = 64
DTYPES = torch.bfloat16, torch.int8, torch.uint8

_CARRIERS = 8  # The values that lend a bit to the shared exponent.
_QUIET_NAN, _LEAST_NORMAL = 0x7FC00000, 1 << 23
# Noise has 20 bits. It advances by irrational shares of their range, which spreads it evenly over any run of steps.
_NOISE_RANGE, _BY_STEP, _BY_PLACE, _BY_STATE = 1 << 20, 648055, 434335, 767609
_TILE_NUMEL = 1 << 22  # Bounds the temporaries.


def seed_of(count: float) -> int:
    """Return what the kernels need to know of a step's number."""
    return int(count) * _BY_STEP % _NOISE_RANGE


def decode(stored: Tensor) -> Tensor:
    """Return flat fp32 values. `stored` is whole blocks."""
    if stored.dtype == torch.bfloat16:
        return stored.float()
    values = torch.empty_like(stored, dtype=torch.float32)
    for tile, codes in zip(values.split(_TILE_NUMEL), stored.split(_TILE_NUMEL), strict=True):
        tile.copy_(_decode_blocks(codes.view(-1, BLOCK_NUMEL)).view(-1))
    return values


def encode(values: Tensor, dtype: torch.dtype, seed: int | None = None, which: int = 0) -> Tensor:
    """Round flat values: to the nearest, or with the noise of a step's `seed` for state number `which` of its rule.

    The result is padded to whole blocks.
    """
    noise = torch.arange(BLOCK_NUMEL, dtype=torch.int32, device=values.device) * _BY_PLACE
    noise = noise.fill_(_NOISE_RANGE // 2) if seed is None else (noise + seed + which * _BY_STATE) % _NOISE_RANGE
    stored = torch.empty(len(values) + -len(values) % BLOCK_NUMEL, dtype=dtype, device=values.device)
    for codes, tile in zip(stored.split(_TILE_NUMEL), values.split(_TILE_NUMEL), strict=True):
        bits = torch.nn.functional.pad(tile.float(), (0, len(codes) - len(tile))).view(torch.int32)
        codes.copy_(_encode_blocks(bits.view(-1, BLOCK_NUMEL), dtype, noise).view(-1))
    return stored


def _decode_blocks(stored: Tensor) -> Tensor:
    codes, (is_carrier, places) = stored.int() & 0xFF, _carriers(stored.device)
    base = _base(((codes[:, :_CARRIERS] & 1) << places).sum(1, keepdim=True, dtype=torch.int32), stored.dtype)
    magnitude = codes & (0x7F if stored.dtype == torch.int8 else 0xFF) & ~is_carrier
    is_normal = magnitude >= 16
    values = ((magnitude << 19) + ((base - is_normal.int()) << 23)).view(torch.float32)
    values = torch.where(is_normal, values, values - (base << 23).view(torch.float32))
    return torch.where(codes >= 0x80, -values, values) if stored.dtype == torch.int8 else values


def _encode_blocks(bits: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    magnitude = (bits & 0x7FFFFFFF).clamp_(max=_QUIET_NAN)
    magnitude.masked_fill_(magnitude < _LEAST_NORMAL, 0)  # As the CPU's kernels do anyway.
    if dtype == torch.bfloat16:
        return (((magnitude + (noise >> 4)) >> 16) | ((bits >> 16) & 0x8000)).to(torch.int16).view(dtype)
    is_carrier, places = _carriers(bits.device)
    exponent = (magnitude.amax(1, keepdim=True) + _NOISE_RANGE - 1) >> 23  # Leaves room to round up.
    base = _base(exponent, dtype)
    shift = (base - (magnitude >> 23)).clamp_(0, 31)
    fixed = torch.where(shift == 0, magnitude - ((base - 1) << 23), ((magnitude & 0x7FFFFF) | _LEAST_NORMAL) >> shift)
    codes = ((fixed + (noise >> (1 - is_carrier))) >> 19) & ~is_carrier
    codes = codes | ((bits >> 24) & 0x80) if dtype == torch.int8 else torch.maximum(codes, 1 + is_carrier)
    codes.masked_fill_(magnitude == 0, 0)
    codes[:, :_CARRIERS] |= (exponent >> places) & 1
    return codes.to(torch.uint8).view(dtype)


def _base(exponent: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the biased exponent of a block's least normal value, such that its subnormal ones are normal in fp32."""
    return (exponent - (6 if dtype == torch.int8 else 14)).clamp(min=5)


def _carriers(device: torch.device) -> tuple[Tensor, Tensor]:
    places = torch.arange(BLOCK_NUMEL, dtype=torch.int32, device=device)
    return (places < _CARRIERS).int(), places[:_CARRIERS]
