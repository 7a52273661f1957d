"""What one step does to one chunk, whichever route carries it out."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lightning_zero3.ops.kernels import KernelSet
from lightning_zero3.ops.master import Master
from lightning_zero3.ops.rules import Step
from lightning_zero3.partition.chunk import Chunk
from lightning_zero3.partition.layout import Span
from lightning_zero3.partition.plane import Plane
from lightning_zero3.storage.tiers import Tier

CPU_TURN_NUMEL = 1 << 25  # About 7 ms: long against the Python between turns, and short against a step.
_MEMORY_S = 1.0


@dataclass
class Rate:
    """Elements a second, as measured lately."""

    numel: float = 0.0
    seconds: float = 0.0

    @property
    def per_second(self) -> float:
        return self.numel / self.seconds if self.seconds else 0.0

    def add(self, numel: int, seconds: float) -> None:
        kept = math.exp(-seconds / _MEMORY_S)
        self.numel, self.seconds = self.numel * kept + numel, self.seconds * kept + seconds

    @contextmanager
    def timing(self, numel: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(numel, time.perf_counter() - start)


class Piece(NamedTuple):
    """Elements of this rank's shard that take the same step."""

    span: Span
    state: tuple[Plane | None, ...]
    step: Step


@dataclass(eq=False)
class Update:
    chunk: Chunk
    gradient: Plane
    state: Sequence[Plane]
    pieces: deque[Piece]  # Those that no route has taken yet.
    under_way: int = 0  # Tiles on the conveyor.
    only_streamed: bool = False
    also_streamed: bool = False
    leaves_state: bool = False  # To a second pass. See late.py.

    @property
    def written(self) -> list[Plane]:
        return [*self.chunk.planes, *self.state]

    @property
    def planes(self) -> list[Plane]:
        return [self.gradient, *self.written]

    def is_all_in(self, tier: Tier) -> bool:
        return all(plane.tier is tier for plane in self.planes)

    def planes_of(self, piece: Piece) -> list[Plane]:
        return [self.gradient, *self.chunk.planes, *filter(None, piece.state)]

    def arrange(self, piece: Piece, tensors: Sequence[Tensor]) -> tuple[Master, list[Tensor | None]]:
        """A kernel's arguments, from `tensors` in the order of `planes_of` but for the gradient."""
        rest = iter(tensors)
        master = Master(*(next(rest) for _ in self.chunk.planes))
        return master, [next(rest) if plane else None for plane in piece.state]

    def apply(self, kernels: KernelSet, piece: Piece, tensors: Sequence[Tensor]) -> None:
        """`tensors` are in the order of `planes_of`."""
        master, state = self.arrange(piece, tensors[1:])
        kernels.update(master, tensors[0], state, piece.step)

    def take(self, most_numel: int, from_back: bool = False) -> Piece:
        end = -from_back
        piece = self.pieces[end]
        if piece.span.numel <= most_numel:
            del self.pieces[end]
            return piece
        taken, left = piece.span.cut_back(most_numel) if from_back else piece.span.cut_front(most_numel)
        self.pieces[end] = piece._replace(span=left)
        return piece._replace(span=taken)
