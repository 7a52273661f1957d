"""Moves placement groups to and from the device. Each rank does so alone, so shared buffers never move."""

from collections.abc import Mapping
from enum import IntEnum, auto
from typing import NamedTuple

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


class Kind(IntEnum):
    """What a part holds, from the most traffic saved by a byte on the device to the least."""

    FROZEN = auto()
    WEIGHT = auto()  # These two are used in every batch, and go apart only when a lone rank's step has several.
    SUMS = auto()
    STATE = auto()  # With whatever does not go apart.


class Part(NamedTuple):
    """Buffers of one placement group that move as one."""

    group: PlacementGroup
    kind: Kind


class Mover:
    def __init__(
        self,
        store: ShardStore,
        cache: DeviceCache,
        accumulators: Accumulators,
        residency: Residency,
        probe: MemoryProbe,
    ) -> None:
        self._store, self._cache, self._accumulators, self._probe = store, cache, accumulators, probe
        self._allocator, self._residency = store.allocator, residency
        self.accumulating = False  # Whether a step has several batches.
        self.needs_window = True  # Unless only state is offloaded, which no batch of such a step touches.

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
    def _goes_apart(self) -> bool:
        return self.accumulating and self._store.world.size == 1

    @property
    def _all_host_room_bytes(self) -> int:
        free_bytes = min(self._allocator.ledger.free(Tier.HOST), machine.free_host_bytes())
        return free_bytes // len(self._store.world.node)

    def arrange(self, room_bytes: int, window_bytes: int, promised: Mapping[PlacementGroup, int]) -> bool:
        """Fill `room_bytes` of the device, counting the `promised` bytes of buffers that are about to be made.

        `window_bytes` are left free if a batch needs them. Returns False if the room turned out not to be there.
        """
        if (state_tier := self._allocator.tiers[Role.STATE]) is not None:
            room_bytes, promised = room_bytes - sum(promised.values()) * (state_tier is Tier.DEVICE), {}
        parts = self._by_merit()
        movable = {part: self._movable(part, buffers) for part, buffers in parts.items()}
        promises = {Part(group, Kind.STATE): nbytes for group, nbytes in promised.items()}
        claims = [self._claim(part, parts[part], movable[part], promises.get(part, 0)) for part in parts]
        tiers = [(buffer.tier, buffer.shard.nbytes) for buffers in movable.values() for buffer in buffers]
        held = {tier: sum(nbytes for where, nbytes in tiers if where is tier) for tier in Tier}
        room_bytes -= self.device_bytes - held[Tier.DEVICE]
        below_bytes = self._lower_room_bytes(self._all_host_room_bytes) + held[Tier.HOST] + held[Tier.DISK]
        below_bytes += self._allocator.ledger.used[Tier.HOST][Role.STAGING]
        kept = list(parts)[: count_kept(claims, room_bytes - window_bytes, below_bytes)]
        self.needs_window = any(part.kind is not Kind.STATE for part in list(parts)[len(kept) :])
        self.needs_window |= not self._goes_apart or any(self._allocator.tiers.values())
        if not self.needs_window:
            kept = list(parts)[: count_kept(claims, room_bytes, below_bytes)]
        growing = [part.group for part in kept if part in promises]
        for group in growing:
            group.tier = Tier.DEVICE

        coming = [buffer for part in kept for buffer in movable.pop(part) if buffer.tier is not Tier.DEVICE][::-1]
        leaving = [buffer for buffers in movable.values() for buffer in buffers if buffer.tier is Tier.DEVICE]
        if promised or sum(buffer.shard.nbytes for buffer in leaving) > self.host_room_bytes:
            self._store.drop_mirrors()
        if coming or leaving or growing:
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
                self.needs_window = True
                return False
        return True

    def give_back(self, nbytes: int) -> bool:
        """Free that much of the device, as far as the host has room. Say whether anything moved."""
        accumulators, freed_bytes = self._accumulators, 0
        if 2 * nbytes > self.host_room_bytes:
            self._store.drop_mirrors()
        host_room = self._lower_room_bytes(self.host_room_bytes)
        if self._store.world.size == 1:
            accumulators.drain()  # With several ranks that could wait for a peer, so busy gradients stay.
        for part, buffers in reversed(self._by_merit().items()):
            for buffer in self._movable(part, buffers):
                if buffer.tier is Tier.DEVICE and (buffer.role is not Role.GRADIENTS or accumulators.is_idle):
                    if freed_bytes + buffer.shard.nbytes > host_room:
                        return freed_bytes > 0
                    self._offload(buffer)
                    self.needs_window |= part.kind is not Kind.STATE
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

    def _by_merit(self) -> dict[Part, list[FlatBuffer]]:
        """Sort the parts by their kind, and else in the order of forward."""
        groups: dict[PlacementGroup, list[FlatBuffer]] = {}
        for buffer in self._store.buffers():
            groups.setdefault(buffer.placement_group, []).append(buffer)
        parts = {Part(group, kind): part for group in groups for kind, part in self._split(groups[group]).items()}
        order = {buffer.placement_group: position for position, buffer in enumerate(self._cache.order(Pass.FORWARD))}

        def merit(part: Part) -> tuple[bool, Kind, int]:
            return part.group not in order, part.kind, order.get(part.group, 0)

        return {part: parts[part] for part in sorted(parts, key=merit)}

    def _split(self, buffers: list[FlatBuffer]) -> dict[Kind, list[FlatBuffer]]:
        """Divide a group's buffers, of which a chunk makes its weight first. The state's part may still be empty."""
        if all(buffer.role is Role.WEIGHTS for buffer in buffers):
            return {Kind.FROZEN: buffers}
        if not self._goes_apart or buffers[0].role is not Role.WEIGHTS:
            return {Kind.STATE: buffers}
        sums = [buffer for buffer in buffers if buffer.role is Role.GRADIENTS]
        return {Kind.WEIGHT: buffers[:1], Kind.SUMS: sums, Kind.STATE: [b for b in buffers[1:] if b not in sums]}

    def _movable(self, part: Part, buffers: list[FlatBuffer]) -> list[FlatBuffer]:
        tiers = self._allocator.tiers
        if tiers[Role.STATE] in (Tier.HOST, Tier.DISK) and part.kind is Kind.STATE:
            return []  # The CPU would have to fetch the weights that it updates. They are cached instead.
        return [buffer for buffer in buffers if tiers[buffer.role] is None and not self._residency.is_pinned(buffer)]

    def _claim(self, part: Part, buffers: list[FlatBuffer], movable: list[FlatBuffer], promised_bytes: int) -> Claim:
        nbytes = sum(buffer.shard.nbytes for buffer in movable) + promised_bytes
        is_worth_caching = part.kind <= Kind.WEIGHT or (self.accumulating and not self._goes_apart)
        if not is_worth_caching or (weight := buffers[0]).role is not Role.WEIGHTS:
            return Claim(nbytes)
        if weight in movable and weight.whole is not None:
            return Claim(nbytes, 0, weight.nbytes)
        cached = 0 if weight.is_resident else weight.nbytes
        return Claim(nbytes, cached, cached)
