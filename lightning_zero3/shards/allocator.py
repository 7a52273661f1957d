"""Gives flat buffers their memory, in any tier and within its budget."""

import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lightning_zero3.distributed.world import World
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.shards.placement import Placement
from lightning_zero3.storage import host, machine
from lightning_zero3.storage.disk import Disk
from lightning_zero3.storage.staging import Shard, copy
from lightning_zero3.storage.streams import Streams
from lightning_zero3.storage.tiers import Ledger, Receipt, Role, Tier
from lightning_zero3.tensor.layout import Layout


class Allocator:
    def __init__(self, world: World, streams: Streams, placement: Placement, folders: Sequence[Path]) -> None:
        """Collective."""
        self._world, self._streams = world, streams
        self.tiers, self.spilling, self._shared = placement.tiers, placement.spilling, placement.shared
        self.ledger, self.disk = Ledger(dict(placement.limits)), None
        if folders:
            self.disk = Disk(folders, streams.device, placement.cpus, placement.staging_bytes)
            free_bytes = world.exchange("the opening of the disk tier", self.disk.volume.free_bytes())
            self.ledger.limits[Tier.DISK] = min(free_bytes[rank] for rank in world.node)
        self._locks_pages = streams.device.type == "cuda"
        self.changes = 0  # Counts the buffers that were made or moved.
        self.unsharded_bytes = 0  # Of frozen weights that stay whole on the device, outside any budget.
        self.first_step_bytes = 0  # What the first steps will add, for which activations must leave room.
        self._toucher = host.PageToucher(placement.cpus, placement.threads)
        self._arenas: dict[tuple[bool, Role], host.Arena] = {}

    @property
    def gathers_weights(self) -> bool:
        return not self.sees_whole(Role.WEIGHTS)

    @property
    def offloads_weights(self) -> bool:
        """Whether any weight has to be fetched."""
        return self.gathers_weights or self.offloaded_weight_bytes > 0

    @property
    def offloads_anything(self) -> bool:
        used = self.ledger.used
        return used[Tier.HOST].total() + used[Tier.DISK].total() > used[Tier.HOST][Role.ACTIVATIONS]

    @property
    def offloaded_weight_bytes(self) -> int:
        return self.ledger.used[Tier.HOST][Role.WEIGHTS] + self.ledger.used[Tier.DISK][Role.WEIGHTS]

    def sees_whole(self, role: Role) -> bool:
        """Whether a buffer is visible to every rank. Between nodes, only weights are worth a copy on each."""
        if self._world.size == 1:
            return True
        is_on_host = self.tiers[role] is Tier.HOST and role not in self.spilling
        return is_on_host and self._shared and (self._world.one_node or role is Role.WEIGHTS)

    def footprint(self, layout: Layout, itemsize: int, role: Role, tier: Tier | None = None) -> int:
        """The bytes that a buffer adds to the ledger. By default in its role's tier, or on the host if it has none."""
        if self.sees_whole(role):
            return layout.whole.numel * itemsize
        on_device = (tier or self.tiers[role]) is Tier.DEVICE
        return layout.shard_numel * itemsize * (1 if on_device else len(self._world.node))

    def require(self, role: Role, needs: Counter[Role]) -> None:
        """Raise unless the tiers of `role` have room for buffers of these footprints. Room on disk is reserved."""
        tier, free = self.tiers[role], self.ledger.free
        on_devices = 0 if tier else free(Tier.DEVICE) * len(self._world.node)
        if self.disk is None or not (tier is Tier.DISK or role in self.spilling):
            self.ledger.require(tier or Tier.HOST, needs, on_devices)
            return
        on_host = min(free(Tier.HOST), sum(needs[each] for each in self.spilling))
        self.ledger.require(Tier.DISK, needs, on_host + on_devices)
        most = needs.total() - on_host  # What the devices will take is known only after the first batch.
        self.disk.volume.reserve((most if most < free(Tier.DISK) / 2 else most - on_devices) // len(self._world.node))

    def tier_for(self, buffer: FlatBuffer, wish: Tier) -> Tier:
        """Choose the first tier with room. If none has any, the one whose ledger explains that best."""
        fixed, spills = self.tiers[buffer.role], buffer.role in self.spilling
        choices = ([fixed] if fixed else [wish, Tier.HOST]) + [Tier.DISK] * spills + [Tier.DEVICE] * (not fixed)
        for tier in choices:
            if self.footprint(buffer.layout, buffer.dtype.itemsize, buffer.role, tier) <= self.ledger.free(tier):
                return tier
        return Tier.DISK if spills else choices[0]

    def place(self, buffer: FlatBuffer, tier: Tier, whole: bool, values: Shard | None = None) -> None:
        """Give `buffer` new memory in `tier`, for the `whole` of it or this rank's shard, with `values` or zeros."""
        layout, dtype = buffer.layout, buffer.dtype
        receipt = self.ledger.charge(tier, buffer.role, self.footprint(layout, dtype.itemsize, buffer.role, tier))
        numel = layout.whole.numel if whole else layout.shard_numel
        with torch.inference_mode(False):  # What is made in inference mode cannot be written outside it.
            if tier is Tier.DEVICE:
                memory: Shard = torch.zeros(numel, dtype=dtype, device=self._streams.device)
            elif tier is Tier.DISK and self.disk is not None:
                memory = self.disk.zeros(numel, dtype)
            else:
                memory = self._host_memory(numel, dtype, buffer.role, shared=whole)
            shard = memory[layout.shard(self._world.rank).slice] if whole else memory
            if values is not None:
                copy(shard, values)
        if tier is Tier.DEVICE:
            self._streams.drain("a worker uses new memory")
        buffer.tier, buffer.receipt, buffer.shard, buffer.whole = tier, receipt, shard, memory if whole else None
        buffer.views = {}
        self.changes += 1

    def for_activations(self, nbytes: int) -> tuple[Tensor, Receipt] | None:
        """Return host memory of this rank's own and its receipt, or None if there is no room."""
        made = (self.ledger.used[tier][role] for tier in Tier for role in (Role.GRADIENTS, Role.MASTERS, Role.STATE))
        is_bound_for_host = self.tiers[Role.STATE] in (None, Tier.HOST) and Role.STATE not in self.spilling
        due_bytes = max(0, self.first_step_bytes - sum(made)) if is_bound_for_host else 0
        footprint = nbytes * len(self._world.node)
        if footprint + due_bytes > min(self.ledger.free(Tier.HOST), machine.free_host_bytes()):
            return None
        return self._map(nbytes, shared=False), self.ledger.charge(Tier.HOST, Role.ACTIVATIONS, footprint)

    def close(self, wait: bool) -> None:
        """End the threads. Buffers can still be moved to the host, into memory that is not page-locked."""
        self._toucher.close()
        if self.disk is not None:
            self.disk.close(wait)
        else:
            self.ledger.limits[Tier.HOST] = sys.maxsize
        self._arenas, self._locks_pages = {}, False

    def _host_memory(self, numel: int, dtype: torch.dtype, role: Role, shared: bool) -> Tensor:
        if (shared, role) not in self._arenas:
            self._arenas[shared, role] = host.Arena(partial(self._map, shared=shared))
        return self._arenas[shared, role].take(numel * dtype.itemsize).view(dtype)

    def _map(self, nbytes: int, shared: bool) -> Tensor:
        memory = self._world.map_shared(nbytes) if shared else host.map_memory(nbytes)
        if self._locks_pages:
            ranks = self._world.node if shared else [self._world.rank]
            self._toucher.touch(memory.tensor_split(len(ranks))[ranks.index(self._world.rank)])
            if shared:  # Each rank's part is to be near its own GPU, and locking would fault in the others' too.
                self._world.exchange("the locking of shared memory")
            host.lock(memory)
        return memory
