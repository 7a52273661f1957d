"""Gives planes their memory, in any tier and within its budget."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lightning_zero3.partition.layout import Layout
from lightning_zero3.partition.placement import Placement
from lightning_zero3.partition.plane import Plane, Spare
from lightning_zero3.partition.team import Team
from lightning_zero3.storage import host
from lightning_zero3.storage.disk import Disk
from lightning_zero3.storage.staging import Shard, copy
from lightning_zero3.storage.streams import Streams
from lightning_zero3.storage.tiers import Ledger, Role, Tier


class Housing:
    def __init__(self, team: Team, device: torch.device, placement: Placement, folders: Sequence[Path]) -> None:
        """Collective."""
        self.team, self.device, self.streams = team, device, Streams(device)
        self.tiers, self.spilling, self._shared = placement.tiers, placement.spilling, placement.shared
        self.ledger, self.disk = Ledger(dict(placement.limits)), None
        if folders:
            self.disk = Disk(folders, device, placement.cpus, placement.staging_bytes)
            free_bytes = team.meet("the opening of the disk tier", self.disk.volume.free_bytes())
            self.ledger.limits[Tier.DISK] = min(free_bytes[rank] for rank in team.node)
        self.closed = False  # Once closed, no plane changes again, so any rank may read at any time.
        self.changes = 0  # Counts the planes that were made or moved.
        self._toucher = host.PageToucher(placement.cpus, placement.threads)
        self._arenas: dict[tuple[bool, Role], host.Arena] = {}

    @property
    def gathers_weights(self) -> bool:
        return not self.sees_whole(Role.WEIGHTS)

    @property
    def offloads_weights(self) -> bool:
        """Whether any weight has to be fetched."""
        return self.gathers_weights or any(self.ledger.used[tier][Role.WEIGHTS] for tier in (Tier.HOST, Tier.DISK))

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

    def give_spare(self, plane: Plane, owner: object) -> None:
        receipt = self.ledger.charge(Tier.HOST, Role.SPARE, plane.shard.nbytes * len(self.team.node))
        with torch.inference_mode(False):
            memory = self._host_memory(len(plane.shard), plane.dtype, Role.SPARE, shared=False)
        plane.spare = Spare(memory, receipt, owner)

    def _tier_for(self, plane: Plane, wish: Tier) -> Tier:
        """The first with room. If none has any, the one whose ledger explains that best."""
        fixed, spills = self.tiers[plane.role], plane.role in self.spilling
        choices = ([fixed] if fixed else [wish, Tier.HOST]) + [Tier.DISK] * spills + [Tier.DEVICE] * (not fixed)
        for tier in choices:
            if self.footprint(plane.layout, plane.dtype.itemsize, plane.role, tier) <= self.ledger.free(tier):
                return tier
        return Tier.DISK if spills else choices[0]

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
