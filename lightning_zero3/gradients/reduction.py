"""Averages gradients over the ranks while backward runs, a bucket of chunks at a time.

Before backward the ranks agree on an order of buckets. A bucket is reduced when its turn has come and the
gradients that this rank expects for it are here. One that comes early waits; one that comes late, twice or
unexpectedly joins a final pass. A wrong expectation therefore costs time and nothing else.

A 16-bit gradient crosses in 16 bits, and its owner adds the ranks' parts in fp32. One that is wider, because it came
twice, is left to the final pass, which is in fp32.

Where backward may hold collectives of the program's, the ranks meet before each launch: see Note [Launch order].
Backward never waits long for a peer, which may be sitting in such a collective. It keeps its gradients instead, and
spills them to the host when they fill their share of the device.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, takewhile
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.distributed.launches import launched_by_program
from lightning_zero3.distributed.transport import CHUNKS_PER_BUCKET
from lightning_zero3.gradients.accumulators import Accumulators
from lightning_zero3.ops.master import master_dtype
from lightning_zero3.shards.chunk import Chunk, Slot
from lightning_zero3.storage.tiers import HOST

T = TypeVar("T")

_PATIENCE_S = 2.0
_BUCKETS_IN_TRANSIT = 2


class Terms(NamedTuple):
    """What a rank proposes for one backward pass, and what the ranks agree on."""

    order: list[int]  # Of the chunks, by their indices.
    bucket_bytes: int
    defers: bool  # Nothing is reduced: each rank adds to its local sums.
    has_local_sums: bool  # They cross in the dtype in which they were summed.
    meets_first: bool  # The ranks meet before each launch.


class Reducer:
    def __init__(self, accumulators: Accumulators) -> None:
        self._accumulators = accumulators
        self._idle: set[int] = set()  # Slots that could have had a gradient here last time, but had none.
        self._habit: dict[int, int] = {}  # When each chunk's last gradient came.
        # A backward is expected to launch none of the program's collectives if none ever has, and an earlier one came
        # after as many of them as this one does.
        self._launched, self._lead_up, self._has_launched_in_backward = launched_by_program(), 0, False
        self._quiet_lead_ups: set[int] = set()

    def begin(
        self, slots: Mapping[Chunk, list[Slot]], trainable: list[Slot], may_defer: bool, has_local_sums: bool
    ) -> "BackwardReduction | None":
        """Agree on the terms of one backward pass. Returns None if all ranks defer. Collective."""
        expected: dict[Chunk, set[Slot]] = {}
        for slot in trainable:
            if slot.number not in self._idle:
                expected.setdefault(slot.chunk, set()).add(slot)
        order = sorted((chunk.index for chunk in expected), key=lambda index: (self._habit.get(index, 0), -index))
        earlier, self._launched = self._launched, launched_by_program()
        self._lead_up = self._launched - earlier
        meets_first = self._has_launched_in_backward or self._lead_up not in self._quiet_lead_ups
        bucket_bytes = self._accumulators.transit_limit_bytes // (2 * _BUCKETS_IN_TRANSIT)  # Out, and in.
        own = Terms(order, bucket_bytes, may_defer, has_local_sums, meets_first)
        # Gradient buffers are overwritten from here on, so no rank may still be reading them.
        everyones = self._accumulators.store.begin_change("the start of backward", own)
        orders, sizes, defers, local, meets = zip(*everyones, strict=True)
        terms = Terms(list(dict.fromkeys(chain(*orders))), min(sizes), all(defers), any(local), any(meets))
        return None if terms.defers else BackwardReduction(self._accumulators, slots, terms, expected, trainable)

    def learn(self, finished: "BackwardReduction") -> None:
        self._idle.update(slot.number for slot in finished.trainable)
        self._idle.difference_update(slot.number for slot in finished.arrived)
        self._habit.update((slot.chunk.index, moment) for moment, slot in enumerate(finished.arrived))
        self._has_launched_in_backward |= launched_by_program() != self._launched
        self._quiet_lead_ups.add(self._lead_up)


class BackwardReduction:
    """The reduction of one backward pass."""

    def __init__(
        self,
        accumulators: Accumulators,
        slots: Mapping[Chunk, list[Slot]],
        terms: Terms,
        expected: dict[Chunk, set[Slot]],
        trainable: list[Slot],
    ) -> None:
        self._store, self._accumulators, self._slots, self._terms = accumulators.store, accumulators, slots, terms
        chunks = {chunk.index: chunk for chunk in slots}
        order = [chunks[index] for index in terms.order]
        self._queue, self._missing = deque(self._buckets(order, is_final=False)), expected
        self._waiting: dict[Chunk, dict[Slot, Tensor]] = {}
        self._waiting_bytes = 0  # On the device.
        self._patience_s = _PATIENCE_S
        self.trainable = trainable
        self.arrived: dict[Slot, None] = {}  # In order of arrival.
        self.had_gradient = set(accumulators.sums)
        self._prepare(order)

    def offer(self, slot: Slot, gradient: Tensor) -> None:
        self.arrived[slot] = None
        self._missing.get(slot.chunk, set()).discard(slot)
        if (earlier := self._take(slot)) is not None:
            gradient = earlier.to(gradient.device, master_dtype(gradient.dtype)).add_(gradient)
        self._keep(slot, gradient)

        ready = len(list(takewhile(lambda bucket: not any(map(self._missing.get, bucket)), self._queue)))
        if not self._terms.meets_first:
            self._reduce_unless_held_up(ready)
        elif ready:
            self._reduce_in_step(ready)
        if self._waiting_bytes > self._accumulators.transit_limit_bytes and slot in self._waiting.get(slot.chunk, ()):
            self._take(slot)
            self._keep(slot, gradient.to(HOST))

    def finish(self, message: T) -> Sequence[T]:
        """Reduce what is left. Afterwards every rank's shards hold the sums, and all agree on who has one.

        Returns each rank's `message`, which is not our business: sending it here saves an exchange.
        """
        if self._terms.meets_first:
            while self._queue and self._reduce_in_step(len(self._queue)):
                pass
            if self._queue:
                self._store.world.exchange("the reductions that backward has left")
        self._reduce_all(self._queue, is_final=False)
        left = [chunk.index for chunk, gradients in self._waiting.items() if gradients]
        own = left, {slot.number for slot in self.arrived}, message
        late, arrived, messages = zip(*self._store.world.exchange("the end of backward", own), strict=True)
        if late_indices := set(chain(*late)):
            chunks = [chunk for chunk in self._slots if chunk.index in late_indices]
            self._prepare(chunks)
            self._reduce_all(self._buckets(chunks, is_final=True), is_final=True)
            self._store.world.exchange("the end of backward's final pass")
        anywhere = set(chain(*arrived))
        for slot in list(self._accumulators.sums):
            if slot.number not in anywhere and slot not in self.had_gradient:
                self._accumulators.clear(slot)  # It only got the zeros that fill a chunk.
        return messages

    def _prepare(self, chunks: list[Chunk]) -> None:
        """Do now whatever is collective: in mid-backward the ranks are not in step."""
        for chunk in chunks:
            self._accumulators.reserve(chunk, self._accumulators.sum_dtype(chunk))
            for slot in self._slots[chunk]:
                if slot in self._accumulators.sums and self._accumulators.sums[slot].is_pending:
                    self._accumulators.settle(slot)

    def _buckets(self, chunks: Iterable[Chunk], is_final: bool) -> Iterator[list[Chunk]]:
        bucket: list[Chunk] = []
        for chunk in chunks:
            nbytes = sum(each.layout.whole.numel for each in [*bucket, chunk]) * self._dtype(chunk, is_final).itemsize
            is_full = len(bucket) == CHUNKS_PER_BUCKET or nbytes > self._terms.bucket_bytes
            if bucket and (is_full or chunk.dtype != bucket[0].dtype):
                yield bucket
                bucket = []
            bucket.append(chunk)
        if bucket:
            yield bucket

    def _dtype(self, chunk: Chunk, is_final: bool) -> torch.dtype:
        """The dtype in which a chunk's gradients cross."""
        if is_final:
            return master_dtype(chunk.dtype)
        return self._accumulators.sum_dtype(chunk) if self._terms.has_local_sums else chunk.dtype

    def _reduce_unless_held_up(self, count: int) -> None:
        for _ in range(count):
            if not self._accumulators.make_room(self._patience_s):
                self._patience_s = 0
                return
            self._reduce(self._queue.popleft(), is_final=False)

    def _reduce_in_step(self, ready: int) -> bool:
        """Reduce the buckets that are ready on every rank, if all have come here. Say whether they have."""
        offers = self._store.world.channel.offer("a reduction of gradients", ready, wake=True, in_step=True)
        for _ in range(min(offers or [0])):
            self._accumulators.make_room()
            self._reduce(self._queue.popleft(), is_final=False)
        return offers is not None

    def _reduce_all(self, buckets: Iterable[list[Chunk]], is_final: bool) -> None:
        for bucket in buckets:
            self._accumulators.make_room()
            self._reduce(bucket, is_final)
        self._accumulators.drain()

    def _reduce(self, bucket: list[Chunk], is_final: bool) -> None:
        store, lengths = self._store, [chunk.layout.shard_numel for chunk in bucket]
        rows = [self._pack(chunk, self._dtype(chunk, is_final)).view(store.world.size, -1) for chunk in bucket]
        values = (rows.pop() if len(rows) == 1 else torch.cat(rows, dim=1)).view(-1)  # A row for each rank.
        del rows
        sums = store.streams.scratch(sum(lengths), master_dtype(bucket[0].dtype))
        with torch_private.profiler_range(f"zero3::reduce {bucket[0].name}"):
            arrival: Callable[[], object] = store.transport.start_sum(values, sums)
        nbytes = len(values) * sums.itemsize + sums.nbytes  # 16-bit values have the ranks' parts beside them.
        for chunk, shard in zip(bucket, sums.split(lengths), strict=True):
            pieces = [(slot, shard[chunk.weight.piece(slot.span)[0].slice]) for slot in self._slots[chunk]]
            self._accumulators.add_later(pieces, 1 / store.world.size, nbytes // len(bucket), arrival)
            arrival = _nothing  # The worker takes its jobs in order.

    def _pack(self, chunk: Chunk, dtype: torch.dtype) -> Tensor:
        """Take the chunk's gradients that `dtype` holds exactly. The others are zeros."""
        flat = self._store.streams.scratch(chunk.layout.whole.numel, dtype).zero_()
        for slot, gradient in list(self._waiting.get(chunk, {}).items()):
            if dtype in (master_dtype(chunk.dtype), gradient.dtype):
                flat[slot.span.slice].copy_(gradient)
                self._take(slot)
        return flat

    def _keep(self, slot: Slot, gradient: Tensor) -> None:
        self._waiting.setdefault(slot.chunk, {})[slot] = gradient
        self._waiting_bytes += self._device_bytes(gradient)

    def _take(self, slot: Slot) -> Tensor | None:
        gradient = self._waiting.get(slot.chunk, {}).pop(slot, None)
        if gradient is not None:
            self._waiting_bytes -= self._device_bytes(gradient)
        return gradient

    def _device_bytes(self, gradient: Tensor) -> int:
        return gradient.nbytes if gradient.device == self._store.device else 0


def _nothing() -> None:
    pass
