"""Moves placement groups to and from the device. Each rank does so alone, so shared buffers never move."""

from collections.abc import Mapping

import torch

from lightning_zero3.gradients.accumulators import Accumulators
from lightning_zero3.model.residency import Residency
from lightning_zero3.planning.plan import Claim, count_kept
from lightning_zero3.shards.cache import DeviceCache, Pass
from lightning_zero3.shards.flat_buffer import FlatBuffer, PlacementGroup
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage import machine
from lightning_zero3.storage.memory_probe import MemoryProbe
from lightning_zero3.storage.tiers import Role, Tier

_HOST_MARGIN = 0.03  # Of the host's budget, for the rest of the process to grow into.


class Mover:
    def __init__(
        self, store: ShardStore, cache: DeviceCache, accumulators: Accumulators, residency: Residency, probe: MemoryProbe
    ) -> None:
        self._store, self._cache, self._accumulators, self._probe = store, cache, accumulators, probe
        self._allocator, self._residency = store.allocator, residency

    @property
    def device_bytes(self) -> int:
        """Of all buffers on the device, whether or not they can move."""
        return self._allocator.ledger.used[Tier.DEVICE].total()

    @property
    def host_room_bytes(self) -> int:
        """What this rank may still move to the host."""
        margin = _HOST_MARGIN * self._allocator.ledger.limits[Tier.HOST] / len(self._store.world.node)
        return self._all_host_room_bytes - int(margin)

    @property
    def _all_host_room_bytes(self) -> int:
        free_bytes = min(self._allocator.ledger.free(Tier.HOST), machine.free_host_bytes())
        return free_bytes // len(self._store.world.node)

    def arrange(self, room_bytes: int, promised: Mapping[PlacementGroup, int], accumulating: bool) -> bool:
        """Fill `room_bytes` of the device, counting the `promised` bytes of buffers that are about to be made.

        Returns False if the room turned out not to be there.
        """
        if (state_tier := self._allocator.tiers[Role.STATE]) is not None:
            room_bytes, promised = room_bytes - sum(promised.values()) * (state_tier is Tier.DEVICE), {}
        groups = self._by_merit()
        movable = {group: self._movable(buffers) for group, buffers in groups.items()}
        claims = [self._claim(groups[b], movable[b], promised.get(b, 0), accumulating) for b in groups]
        buffers = [buffer for buffers in movable.values() for buffer in buffers]
        held = {tier: sum(each.shard.nbytes for each in buffers if each.tier is tier) for tier in Tier}
        room_bytes -= self.device_bytes - held[Tier.DEVICE]
        below_bytes = self._lower_room_bytes(self._all_host_room_bytes) + held[Tier.HOST] + held[Tier.DISK]
        kept = set(list(groups)[: count_kept(claims, room_bytes, below_bytes)])
        for group in kept & promised.keys():
            group.tier = Tier.DEVICE

        coming = [
            buffer for buffer in reversed(buffers) if buffer.placement_group in kept and buffer.tier is not Tier.DEVICE
        ]
        leaving = [buffer for buffer in buffers if buffer.placement_group not in kept and buffer.tier is Tier.DEVICE]
        if coming or leaving or kept & promised.keys():
            self._accumulators.drain()
            self._cache.shrink(0)
            self._probe.release_unused()
        while coming or leaving:  # Both tiers may be nearly full, and then each move makes room for the next.
            if leaving and (
                not coming or leaving[-1].shard.nbytes <= self._lower_room_bytes(self._all_host_room_bytes)
            ):
                self._offload(leaving.pop())
                continue
            try:
                self._store.move(coming.pop(), Tier.DEVICE)
            except torch.OutOfMemoryError:
                return False
        return True

    def give_back(self, nbytes: int) -> bool:
        """Free that much of the device, as far as the host has room. Say whether anything moved."""
        accumulators, freed_bytes = self._accumulators, 0
        host_room = self._lower_room_bytes(self.host_room_bytes)
        if self._store.world.size == 1:
            accumulators.drain()  # With several ranks that could wait for a peer, so busy gradients stay.
        for buffers in reversed(self._by_merit().values()):
            for buffer in self._movable(buffers):
                if buffer.tier is Tier.DEVICE and (buffer.role is not Role.GRADIENTS or accumulators.is_idle):
                    if freed_bytes + buffer.shard.nbytes > host_room:
                        return freed_bytes > 0
                    self._offload(buffer)
                    freed_bytes += buffer.shard.nbytes
            if freed_bytes >= nbytes:
                break
        return freed_bytes > 0

    def _offload(self, buffer: FlatBuffer) -> None:
        self._residency.release(buffer)
        spills = buffer.role in self._allocator.spilling and buffer.shard.nbytes > self.host_room_bytes
        self._store.move(buffer, Tier.DISK if spills else Tier.HOST)

    def _lower_room_bytes(self, host_bytes: int) -> int:
        on_disk = (
            self._allocator.ledger.free(Tier.DISK) // len(self._store.world.node) if self._allocator.spilling else 0
        )
        return max(host_bytes, 0) + on_disk

    def _by_merit(self) -> dict[PlacementGroup, list[FlatBuffer]]:
        """Sort the groups in the order of forward, with the frozen ones, which are cheapest, first."""
        groups: dict[PlacementGroup, list[FlatBuffer]] = {}
        for buffer in self._store.buffers():
            groups.setdefault(buffer.placement_group, []).append(buffer)
        order = {buffer.placement_group: position for position, buffer in enumerate(self._cache.order(Pass.FORWARD))}

        def merit(group: PlacementGroup) -> tuple[bool, bool, int]:
            return group not in order, _is_trained(groups[group]), order.get(group, 0)

        return {group: groups[group] for group in sorted(groups, key=merit)}

    def _movable(self, buffers: list[FlatBuffer]) -> list[FlatBuffer]:
        tiers = self._allocator.tiers
        if tiers[Role.STATE] in (Tier.HOST, Tier.DISK) and _is_trained(buffers):
            return []  # The CPU would have to fetch the weights that it updates. They are cached instead.
        return [buffer for buffer in buffers if tiers[buffer.role] is None and not self._residency.is_pinned(buffer)]

    def _claim(
        self, buffers: list[FlatBuffer], movable: list[FlatBuffer], promised_bytes: int, accumulating: bool
    ) -> Claim:
        nbytes = sum(buffer.shard.nbytes for buffer in movable) + promised_bytes
        weight = buffers[0]  # A chunk makes it first.
        if weight.role is not Role.WEIGHTS or (_is_trained(buffers) and not accumulating):
            return Claim(nbytes)
        if weight in movable and weight.whole is not None:
            return Claim(nbytes, 0, weight.nbytes)
        cached = 0 if weight.is_resident else weight.nbytes
        return Claim(nbytes, cached, cached)


def _is_trained(buffers: list[FlatBuffer]) -> bool:
    return any(buffer.role is not Role.WEIGHTS for buffer in buffers)
