"""A plane: one flat array in a chunk's layout, such as its weights or a moment, cut among the ranks.

A reader need not know which tier a plane is in, or whether other ranks' shards can be seen or must be asked for.
"""

from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.partition.layout import Layout, Span
from lightning_zero3.partition.meetings import Request
from lightning_zero3.storage.staging import Shard, copy
from lightning_zero3.storage.streams import Transfer
from lightning_zero3.storage.tiers import Receipt, Role, Tier
from lightning_zero3.storage.waits import Cause, waiting_for

if TYPE_CHECKING:
    from lightning_zero3.partition.store import Store

HOST = torch.device("cpu")

# torch 2.13 renames it and deprecates the old name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Bundle:
    """Planes that the planner keeps in one tier because they are used together, such as all those of a chunk."""

    tier = Tier.HOST  # Where the next of them is made. The planner changes it for the length of a step.


class Spare(NamedTuple):
    """Host memory for a shard's next values. It may be taken away at any time."""

    memory: Tensor
    receipt: Receipt
    owner: object  # Which alone may write it. Two optimizers can have the same parameter.


class Plane:
    def __init__(
        self, store: "Store", name: str, layout: Layout, dtype: torch.dtype, role: Role, bundle: Bundle
    ) -> None:
        self.store, self.name, self.layout = store, name, layout
        self.dtype, self.role, self.bundle = dtype, role, bundle
        self.nbytes = layout.whole.numel * dtype.itemsize
        self.ticket = 0  # See Note [Tickets].
        self.awaits = Cause.CPU  # What that job's speed depends on.
        self.spare: Spare | None = None
        self.tier: Tier
        self.receipt: Receipt
        self.shard: Shard  # This rank's part, which it alone writes.
        self.whole: Shard | None  # Every rank's part, if this rank can see them.
        self.number: int | None = None  # If it cannot: the number by which it asks for them.

    @property
    def is_resident(self) -> bool:
        """Whether operators can use the plane where it is."""
        return self.tier is Tier.DEVICE and self.whole is not None

    @property
    def memory(self) -> Tensor:
        """`shard`, for code that has made sure that it is not on disk."""
        assert isinstance(self.shard, Tensor)
        return self.shard

    def piece(self, span: Span) -> tuple[Span, Span]:
        """This rank's part of `span`: where it is in `shard`, and where it is in `span`."""
        return self.layout.piece(span, self.store.team.rank)

    def wait(self) -> None:
        self.store.check_process(self.name)
        with nullcontext() if self.store.pipeline.reached(self.ticket) else waiting_for(self.awaits):
            self.store.pipeline.wait(self.ticket, self.name)

    def fetch(self, span: Span, device: torch.device) -> Transfer:
        """Start bringing `span` to `device`. Only a resident plane gives its own memory instead of a copy."""
        self.wait()
        if self.is_resident:
            return Transfer(self.memory[span.slice].to(device))
        with torch_private.profiler_range(f"zero3::fetch {self.name}"):
            return self._copy(span, device)

    def fetch_own(self, span: Span) -> Tensor:
        """A copy on the host of this rank's part of `span`. No other rank is asked for anything."""
        self.wait()
        own = self.shard[self.piece(span)[0].slice]
        copy(values := torch.empty(len(own), dtype=self.dtype, device=HOST), own)
        return values

    def _copy(self, span: Span, device: torch.device) -> Transfer:
        if self.whole is None:
            what = f"a read of the {self.role.value} of {self.name}"
            gathered: Transfer = self.store.team.ask(what, Request(self.number, span), ring=True)
            return gathered if gathered.result.device == device else Transfer(gathered.wait().to(device))
        values = self.whole[span.slice]
        if device == self.store.device and not self.store.closed:
            return self.store.streams.fetch(values)
        copy(result := torch.empty(span.numel, dtype=self.dtype, device=device), values)
        return Transfer(result)

    def serve(self, span: Span, unanimous: bool) -> Transfer:
        """Gather `span`, because some rank has asked for it: on the devices if all have, else on the host."""
        team, store = self.store.team, self.store
        store.pipeline.wait_aside(self.ticket, self.name)
        on_devices = unanimous and not store.closed
        result = torch.empty(span.numel, dtype=self.dtype, device=store.device if on_devices else HOST)
        if on_devices and span == self.layout.whole:
            own = self.shard
            shard = own if isinstance(own, Tensor) and own.device == store.device else store.streams.fetch(own).wait()
            work = _all_gather(result.view(torch.uint8), shard.view(torch.uint8), store.gather_group, async_op=True)
            return store.streams.arriving(result, shard, work.wait)
        for rank in range(team.size):
            in_shard, in_span = self.layout.piece(span, rank)
            if in_span.numel:
                part = result[in_span.slice]
                if rank == team.rank:
                    copy(part, self.shard[in_shard.slice])
                if on_devices:
                    dist.broadcast(part.view(torch.uint8), rank, store.gather_group)
                else:
                    team.broadcast(part, f"a read of {self.name}", rank)
        return Transfer(result)

    def replicate(self, span: Span) -> None:
        """Bring what other nodes have written in `span` into this node's copy. Runs in a job, on every rank."""
        team = self.store.team
        if isinstance(self.whole, Tensor) and team.across_nodes is not None:
            for rank in team.counterparts:
                if (part := span.overlap(self.layout.shard(rank))).numel:
                    values = self.whole[part.slice].view(torch.uint8)
                    work = dist.broadcast(values, rank, team.across_nodes, async_op=True)
                    team.watch.finish(work, f"the other nodes' update of {self.name}")
