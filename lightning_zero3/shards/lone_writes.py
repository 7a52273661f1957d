"""Writes to a weight that not all ranks make at once, as when rank 0 swaps in an average to sample from it.

Note [Lone writes]
Under DDP such a write changes one rank's replica. Here it goes into a copy on the host that this rank alone reads. The
copy ends when the old values are written back, or when all ranks write together. At the next optimizer step the shards
take rank 0's values for any that is left.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_zero3.distributed.world import World
from lightning_zero3.ops.fingerprint import fingerprint
from lightning_zero3.storage import machine
from lightning_zero3.storage.sizes import format_bytes
from lightning_zero3.storage.tiers import HOST, Ledger, Tier


class Weight(Protocol):
    def fetch(self, dtype: torch.dtype, device: torch.device) -> Tensor: ...
    def store_together(self, values: Tensor, are_agreed: bool) -> None: ...


class _Offer(NamedTuple):
    write: tuple[int, int]  # The slot's number, and the values' fingerprint.
    made_alone: frozenset[tuple[int, int]]


class LoneWrites:
    def __init__(self, world: World, ledger: Ledger) -> None:
        self._world, self._ledger = world, ledger
        self.copies: dict[int, Tensor] = {}  # By the slot's number.
        self._fingerprints: dict[int, int] = {}

    def write(self, weight: Weight, number: int, name: str, values: Tensor) -> None:
        """Write with the other ranks if they are about to, and else alone."""
        own = _Offer((number, fingerprint(values)), frozenset(self._fingerprints.items()))
        nbytes = values.nbytes + sum(copy.nbytes for key, copy in self.copies.items() if key != number)
        has_room = nbytes <= self._ledger.free(Tier.HOST) and 2 * values.nbytes < machine.free_host_bytes()
        offers = self._meet(f"a write to {name}", own, has_room)
        if offers is None and not has_room:
            raise MemoryError(
                f"Rank {self._world.rank} writes to {name} alone, and the host has no room for {format_bytes(nbytes)} "
                "of such weights. Make the write on every rank: move it out of `if trainer.is_global_zero`."
            )
        self._drop(number)
        if offers is not None:
            weight.store_together(values, are_agreed=len({offer.write for offer in offers}) == 1)
        elif fingerprint(weight.fetch(values.dtype, HOST)) != own.write[1]:
            self.copies[number], self._fingerprints[number] = values.to(HOST, copy=True), own.write[1]

    @property
    def dtypes(self) -> dict[int, torch.dtype]:
        return {number: copy.dtype for number, copy in self.copies.items()}

    def settle(self, everyones: Sequence[Mapping[int, torch.dtype]], find: Callable[[], Mapping[int, Weight]]) -> None:
        """Give the shards rank 0's values for each weight in any rank's `dtypes`. Collective."""
        dtypes = {number: dtype for theirs in reversed(everyones) for number, dtype in theirs.items()}
        weights = find() if dtypes else {}
        for number in sorted(dtypes.keys() & weights.keys()):
            values = weights[number].fetch(dtypes[number], HOST)
            self._drop(number)
            weights[number].store_together(values, are_agreed=False)

    def _meet(self, what: str, own: _Offer, has_room: bool) -> list[_Offer] | None:
        """Return all ranks' offers if they are for this weight, or None if this rank is to go ahead alone."""
        while offers := self._world.channel.offer(what, own, wake=has_room):
            if all(offer.write[0] == own.write[0] for offer in offers):
                return offers
            # A rank that was only slow catches up, so that the ranks write together again from then on.
            made = frozenset().union(*(offer.made_alone for offer in offers))
            if self._world.rank in ([rank for rank, offer in enumerate(offers) if offer.write in made] or [0]):
                break
        return None

    def _drop(self, number: int) -> None:
        self.copies.pop(number, None)
        self._fingerprints.pop(number, None)
