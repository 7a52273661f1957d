"""Gradients whose sum shows the precision in which it was taken."""

import torch

NUMEL = 1536  # It needs no padding at 2 or 3 ranks.


def gradient_of(rank, turn, dtype=torch.bfloat16):
    """Of many magnitudes, so that a sum in 16 bits would lose most of its smaller terms."""
    generator = torch.Generator().manual_seed(10 * rank + turn)
    values = torch.randn(NUMEL, generator=generator, dtype=torch.float32)  # A step changes the default dtype.
    return (values * 2.0 ** torch.randint(-8, 3, (NUMEL,), generator=generator)).to(dtype)
