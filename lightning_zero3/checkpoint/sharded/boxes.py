"""Cuts a rank's flat range of a tensor into the rectangular boxes that `torch.distributed.checkpoint` stores."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lightning_zero3.tensor.layout import Span


class Box(NamedTuple):
    span: Span  # Its elements, which are next to each other in memory.
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


def boxes_of(span: Span, shape: Sequence[int], stride: Sequence[int]) -> Iterator[Box]:
    """Cover `span` of a dense tensor's memory, in order, with at most two boxes for each dimension."""
    outermost_first = sorted(range(len(shape)), key=lambda dimension: -stride[dimension])
    start = span.start
    while start < span.stop:
        offsets = tuple(start // step % size if size > 1 else 0 for size, step in zip(shape, stride, strict=True))
        sizes = [1] * len(shape)
        for dimension in reversed(outermost_first):  # Grow outwards for as long as each dimension is taken whole.
            sizes[dimension] = min(shape[dimension] - offsets[dimension], (span.stop - start) // math.prod(sizes))
            if sizes[dimension] < shape[dimension]:
                break
        yield Box(Span(start, start + math.prod(sizes)), offsets, tuple(sizes))
        start += math.prod(sizes)
