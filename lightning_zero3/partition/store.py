"""Makes planes, moves them between tiers and orders their changes."""

import os
import sys
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.partition.housing import Housing
from lightning_zero3.partition.layout import Layout, Span
from lightning_zero3.partition.pipeline import Pipeline
from lightning_zero3.partition.placement import Placement
from lightning_zero3.partition.plane import HOST, Bundle, Plane
from lightning_zero3.partition.team import Team
from lightning_zero3.storage import machine
from lightning_zero3.storage.staging import write_shards
from lightning_zero3.storage.tiers import TILE_NUMEL, Role, Tier
from lightning_zero3.storage.waits import Cause
from lightning_zero3.storage.worker import use_own_stream

_HOST_MARGIN_BYTES = 1 << 30  # Teardown leaves state on the device rather than take the last of the host.


class Store(Housing):
    def __init__(self, team: Team, device: torch.device, placement: Placement, folders: Sequence[Path]) -> None:
        """Collective."""
        super().__init__(team, device, placement, folders)
        self.pipeline, self.gather_group = Pipeline(team, device, placement.cpus), team.group("gather")
        self._pid = os.getpid()
        self.is_steady = False
        self.on_change: Callable[[Plane], None] = lambda plane: None
        self._numbers = count()  # Planes are made in the same order on every rank.
        self._planes: weakref.WeakValueDictionary[int, Plane] = weakref.WeakValueDictionary()
        self._warned_of_differing_write = False

    def planes(self) -> list[Plane]:
        """In the order in which they were made."""
        return list(self._planes.values())

    def check_process(self, name: str) -> None:
        """A forked child has neither our memory nor the cache's."""
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"A forked process, such as a DataLoader worker, cannot read the sharded tensor {name}. "
                "Give it `tensor.detach().cpu().clone()`, made before the fork."
            )

    def allocate(self, name: str, layout: Layout, dtype: torch.dtype, role: Role, bundle: Bundle) -> Plane:
        """A plane of zeros. Collective."""
        plane = Plane(self, name, layout, dtype, role, bundle)
        if self.footprint(layout, dtype.itemsize, role, Tier.HOST) > self.ledger.free(Tier.HOST):
            self.drop_spares()
        try:
            self._place(plane, self._tier_for(plane, bundle.tier), self.sees_whole(role))
        except torch.OutOfMemoryError:
            if self.tiers[role] is not None:
                raise
            self._place(plane, self._tier_for(plane, Tier.HOST), self.sees_whole(role))
        self._planes[next(self._numbers)] = plane
        if plane.whole is None:
            plane.number = self.team.enlist(plane)
            self.team.appoint_deputy(partial(use_own_stream, self.device))
        return plane

    def move(self, plane: Plane, tier: Tier) -> None:
        """Move a plane that no other rank maps, and to which no gradient is on its way. It blocks."""
        with torch_private.profiler_range(f"zero3::move {plane.name} to the {tier.value}"):
            plane.wait()
            if plane.is_resident:  # Any stream may be reading it. With several ranks, this could wait for a peer.
                self.streams.drain("a move")
            self._place(plane, tier, plane.whole is not None, plane.shard)
            self.on_change(plane)

    def drop_spares(self) -> None:
        for plane in self.planes():
            plane.spare = None

    def adopt_spares(self, planes: Sequence[Plane]) -> None:
        """As `submit`, for a job whose results are in the spares already. Only what other ranks map is copied."""
        copies = []
        for plane in planes:
            assert plane.spare is not None
            if plane.whole is not None and self.team.size > 1:
                copies.append(partial(plane.shard.copy_, plane.spare.memory))
            else:
                plane.shard, plane.spare = plane.spare.memory, plane.spare._replace(memory=plane.memory)
                plane.whole = None if plane.whole is None else plane.shard
        self.submit(lambda: [copy() for copy in copies], planes, planes[0].layout.whole)

    @contextmanager
    def steady(self) -> Iterator[None]:
        """No plane is moved behind the back of the code within. Elsewhere, any torch operator may set off a move."""
        outer, self.is_steady = self.is_steady, True
        try:
            yield
        finally:
            self.is_steady = outer

    def begin_change(self, what: str, value: object = None) -> list:
        """Meet once this rank's device has stopped reading. After that, planes may be overwritten."""
        self.streams.drain(what)
        return self.team.meet(what, value)

    def change_now(self, launch: Callable[[], object], written: Sequence[Plane]) -> None:
        """As `submit`, for planes on the device and work on its current stream, which orders this rank's reads."""
        launch()
        if self.team.size > 1:
            self.submit(self.streams.mark(), written, written[0].layout.whole, cause=Cause.RANKS)
        for plane in written:
            self.on_change(plane)

    def submit(
        self,
        job: Callable[[], object],
        written: Iterable[Plane],
        span: Span,
        read: Iterable[Plane] = (),
        cause: Cause = Cause.CPU,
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
            plane.ticket, plane.awaits = ticket, cause
        return ticket

    def write(
        self, name: str, planes: list[Plane], span: Span, values: Tensor, assign: Callable[..., object] | None = None
    ) -> None:
        """Make `values` the contents of `span`: by a copy, or by `assign(values, *tiles of the planes)`. Collective."""
        values = self._agree_on(values, name)
        in_shard, in_span = planes[0].piece(span)

        def job() -> None:
            shards = [plane.shard[in_shard.slice] for plane in planes]
            write_shards(shards, values[in_span.slice], assign)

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
        self._toucher.close()
        if self.disk is not None:
            self.disk.close(wait=together)
        self.drop_spares()
        self.on_change = lambda plane: None
        if together:
            planes = dict(self._planes)
            numbers = sorted(set.intersection(*self.begin_change("teardown", set(planes))))
            weights_first = sorted((planes[n] for n in numbers), key=lambda plane: plane.role is not Role.WEIGHTS)
            self._arenas.clear()  # Those are for the running store's memory, which is locked.
            if self.disk is None:
                self.ledger.limits[Tier.HOST] = sys.maxsize
            retired = [self._retire(plane) for plane in weights_first]
            if all(retired) and self._can_share(Role.STATE):
                self.team.dismiss_deputy()  # Every plane is in shared memory now.
        self._arenas.clear()

    def _can_share(self, role: Role) -> bool:
        return not self.team.why_no_sharing and (self.team.one_node or role is Role.WEIGHTS)

    def _retire(self, plane: Plane) -> bool:
        """Move a plane to the host if that has room, where each rank can read it alone if they can share memory."""
        sharable, what = self._can_share(plane.role), f"moving the {plane.role.value} of {plane.name} to the host"
        if plane.tier is Tier.HOST and plane.whole is not None:
            return True
        room = min(machine.free_host_bytes() - _HOST_MARGIN_BYTES, self.ledger.free(Tier.HOST))
        stays_on_disk = plane.tier is Tier.DISK and plane.role is not Role.WEIGHTS
        if not all(self.team.meet(what, plane.nbytes <= room and not stays_on_disk)):
            return False
        if sharable or plane.tier is Tier.DEVICE:
            plane.wait()
            self._place(plane, Tier.HOST, sharable, plane.shard)
            plane.replicate(plane.layout.whole)
        self.team.meet(what)
        return True


def _fingerprint(values: Tensor) -> tuple[int, int]:
    """Cheap on any device: the sum sees any one changed byte, and the sample sees a change of order."""
    raw = values.view(torch.uint8)
    words = raw.view(torch.int16) if values.element_size() > 1 else raw
    sample = words[:: max(1, len(words) // 4096)].to(HOST).contiguous()
    return sum(int(tile.sum(dtype=torch.int32)) for tile in words.split(TILE_NUMEL)), zlib.crc32(sample.numpy().data)
