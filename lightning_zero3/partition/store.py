"""Makes planes, moves them between tiers and orders their changes."""

import os
import sys
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.partition.layout import Layout, Span
from lightning_zero3.partition.pipeline import Pipeline
from lightning_zero3.partition.placement import Placement
from lightning_zero3.partition.plane import HOST, Bundle, Plane, Spare
from lightning_zero3.partition.team import Team
from lightning_zero3.storage import host, machine
from lightning_zero3.storage.disk import Disk
from lightning_zero3.storage.staging import Shard, copy, write_shards
from lightning_zero3.storage.streams import Streams
from lightning_zero3.storage.tiers import TILE_NUMEL, Ledger, Role, Tier
from lightning_zero3.storage.worker import use_own_stream

_HOST_MARGIN_BYTES = 1 << 30  # Teardown leaves state on the device rather than take the last of the host.


class Store:
    def __init__(self, team: Team, device: torch.device, placement: Placement, folders: Sequence[Path]) -> None:
        """Collective."""
        self.team, self.device, self.tiers, self._shared = team, device, placement.tiers, placement.shared
        self.ledger = Ledger(dict(placement.limits))
        self.spilling, self.disk = placement.spilling, None
        if folders:
            self.disk = Disk(folders, device, placement.cpus, placement.staging_bytes)
            free_bytes = team.meet("the opening of the disk tier", self.disk.volume.free_bytes())
            self.ledger.limits[Tier.DISK] = min(free_bytes[rank] for rank in team.node)
        self.streams, self.pipeline = Streams(device), Pipeline(team, device, placement.cpus)
        self.gather_group = team.group("gather")
        self._pid = os.getpid()
        self.closed = False  # Once closed, no plane changes again, so any rank may read at any time.
        self.is_steady = False
        self.changes = 0  # Counts the planes that were made or moved.
        self.on_change: Callable[[Plane], None] = lambda plane: None
        self._toucher = host.PageToucher(placement.cpus, placement.threads)
        self._arenas: dict[tuple[bool, Role], host.Arena] = {}
        self._numbers = count()  # Planes are made in the same order on every rank.
        self._planes: weakref.WeakValueDictionary[int, Plane] = weakref.WeakValueDictionary()
        self._warned_of_differing_write = False

    @property
    def gathers_weights(self) -> bool:
        return not self.sees_whole(Role.WEIGHTS)

    @property
    def offloads_weights(self) -> bool:
        """Whether any weight has to be fetched."""
        return self.gathers_weights or any(self.ledger.used[tier][Role.WEIGHTS] for tier in (Tier.HOST, Tier.DISK))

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

    def sees_whole(self, role: Role) -> bool:
        """Whether a plane is visible to every rank. Between nodes, only weights are worth a copy on each."""
        if self.team.size == 1:
            return True
        is_on_host = self.tiers[role] is Tier.HOST and role not in self.spilling
        return is_on_host and self._shared and (self.team.one_node or role is Role.WEIGHTS)

    def footprint(self, layout: Layout, itemsize: int, role: Role, tier: Tier | None = None) -> int:
        """What a plane adds to the ledger. By default in its role's tier, or on the host if it has none."""
        if self.sees_whole(role):
            return layout.whole.numel * itemsize
        on_device = (tier or self.tiers[role]) is Tier.DEVICE
        return layout.shard_numel * itemsize * (1 if on_device else len(self.team.node))

    def require(self, role: Role, needs: Counter[Role]) -> None:
        """Raise unless the tiers of `role` have room for planes of these footprints. Room on disk is reserved."""
        tier, free = self.tiers[role], self.ledger.free
        on_devices = 0 if tier else free(Tier.DEVICE) * len(self.team.node)
        if self.disk is None or not (tier is Tier.DISK or role in self.spilling):
            self.ledger.require(tier or Tier.HOST, needs, on_devices)
            return
        on_host = min(free(Tier.HOST), sum(needs[each] for each in self.spilling))
        self.ledger.require(Tier.DISK, needs, on_host + on_devices)
        most = needs.total() - on_host  # What the devices will take is known only after the first batch.
        self.disk.volume.reserve((most if most < free(Tier.DISK) / 2 else most - on_devices) // len(self.team.node))

    def allocate(self, name: str, layout: Layout, dtype: torch.dtype, role: Role, bundle: Bundle) -> Plane:
        """A plane of zeros. Collective."""
        plane, fixed = Plane(self, name, layout, dtype, role, bundle), self.tiers[role]
        if self.footprint(layout, dtype.itemsize, role, Tier.HOST) > self.ledger.free(Tier.HOST):
            self.drop_spares()
        choices = [fixed] if fixed else [bundle.tier, Tier.HOST, Tier.DEVICE]
        if role in self.spilling:
            choices.insert(2, Tier.DISK)
        fitting = (t for t in choices if self.footprint(layout, dtype.itemsize, role, t) <= self.ledger.free(t))
        tier = next(fitting, Tier.DISK if role in self.spilling else choices[0])
        self._place(plane, tier, self.sees_whole(role))
        self._planes[next(self._numbers)] = plane
        if plane.whole is None:
            plane.number = self.team.enlist(plane)
            self.team.appoint_deputy(partial(use_own_stream, self.device))
        return plane

    def move(self, plane: Plane, tier: Tier) -> None:
        """Move a plane that no other rank maps, and to which no gradient is on its way. It blocks."""
        with torch_private.profiler_range(f"zero3::move {plane.name} to the {tier.value}"):
            plane.wait()
            self.streams.drain("a move")
            self._place(plane, tier, plane.whole is not None, plane.shard)
            self.on_change(plane)

    def give_spare(self, plane: Plane, owner: object) -> None:
        receipt = self.ledger.charge(Tier.HOST, Role.SPARE, plane.shard.nbytes * len(self.team.node))
        with torch.inference_mode(False):
            memory = self._host_memory(len(plane.shard), plane.dtype, Role.SPARE, shared=False)
        plane.spare = Spare(memory, receipt, owner)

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

    def _place(self, plane: Plane, tier: Tier, whole: bool, values: Shard | None = None) -> None:
        layout, dtype = plane.layout, plane.dtype
        receipt = self.ledger.charge(tier, plane.role, self.footprint(layout, dtype.itemsize, plane.role, tier))
        numel = layout.whole.numel if whole else layout.shard_numel
        with torch.inference_mode(False):  # What is made in inference mode cannot be written outside it.
            if tier is Tier.DEVICE:
                memory: Shard = torch.zeros(numel, dtype=dtype, device=self.device)
            elif tier is Tier.DISK and self.disk is not None:
                memory = self.disk.zeros(numel, dtype)
            else:
                memory = self._host_memory(numel, dtype, plane.role, shared=whole)
            shard = memory[layout.shard(self.team.rank).slice] if whole else memory
            if values is not None:
                copy(shard, values)
        if tier is Tier.DEVICE:
            self.streams.drain("a worker uses new memory")
        plane.tier, plane.receipt, plane.shard, plane.whole = tier, receipt, shard, memory if whole else None
        plane.spare = None
        self.changes += 1

    def _host_memory(self, numel: int, dtype: torch.dtype, role: Role, shared: bool) -> Tensor:
        if (shared, role) not in self._arenas:
            self._arenas[shared, role] = host.Arena(partial(self._map, shared=shared))
        return self._arenas[shared, role].take(numel * dtype.itemsize).view(dtype)

    def _map(self, nbytes: int, shared: bool) -> Tensor:
        memory = self.team.map_shared(nbytes) if shared else host.map_memory(nbytes)
        if self.device.type == "cuda" and not self.closed:
            ranks = self.team.node if shared else [self.team.rank]
            self._toucher.touch(memory.tensor_split(len(ranks))[ranks.index(self.team.rank)])
            if shared:  # Each rank's part is to be near its own GPU, and locking would fault in the others' too.
                self.team.meet("the locking of shared memory")
            host.lock(memory)
        return memory

    def begin_change(self, what: str, value: object = None) -> list:
        """Meet once this rank's device has stopped reading. After that, planes may be overwritten."""
        self.streams.drain(what)
        return self.team.meet(what, value)

    def change_now(self, launch: Callable[[], object], written: Sequence[Plane]) -> None:
        """As `submit`, for planes on the device and work on its current stream, which orders this rank's reads."""
        launch()
        if self.team.size > 1:
            self.submit(self.streams.mark(), written, written[0].layout.whole)
        for plane in written:
            self.on_change(plane)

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
