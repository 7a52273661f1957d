"""Moves bundles to and from the device. Each rank does so alone: only planes that no other maps can move."""

from collections.abc import Mapping

import torch

from lightning_zero3.partition.cache import Pass
from lightning_zero3.partition.partitioner import Partitioner
from lightning_zero3.partition.plane import Bundle, Plane
from lightning_zero3.planning.plan import Claim, count_kept
from lightning_zero3.storage import machine
from lightning_zero3.storage.gauge import Gauge
from lightning_zero3.storage.tiers import Role, Tier

_HOST_MARGIN = 0.03  # Of the host's budget, for the rest of the process to grow into.


class Mover:
    def __init__(self, partitioner: Partitioner, gauge: Gauge) -> None:
        self._partitioner, self._store, self._gauge = partitioner, partitioner.store, gauge

    @property
    def device_bytes(self) -> int:
        """Of all planes on the device, whether or not they can move."""
        return self._store.ledger.used[Tier.DEVICE].total()

    @property
    def host_room_bytes(self) -> int:
        """What this rank may still move to the host, where spares would make way."""
        margin = _HOST_MARGIN * self._store.ledger.limits[Tier.HOST] / len(self._store.team.node)
        return self._all_host_room_bytes - int(margin)

    @property
    def _all_host_room_bytes(self) -> int:
        free_bytes = min(self._store.ledger.free(Tier.HOST), machine.free_host_bytes())
        return free_bytes // len(self._store.team.node) + self.spare_bytes

    @property
    def spare_bytes(self) -> int:
        return self._store.ledger.used[Tier.HOST][Role.SPARE] // len(self._store.team.node)

    def arrange(self, room_bytes: int, promised: Mapping[Bundle, int], accumulating: bool) -> bool:
        """Fill `room_bytes` of the device, counting the `promised` bytes of planes that are about to be made.

        False if the room turned out not to be there.
        """
        if (state_tier := self._store.tiers[Role.STATE]) is not None:
            room_bytes, promised = room_bytes - sum(promised.values()) * (state_tier is Tier.DEVICE), {}
        bundles = self._by_merit()
        movable = {bundle: self._movable(planes) for bundle, planes in bundles.items()}
        claims = [self._claim(bundles[b], movable[b], promised.get(b, 0), accumulating) for b in bundles]
        held = {tier: sum(p.shard.nbytes for ps in movable.values() for p in ps if p.tier is tier) for tier in Tier}
        room_bytes -= self.device_bytes - held[Tier.DEVICE]
        below_bytes = self._lower_room_bytes(self._all_host_room_bytes) + held[Tier.HOST] + held[Tier.DISK]
        kept = set(list(bundles)[: count_kept(claims, room_bytes, below_bytes)])
        for bundle in kept & promised.keys():
            bundle.tier = Tier.DEVICE

        planes = [plane for planes in movable.values() for plane in planes]
        coming = [plane for plane in reversed(planes) if plane.bundle in kept and plane.tier is not Tier.DEVICE]
        leaving = [plane for plane in planes if plane.bundle not in kept and plane.tier is Tier.DEVICE]
        if coming or leaving or kept & promised.keys():
            self._partitioner.accumulators.drain()
            self._partitioner.cache.shrink(0)
            self._gauge.release_unused()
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
        accumulators, freed_bytes = self._partitioner.accumulators, 0
        host_room = self._lower_room_bytes(self.host_room_bytes)
        if self._store.team.size == 1:
            accumulators.drain()  # With several ranks that could wait for a peer, so busy gradients stay.
        for planes in reversed(self._by_merit().values()):
            for plane in self._movable(planes):
                if plane.tier is Tier.DEVICE and (plane.role is not Role.GRADIENTS or accumulators.is_idle):
                    if freed_bytes + plane.shard.nbytes > host_room:
                        return freed_bytes > 0
                    self._offload(plane)
                    freed_bytes += plane.shard.nbytes
            if freed_bytes >= nbytes:
                break
        return freed_bytes > 0

    def _offload(self, plane: Plane) -> None:
        if self.spare_bytes and plane.shard.nbytes > self.host_room_bytes - self.spare_bytes:
            self._store.drop_spares()
        spills = plane.role in self._store.spilling and plane.shard.nbytes > self.host_room_bytes
        self._store.move(plane, Tier.DISK if spills else Tier.HOST)

    def _lower_room_bytes(self, host_bytes: int) -> int:
        on_disk = self._store.ledger.free(Tier.DISK) // len(self._store.team.node) if self._store.spilling else 0
        return max(host_bytes, 0) + on_disk

    def _by_merit(self) -> dict[Bundle, list[Plane]]:
        """Frozen chunks, which are cheapest; then in the order in which the next forward pass needs them."""
        bundles: dict[Bundle, list[Plane]] = {}
        for plane in self._store.planes():
            bundles.setdefault(plane.bundle, []).append(plane)
        order = {plane.bundle: position for position, plane in enumerate(self._partitioner.cache.order(Pass.FORWARD))}

        def merit(bundle: Bundle) -> tuple[bool, bool, int]:
            return bundle not in order, _is_trained(bundles[bundle]), order.get(bundle, 0)

        return {bundle: bundles[bundle] for bundle in sorted(bundles, key=merit)}

    def _movable(self, planes: list[Plane]) -> list[Plane]:
        tiers = self._store.tiers
        if tiers[Role.STATE] in (Tier.HOST, Tier.DISK) and _is_trained(planes):
            return []  # The CPU would have to fetch the weights that it updates. They are cached instead.
        return [plane for plane in planes if tiers[plane.role] is None]

    def _claim(self, planes: list[Plane], movable: list[Plane], promised_bytes: int, accumulating: bool) -> Claim:
        nbytes = sum(plane.shard.nbytes for plane in movable) + promised_bytes
        weight = planes[0]  # A chunk makes it first.
        if weight.role is not Role.WEIGHTS or (_is_trained(planes) and not accumulating):
            return Claim(nbytes)
        if weight in movable and weight.whole is not None:
            return Claim(nbytes, 0, weight.nbytes)
        cached = 0 if weight.is_resident else weight.nbytes
        return Claim(nbytes, cached, cached)


def _is_trained(planes: list[Plane]) -> bool:
    return any(plane.role is not Role.WEIGHTS for plane in planes)
