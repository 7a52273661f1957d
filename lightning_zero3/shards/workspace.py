"""Whole copies of the tensors that an optimizer's own step uses, so that each is fetched once and stored once.

Every rank runs the whole step, and so writes the same tensors in the same order. Only writes count towards the moment
at which the copies are stored, which is collective: a rank may read more than the others.
"""

import hashlib
import threading
import warnings
from collections.abc import Callable, Container, Hashable
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.distributed.world import World
from lightning_zero3.storage.streams import Streams


class Stored(Protocol):
    """Values in the shards."""

    name: str

    @property
    def key(self) -> Hashable: ...
    def store_alone(self, values: Tensor) -> None: ...
    def store_together(self, values: Tensor, are_agreed: bool) -> None: ...


class Workspace:
    def __init__(self, world: World, streams: Streams, one_job: Callable[[], AbstractContextManager[None]]) -> None:
        """Writes to the shards within `one_job` are carried out together, at its end."""
        self._world, self._streams, self._one_job = world, streams, one_job
        self._read: dict[Hashable, Tensor] = {}  # Oldest first. They may be a cache's memory.
        self._written: dict[Hashable, tuple[Stored, Tensor]] = {}
        self._lent: dict[Hashable, Tensor] = {}  # Copies that their lender stores. See optim/lending.py.
        self._end_loan: Callable[[], None] | None = None
        self._read_bytes = self._written_bytes = self._lent_bytes = self._limit_bytes = 0
        self._thread: int | None = None  # The one that runs the step.
        self.unaliased: Container[Hashable] = ()  # Resident weights whose memory no ordinary tensor shows meanwhile.

    @property
    def is_open(self) -> bool:
        return self._thread is not None and (self._thread == threading.get_ident() or torch_private.in_backward())

    @property
    def nbytes(self) -> int:
        return self._read_bytes + self._written_bytes + self._lent_bytes

    def open(self, limit_bytes: int, unaliased: Container[Hashable]) -> None:
        """Collective."""
        self.unaliased = unaliased
        self._limit_bytes = min(self._world.exchange("the optimizer's own step", limit_bytes))
        self._thread = threading.get_ident()

    def close(self) -> None:
        """Store what has been written, if it is open. Collective."""
        if self.is_open:
            end_loan, self._end_loan = self._end_loan, None
            try:
                if end_loan is not None:
                    end_loan()
            finally:
                self._thread, self._lent, self._lent_bytes = None, {}, 0
                self._store()

    def abandon(self) -> None:
        """Close after an error. Several ranks lose what they have written, since the others may not come."""
        loses_writes = self._world.size > 1 and bool(self._written)
        if self._world.size > 1:
            self._thread, self._written, self._written_bytes = None, {}, 0
        self.close()
        self.release()
        if loses_writes:
            warnings.warn("The optimizer's step raised, so its latest writes to shards are dropped.", stacklevel=1)

    def release(self) -> None:
        """Free the copies that were only read."""
        self._read, self._read_bytes = {}, 0

    def forget(self, key: Hashable) -> None:
        if (values := self._read.pop(key, None)) is not None:
            self._read_bytes -= values.nbytes
        if (entry := self._written.pop(key, None)) is not None:
            self._written_bytes -= entry[1].nbytes
        if (values := self._lent.pop(key, None)) is not None:
            self._lent_bytes -= values.nbytes

    def written(self, key: Hashable) -> Tensor | None:
        entry = self._written.get(key) if self._written else None
        return entry[1] if entry else self._lent.get(key) if self._lent else None

    def read(self, key: Hashable, fetch: Callable[[], Tensor]) -> Tensor:
        if (values := self._read.get(key)) is None:
            values = self._read[key] = fetch()
            self._read_bytes += values.nbytes
            self._make_room()
        return values

    def has_room(self, nbytes: int) -> bool:
        return self._written_bytes + self._lent_bytes + nbytes <= self._limit_bytes

    def can_lend(self, nbytes: int) -> bool:
        """Half of the room stays for other copies, and for what operators on whole lists of tensors make."""
        return self.has_room(2 * nbytes)

    def has_lent(self, key: Hashable) -> bool:
        return key in self._lent

    def begin_loan(self, end: Callable[[], None]) -> None:
        """`end` is called when the workspace closes."""
        self._end_loan = end

    def lend(self, key: Hashable, values: Tensor) -> None:
        """Make reads and writes go to `values`, until they are forgotten."""
        self._lent[key] = values
        self._lent_bytes += values.nbytes

    def keep(self, stored: Stored, values: Tensor) -> None:
        """Take `values`, which from now on are written in place."""
        self.forget(stored.key)
        self._written[stored.key] = stored, values
        self._written_bytes += values.nbytes
        self._make_room()

    def store_if_crowded(self) -> None:
        """Call between operators. Collective."""
        if 4 * self._written_bytes > 3 * (self._limit_bytes - self._lent_bytes):
            self._store()

    def _make_room(self) -> None:
        while self._read and self.nbytes > self._limit_bytes:
            self.forget(next(iter(self._read)))

    def _store(self) -> None:
        self.release()
        entries, what = list(self._written.values()), "the end of the optimizer's own step"
        own = self._digest()
        self._streams.drain(what)  # Even with nothing to store: a stream of the step's own may still read freed copies.
        everyones = self._world.exchange(what, own)
        try:
            if all(theirs == own for theirs in everyones):
                with self._one_job():
                    for stored, values in entries:
                        stored.store_together(values, are_agreed=True)
            else:  # Each write finds out for itself how the ranks differ.
                for stored, values in entries:
                    self.forget(stored.key)
                    stored.store_alone(values)
        finally:
            self._written, self._written_bytes = {}, 0

    def _digest(self) -> bytes:
        """Sums are far quicker than fingerprints. If they miss a difference, each shard takes its own rank's values."""
        if self._world.size == 1 or not self._written:
            return b""
        names, tensors = zip(*((stored.name, values) for stored, values in self._written.values()), strict=True)
        sums = [each.view(torch.int32 if each.itemsize >= 4 else torch.int8).sum(dtype=torch.int32) for each in tensors]
        return hashlib.sha256(repr((names, torch.stack(sums).tolist())).encode()).digest()
