"""All offset arithmetic. Everything here is pure and counts elements; no size is special."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

ALIGNMENT_NUMEL = 64  # Matrix kernels are fastest, and round as they do without us, on aligned weights.


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def numel(self) -> int:
        return self.stop - self.start

    @property
    def slice(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def padded(self) -> "Span":
        """A parameter's span, with the padding that follows it."""
        return Span(self.start, _aligned(self.stop))

    def overlap(self, other: "Span") -> "Span":
        """The common part. If there is none, an empty span that lies within `other`."""
        start = min(max(self.start, other.start), other.stop)
        return Span(start, max(start, min(self.stop, other.stop)))

    def relative_to(self, outer: "Span") -> "Span":
        """The common part, counted from the start of `outer`."""
        start, stop = self.overlap(outer)
        return Span(start - outer.start, stop - outer.start)

    def tiles(self, tile_numel: int) -> Iterator["Span"]:
        return (Span(start, min(start + tile_numel, self.stop)) for start in range(self.start, self.stop, tile_numel))


@dataclass(frozen=True)
class Layout:
    """One chunk: parameters side by side, padded, and cut evenly among the ranks."""

    spans: tuple[Span, ...]
    shard_numel: int
    ranks: int

    @classmethod
    def of(cls, numels: Iterable[int], ranks: int) -> "Layout":
        spans, end = [], 0
        for numel in numels:
            spans.append(Span(end, end + numel))
            end += _aligned(numel)
        return cls(tuple(spans), _aligned(max(1, -(-end // ranks))), ranks)

    @property
    def whole(self) -> Span:
        return Span(0, self.shard_numel * self.ranks)

    def shard(self, rank: int) -> Span:
        return Span(rank * self.shard_numel, (rank + 1) * self.shard_numel)

    def piece(self, span: Span, rank: int) -> tuple[Span, Span]:
        """The part of `span` that `rank` owns: where it is in the rank's shard, and where it is in `span`."""
        shard = self.shard(rank)
        return span.relative_to(shard), shard.relative_to(span)


def pack(numels: Sequence[int], chunk_numel: int) -> list[range]:
    """Group neighbours into chunks of at most `chunk_numel`. A larger parameter gets a chunk to itself."""
    chunks, first, filled = [], 0, 0
    for index, numel in enumerate(numels):
        if index > first and filled + _aligned(numel) > chunk_numel:
            chunks.append(range(first, index))
            first, filled = index, 0
        filled += _aligned(numel)
    return [*chunks, range(first, len(numels))] if numels else []


def only_padding_between(first: Span, second: Span) -> bool:
    """Whether `second` follows `first` with no other parameter's elements between them."""
    return second.start == _aligned(first.stop)


def runs_of(spans: Sequence[Span], kinds: Sequence[object]) -> list[tuple[slice, Span]]:
    """Join neighbours of equal kind, for one kernel to take. Return each run's indices, and the span that it covers."""
    starts = [
        index
        for index, span in enumerate(spans)
        if not index or kinds[index] != kinds[index - 1] or not only_padding_between(spans[index - 1], span)
    ]
    return [(slice(a, b), Span(spans[a].start, spans[b - 1].stop)) for a, b in pairwise([*starts, len(spans)])]


def is_dense(size: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether the elements fill a run of memory without gap or overlap, in any order of the dimensions."""
    expected = 1
    for step, length in sorted(zip(stride, size, strict=True)):
        if length > 1 and step != expected:
            return 0 in size
        expected *= length
    return True


def _aligned(numel: int) -> int:
    return numel + -numel % ALIGNMENT_NUMEL
