"""Equal bits give equal fingerprints, and the changes that programs make give others."""

import pytest
import torch

from lightning_zero3.ops.fingerprint import fingerprint
from tests.support.ranks import DEVICE

DTYPES = [torch.bool, torch.bfloat16, torch.float32, torch.float64, torch.complex128]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_masks_with_as_many_ones_differ(dtype):
    generator = torch.Generator().manual_seed(0)
    masks = [(torch.randperm(4099, generator=generator) < 2000).to(dtype) for _ in range(50)]
    assert len(set(map(fingerprint, masks))) == 50
    assert fingerprint(masks[0][1:].clone()) == fingerprint(masks[0].to(DEVICE)[1:])


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_two_signs_or_two_tiles_do_not_cancel(dtype):
    values = torch.arange(2 << 20, device=DEVICE).remainder(251).add(1).to(dtype)
    signs = values.clone()
    signs[[5, 6]] *= -1
    assert len(set(map(fingerprint, (values, signs, values.roll(1 << 20), values[:0])))) == 4
