"""A plane: one flat array in a chunk's layout, such as its weights or a moment, cut among the ranks.

`Store` makes planes and holds what they have in common. Which tier a plane is in, and whether other ranks' shards
can be seen or must be asked for, is known here and nowhere above.
"""

import os
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero3.partition.layout import Layout, Span
from lightning_zero3.partition.meetings import Request
from lightning_zero3.partition.pipeline import Pipeline
from lightning_zero3.partition.team import Team
from lightning_zero3.storage.host import Arena, map_memory
from lightning_zero3.storage.streams import Streams, Transfer, use_own_stream
from lightning_zero3.storage.tiers import TILE_NUMEL, Ledger, Role, Tier

HOST = torch.device("cpu")

# torch 2.13 renames it and deprecates the old name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Plane:
    def __init__(self, store: "Store", name: str, layout: Layout, dtype: torch.dtype, tier: Tier, role: Role) -> None:
        self.store, self.name, self.layout, self.dtype, self.tier, self.role = store, name, layout, dtype, tier, role
        self.nbytes = layout.whole.numel * dtype.itemsize
        self.ticket = 0  # See Note [Tickets].
        self.shard: Tensor  # This rank's part, which it alone writes.
        self.whole: Tensor | None  # Every rank's part, if this rank can see them.
        self.number: int | None = None  # If it cannot: the number by which it asks for them.

    @property
    def is_resident(self) -> bool:
        """Whether operators can use the plane where it is."""
        return self.tier is Tier.DEVICE and self.whole is not None

    def piece(self, span: Span) -> tuple[Span, Span]:
        """This rank's part of `span`: where it is in `shard`, and where it is in `span`."""
        return self.layout.piece(span, self.store.team.rank)

    def wait(self) -> None:
        self.store.check_process(self.name)
        self.store.pipeline.wait(self.ticket, self.name)

    def fetch(self, span: Span, device: torch.device) -> Transfer:
        """Start bringing `span` to `device`. Only a resident plane gives its own memory instead of a copy."""
        self.wait()
        if self.whole is None:
            what = f"a read of the {self.role.value} of {self.name}"
            gathered: Transfer = self.store.team.ask(what, Request(self.number, span), ring=True)
            return gathered if gathered.result.device == device else Transfer(gathered.wait().to(device))
        values = self.whole[span.slice]
        if device == self.store.device and not self.is_resident and not self.store.closed:
            return self.store.streams.fetch(values)
        return Transfer(values.to(device, copy=not self.is_resident))

    def serve(self, span: Span, unanimous: bool) -> Transfer:
        """Gather `span`, because some rank has asked for it: on the devices if all have, else on the host."""
        team, store = self.store.team, self.store
        store.pipeline.wait_aside(self.ticket, self.name)
        on_devices = unanimous and not store.closed
        result = torch.empty(span.numel, dtype=self.dtype, device=store.device if on_devices else HOST)
        if on_devices and span == self.layout.whole:
            shard = store.streams.fetch(self.shard).wait() if self.shard.device != store.device else self.shard
            work = _all_gather(result.view(torch.uint8), shard.view(torch.uint8), store.gather_group, async_op=True)
            return store.streams.arriving(result, shard, work.wait)
        for rank in range(team.size):
            in_shard, in_span = self.layout.piece(span, rank)
            if in_span.numel:
                part = result[in_span.slice]
                if rank == team.rank:
                    part.copy_(self.shard[in_shard.slice])
                if on_devices:
                    dist.broadcast(part.view(torch.uint8), rank, store.gather_group)
                else:
                    team.broadcast(part, f"a read of {self.name}", rank)
        return Transfer(result)

    def replicate(self, span: Span) -> None:
        """Bring what other nodes have written in `span` into this node's copy. Runs in a job, on every rank."""
        team = self.store.team
        if self.whole is not None and team.across_nodes is not None:
            for rank in team.counterparts:
                if (part := span.overlap(self.layout.shard(rank))).numel:
                    values = self.whole[part.slice].view(torch.uint8)
                    work = dist.broadcast(values, rank, team.across_nodes, async_op=True)
                    team.watch.finish(work, f"the other nodes' update of {self.name}")


class Store:
    def __init__(self, team: Team, device: torch.device, ledger: Ledger, shared: bool) -> None:
        self.team, self.device, self.ledger, self.shared = team, device, ledger, shared
        self.streams, self.pipeline = Streams(device), Pipeline(team, device)
        self.gather_group = team.group("gather")
        self._pid = os.getpid()
        self.closed = False  # Once closed, no plane changes again, so any rank may read at any time.
        self.on_change: Callable[[Plane], None] = lambda plane: None
        self._arenas: dict[tuple[bool, Role, bool], Arena] = {}
        self._numbers = count()  # Planes are made in the same order on every rank.
        self._planes: weakref.WeakValueDictionary[int, Plane] = weakref.WeakValueDictionary()
        self._warned_of_differing_write = False

    def check_process(self, name: str) -> None:
        """A forked child has neither our memory nor the cache's."""
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"A forked process, such as a DataLoader worker, cannot read the sharded tensor {name}. "
                "Give it `tensor.detach().cpu().clone()`, made before the fork."
            )

    def sees_whole(self, tier: Tier, read_by_forward: bool) -> bool:
        """Whether a plane would be visible to every rank. Between nodes, only weights are worth a copy on each."""
        if self.team.size == 1:
            return True
        return tier is Tier.HOST and self.shared and (self.team.one_node or read_by_forward)

    def footprint(self, layout: Layout, itemsize: int, tier: Tier, read_by_forward: bool = False) -> int:
        """What a plane adds to the ledger."""
        if self.sees_whole(tier, read_by_forward):
            return layout.whole.numel * itemsize
        return layout.shard_numel * itemsize * (len(self.team.node) if tier is Tier.HOST else 1)

    def allocate(
        self, name: str, layout: Layout, dtype: torch.dtype, tier: Tier, role: Role, read_by_forward: bool = False
    ) -> Plane:
        """A plane of zeros. Collective."""
        plane = Plane(self, name, layout, dtype, tier, role)
        self.ledger.charge(plane, tier, role, self.footprint(layout, dtype.itemsize, tier, read_by_forward))
        # Several ranks' gradients reach the host through a staging tile, so only one rank's need locked pages.
        copied_directly = read_by_forward or (role is Role.GRADIENTS and self.team.size == 1)
        self._place(plane, self.sees_whole(tier, read_by_forward), lock=copied_directly and self.device.type == "cuda")
        self._planes[next(self._numbers)] = plane
        if plane.whole is None:
            plane.number = self.team.enlist(plane)
            self.team.appoint_deputy(partial(use_own_stream, self.device))
        return plane

    def _place(self, plane: Plane, whole: bool, lock: bool) -> None:
        numel = plane.layout.whole.numel if whole else plane.layout.shard_numel
        with torch.inference_mode(False):  # What is made in inference mode cannot be written outside it.
            if plane.tier is Tier.DEVICE:
                memory = torch.zeros(numel, dtype=plane.dtype, device=self.device)
                self.streams.drain()  # A worker's stream may write it next.
            else:
                if (key := (whole, plane.role, lock)) not in self._arenas:
                    self._arenas[key] = Arena(partial(self.team.map_shared if whole else map_memory, lock=lock))
                memory = self._arenas[key].take(numel * plane.dtype.itemsize).view(plane.dtype)
            plane.whole = memory if whole else None
            plane.shard = memory[plane.layout.shard(self.team.rank).slice] if whole else memory

    def begin_change(self, what: str, value: object = None) -> list:
        """Meet once this rank's device has stopped reading. After that, planes may be overwritten."""
        self.streams.drain()
        return self.team.meet(what, value)

    def submit(
        self, job: Callable[[], object], written: Iterable[Plane], span: Span, read: Iterable[Plane] = ()
    ) -> int:
        """Queue a job that changes this rank's part of `span` in the `written` planes. See Note [Tickets]."""
        written = list(written)

        def run() -> None:
            job()
            for plane in written:
                plane.replicate(span)

        ticket = self.pipeline.submit(run)
        for plane in written:
            self.on_change(plane)
        for plane in (*written, *read):
            plane.ticket = ticket
        return ticket

    def write(
        self, name: str, planes: list[Plane], span: Span, values: Tensor, assign: Callable[[slice, Tensor], object]
    ) -> None:
        """Make `values` the contents of `span`, through `assign(part of the shard, values)`. Collective."""
        values = self._agree_on(values, name)
        in_shard, in_span = planes[0].piece(span)

        def job() -> None:
            for tile in in_shard.tiles(TILE_NUMEL):
                assign(tile.slice, values[in_span.slice][tile.relative_to(in_shard).slice])

        self.pipeline.wait(self.submit(job, planes, span), name)  # So that `values` is the caller's again.

    def _agree_on(self, values: Tensor, name: str) -> Tensor:
        what = f"a write to {name} ({len(values)} elements)"
        with self.team.attending:
            if len(set(self.begin_change(what, _fingerprint(values) if self.team.size > 1 else None))) == 1:
                return values
            values = values.to(HOST, copy=True)
            self.team.broadcast(values, what)
        if not self._warned_of_differing_write:
            self._warned_of_differing_write = True
            warnings.warn(
                f"The ranks wrote different values to {name}. A sharded tensor has one value, so it takes rank "
                "0's, here and at any later such write. To combine the ranks' values, reduce them before the write.",
                stacklevel=1,
            )
        return values

    def close(self, together: bool) -> None:
        """Stop all change and leave the device. Only if the ranks close `together` may they exchange anything."""
        self.closed = True
        self.pipeline.close(wait=together)
        self.on_change = lambda plane: None
        if together:
            planes = dict(self._planes)
            for number in sorted(set.intersection(*self.begin_change("teardown", set(planes)))):
                self._retire(planes[number])
            if self.team.one_node and not self.team.why_no_sharing:
                self.team.dismiss_deputy()  # Every plane is in shared memory now.
        self._arenas.clear()

    def _retire(self, plane: Plane) -> None:
        """Move a plane to the host, where each rank can read it alone if the ranks can share memory."""
        is_weight = plane.role is Role.WEIGHTS
        sharable = not self.team.why_no_sharing and (self.team.one_node or is_weight)
        if plane.tier is Tier.HOST and (plane.whole is not None or not sharable):
            return
        plane.wait()
        shard, plane.tier = plane.shard, Tier.HOST
        self._place(plane, whole=sharable, lock=False)
        plane.shard.copy_(shard)
        plane.replicate(plane.layout.whole)
        self.team.meet(f"moving the {plane.role.value} of {plane.name} to the host")


def _fingerprint(values: Tensor) -> tuple[int, int]:
    """Cheap on any device: the sum sees any one changed byte, and the sample sees a change of order."""
    raw = values.view(torch.uint8)
    words = raw.view(torch.int16) if values.element_size() > 1 else raw
    sample = words[:: max(1, len(words) // 4096)].to(HOST).contiguous()
    return sum(int(tile.sum(dtype=torch.int32)) for tile in words.split(TILE_NUMEL)), zlib.crc32(sample.numpy().data)
