"""A flat buffer: one array in a chunk's layout, such as its weights or a moment, sharded over the ranks. Plain data."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_zero3.storage.staging import Shard
from lightning_zero3.storage.tiers import Receipt, Role, Tier
from lightning_zero3.storage.waits import Cause
from lightning_zero3.tensor.layout import Layout, Span


class PlacementGroup:
    """Flat buffers that the planner keeps in one tier because they are used together, such as all those of a chunk."""

    tier = Tier.HOST  # Where the next of them is made. The planner changes it for the length of a step.


@dataclass(eq=False, repr=False)
class FlatBuffer:
    name: str
    number: int  # The same on every rank.
    layout: Layout
    rank: int
    dtype: torch.dtype
    role: Role
    placement_group: PlacementGroup
    sequence_number: int = 0  # Of the last job that touches it. See Note [Sequence numbers].
    awaits: Cause = Cause.CPU  # What that job's speed depends on.
    version: object = field(default_factory=object)  # Replaced at each write, and when it stops being exposed.
    is_exposed: bool = False  # Parameters are ordinary tensors on its memory. See Note [Residency].
    mirror: "FlatBuffer | None" = None  # Host memory in which the CPU's update finds a buffer that is on the device.
    # The allocator sets these.
    tier: Tier = field(init=False)
    receipt: Receipt = field(init=False)
    shard: Shard = field(init=False)  # This rank's part, which it alone writes.
    whole: Shard | None = field(init=False)  # Every rank's part, if this rank can see them.
    views: dict[Span, Tensor] = field(init=False)

    @property
    def nbytes(self) -> int:
        return self.layout.shard_numel * self.layout.ranks * self.dtype.itemsize

    @property
    def is_resident(self) -> bool:
        """Whether operators can use the buffer where it is."""
        return self.tier is Tier.DEVICE and self.whole is not None

    @property
    def memory(self) -> Tensor:
        """`shard`, for code that has made sure that it is not on disk."""
        assert isinstance(self.shard, Tensor)
        return self.shard

    def view(self, span: Span) -> Tensor:
        """`memory[span.slice]`, kept for the next step: slicing takes longer than a small kernel's launch."""
        if (view := self.views.get(span)) is None:
            view = self.views[span] = self.memory[span.slice]
        return view

    def piece(self, span: Span) -> tuple[Span, Span]:
        """This rank's part of `span`: where it is in `shard`, and where it is in `span`."""
        return self.layout.piece(span, self.rank)
