"""What one step does to one chunk, whichever route carries it out."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lightning_zero3.ops.compact import seed_of
from lightning_zero3.ops.kernels import KernelSet
from lightning_zero3.ops.master import Master
from lightning_zero3.ops.rules import Hyperparameters, Step
from lightning_zero3.shards.chunk import Chunk
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.storage.tiers import Tier
from lightning_zero3.tensor.layout import Span

_MEMORY_S = 1.0


@dataclass
class Rate:
    """Elements a second, as measured lately."""

    numel: float = 0.0
    seconds: float = 0.0

    @property
    def per_second(self) -> float:
        return self.numel / self.seconds if self.seconds else 0.0

    @contextmanager
    def timing(self, numel: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        kept = math.exp(-seconds / _MEMORY_S)
        self.numel, self.seconds = self.numel * kept + numel, self.seconds * kept + seconds


class Group(NamedTuple):
    """The options of one of the optimizer's parameter groups."""

    hyperparameters: Hyperparameters
    maximize: bool

    def step(self, count: float, grad_scale: float, grad_bound: float) -> Step:
        rule, constants, l2, shrink, *_ = self.hyperparameters.step(count)
        grad_scale = -grad_scale if self.maximize else grad_scale
        return Step(rule, constants, l2, shrink, grad_scale, grad_bound, seed_of(count))


class Piece(NamedTuple):
    """Elements of this rank's shard that take the same step."""

    span: Span
    state: tuple[FlatBuffer | None, ...]
    step: Step


@dataclass(eq=False)
class Update:
    chunk: Chunk
    gradient: FlatBuffer
    master: list[FlatBuffer]  # The chunk's buffers. Like the gradient, its weight may be replaced by a mirror.
    state: Sequence[FlatBuffer]
    pieces: Sequence[Piece]
    leaves_state: bool = False  # To a second pass. See late.py.

    @property
    def written(self) -> list[FlatBuffer]:
        return [*self.master, *self.state]

    @property
    def buffers(self) -> list[FlatBuffer]:
        return [self.gradient, *self.written]

    def is_all_in(self, tier: Tier) -> bool:
        return all(buffer.tier is tier for buffer in self.buffers)

    def buffers_of(self, piece: Piece) -> list[FlatBuffer]:
        return [self.gradient, *self.master, *filter(None, piece.state)]

    def arrange(self, piece: Piece, tensors: Sequence[Tensor]) -> tuple[Master, list[Tensor | None]]:
        """Make a kernel's arguments from `tensors` in the order of `buffers_of` but for the gradient."""
        rest = iter(tensors)
        master = Master(*(next(rest) for _ in self.master))
        return master, [next(rest) if buffer else None for buffer in piece.state]

    def apply(self, kernels: KernelSet, piece: Piece, tensors: Sequence[Tensor]) -> None:
        """`tensors` are in the order of `buffers_of`."""
        master, state = self.arrange(piece, tensors[1:])
        kernels.update(master, tensors[0], state, piece.step)
