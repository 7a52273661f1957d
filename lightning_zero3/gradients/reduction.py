"""Averages gradients over the ranks while backward runs, a chunk at a time.

Before backward the ranks agree on an order of chunks. A chunk is reduced when its turn has come and the
gradients that this rank expects for it are here. One that comes early waits; one that comes late, twice or
unexpectedly joins a final pass. A wrong expectation therefore costs time and nothing else.

A 16-bit gradient crosses in 16 bits, by an all-to-all, and its owner adds the ranks' parts in fp32. One that is wider,
because it came twice, is left to the final pass, which is in fp32.

Backward never waits long for a peer, which may be sitting in a collective of the user's that this rank has yet to
reach. It keeps its gradients instead, and spills them to the host when they fill their share of the device.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.gradients.accumulators import Accumulators
from lightning_zero3.ops.master import master_dtype
from lightning_zero3.shards.chunk import Chunk, Slot
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage.tiers import HOST

T = TypeVar("T")

_PATIENCE_S = 2.0

# torch 2.13 renames it and deprecates the old name.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Reducer:
    def __init__(self, store: ShardStore, accumulators: Accumulators) -> None:
        self._store, self._accumulators = store, accumulators
        self._group = store.world.group("reduce")
        self._idle: set[int] = set()  # Slots that could have had a gradient here last time, but had none.
        self._habit: dict[int, int] = {}  # When each chunk's last gradient came.

    def begin(self, slots: Mapping[Chunk, list[Slot]], trainable: Iterable[Slot]) -> "BackwardReduction":
        """Agree on the order for one backward pass. Collective."""
        trainable = list(trainable)
        expected: dict[Chunk, set[Slot]] = {}
        for slot in trainable:
            if slot.number not in self._idle:
                expected.setdefault(slot.chunk, set()).add(slot)
        own = sorted((chunk.index for chunk in expected), key=lambda index: (self._habit.get(index, 0), -index))
        # Gradient buffers are overwritten from here on, so no rank may still be reading them.
        orders = self._store.begin_change("the start of backward", own)
        chunks = {chunk.index: chunk for chunk in slots}
        order = [chunks[index] for index in dict.fromkeys(chain(*orders))]
        return BackwardReduction(self._store, self._accumulators, self._group, slots, order, expected, trainable)

    def learn(self, finished: "BackwardReduction") -> None:
        self._idle.update(slot.number for slot in finished.trainable)
        self._idle.difference_update(slot.number for slot in finished.arrived)
        self._habit.update((slot.chunk.index, moment) for moment, slot in enumerate(finished.arrived))


class BackwardReduction:
    """The reduction of one backward pass."""

    def __init__(
        self,
        store: ShardStore,
        accumulators: Accumulators,
        group: dist.ProcessGroup,
        slots: Mapping[Chunk, list[Slot]],
        order: list[Chunk],
        expected: dict[Chunk, set[Slot]],
        trainable: list[Slot],
    ) -> None:
        self._store, self._accumulators, self._group, self._slots = store, accumulators, group, slots
        self._queue, self._missing = deque(order), expected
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

        while self._queue and not self._missing.get(self._queue[0]):
            if not self._accumulators.make_room(self._patience_s):
                self._patience_s = 0
                break
            self._reduce(self._queue.popleft(), is_final=False)
        if self._waiting_bytes > self._accumulators.transit_limit_bytes and slot in self._waiting.get(slot.chunk, ()):
            self._take(slot)
            self._keep(slot, gradient.to(HOST))

    def finish(self, message: T) -> Sequence[T]:
        """Reduce what is left. Afterwards every rank's shards hold the sums, and all agree on who has one.

        Returns each rank's `message`, which is not our business: sending it here saves an exchange.
        """
        self._reduce_all(self._queue, is_final=False)
        left = [chunk.index for chunk, gradients in self._waiting.items() if gradients]
        own = left, {slot.number for slot in self.arrived}, message
        late, arrived, messages = zip(*self._store.world.exchange("the end of backward", own), strict=True)
        if late_indices := set(chain(*late)):
            chunks = [chunk for chunk in self._slots if chunk.index in late_indices]
            self._prepare(chunks)
            self._reduce_all(chunks, is_final=True)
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

    def _reduce_all(self, chunks: Iterable[Chunk], is_final: bool) -> None:
        for chunk in chunks:
            self._accumulators.make_room()
            self._reduce(chunk, is_final)
        self._accumulators.drain()

    def _reduce(self, chunk: Chunk, is_final: bool) -> None:
        streams, sum_dtype = self._store.streams, master_dtype(chunk.dtype)
        bucket = streams.scratch(chunk.layout.whole.numel, sum_dtype if is_final else chunk.dtype).zero_()
        for slot, gradient in list(self._waiting.get(chunk, {}).items()):
            if bucket.dtype in (sum_dtype, gradient.dtype):
                bucket[slot.span.slice].copy_(gradient)
                self._take(slot)
        shard = streams.scratch(chunk.layout.shard_numel, sum_dtype)
        with torch_private.profiler_range(f"zero3::reduce {chunk.name}"):
            arrival = self._start_sum(bucket, shard)
        pieces = [(slot, shard[chunk.weight.piece(slot.span)[0].slice]) for slot in self._slots[chunk]]
        nbytes = len(bucket) * sum_dtype.itemsize + shard.nbytes  # A 16-bit bucket has the ranks' parts beside it.
        self._accumulators.add_later(pieces, 1 / self._store.world.size, nbytes, arrival)

    def _start_sum(self, bucket: Tensor, shard: Tensor) -> Callable[[], object]:
        """Start to sum the ranks' buckets, and return a function after which `shard` has this rank's share.

        That function holds the tensors: NCCL lets go of them when `wait` is called, not when it is done.
        """
        if bucket.dtype == shard.dtype:
            real = shard.view(shard.dtype.to_real()), bucket.view(shard.dtype.to_real())
            work = _reduce_scatter(*real, group=self._group, async_op=True)
            return lambda: (work.wait(), real)
        parts = self._store.streams.scratch(len(bucket), bucket.dtype).view(-1, len(shard))
        raw = parts.view(-1).view(torch.uint8), bucket.view(torch.uint8)
        work = dist.all_to_all_single(*raw, group=self._group, async_op=True)
        return lambda: (work.wait(), torch.sum(parts, 0, dtype=shard.dtype, out=shard), raw)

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
