"""The gradient accumulators: one for each shard.

Backward only adds, and only `clear` takes away. A buffer is 16 bits wide for as long as each gradient in it is one
16-bit contribution, and of `sum_dtype` from the first sum on. Unscaling and clipping move no data: they change a
pending scale and bound, which the optimizer's kernel and every read apply.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.gradients.mirrors import SumMirrors
from lightning_zero3.gradients.sums import Sum
from lightning_zero3.ops.kernels import Kernels
from lightning_zero3.ops.master import master_dtype
from lightning_zero3.ops.reference import norm
from lightning_zero3.shards.backings import InStore
from lightning_zero3.shards.chunk import Chunk, Slot
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage.staging import Shard, copy, map_tiles, staged, tiles_of
from lightning_zero3.storage.streams import Transfer
from lightning_zero3.storage.tiers import HOST, Role, Tier
from lightning_zero3.storage.waits import Cause, waiting_for
from lightning_zero3.storage.worker import Worker
from lightning_zero3.tensor.layout import Span, runs_of
from lightning_zero3.tensor.source import GradientBacking, Source

MOST_STAGED_BYTES = 2 * 10**9  # Enough to keep the CPU adding through the next forward.
_FUSED_ADD_NUMEL = 1 << 24  # Below this, launching the kernel that also takes the norm costs more than a second read.


class Accumulators:
    def __init__(
        self, store: ShardStore, kernels: Kernels, cpus: Collection[int], narrow_dtype: torch.dtype | None
    ) -> None:
        """Parameters of `narrow_dtype` have their gradients summed in that dtype, and not in fp32."""
        self.store, self.kernels, self._narrow_dtype = store, kernels, narrow_dtype
        self._worker = Worker("gradients", store.device, cpus)
        self._worker.on_failure = store.world.watchdog.note_threads_failure
        self.sources: weakref.WeakValueDictionary[Slot, Source] = weakref.WeakValueDictionary()
        self._in_transit: deque[tuple[int, Transfer | Future[None]]] = deque()
        self._staged: deque[tuple[int, Future[None]]] = deque()  # Additions whose gradients have left the device.
        self._device_is_adding = False
        self.mirrors = SumMirrors(store, self._announce)
        self.has_added_on_host = False  # Since someone last reset this.
        self.buffers: dict[Chunk, FlatBuffer] = {}
        self.sums: dict[Slot, Sum] = {}
        self.listeners: list[Callable[[Chunk], None]] = []  # Called once a gradient is on its way into a buffer.
        self.transit_bytes = 0
        self.transit_limit_bytes = 0

    @property
    def is_idle(self) -> bool:
        """Whether no worker or copy is still writing a buffer."""
        return all(isinstance(work, Future) and work.done() for _, work in (*self._in_transit, *self._staged))

    def source(self, slot: Slot) -> Source:
        """The source of `parameter.grad`."""
        source = self.sources.get(slot)
        if source is None:
            name = f"the gradient of {slot.name}"
            source = self.sources[slot] = Source(name, slot.span.numel, InAccumulator(name, self, slot))
        return source

    def clear(self, slot: Slot) -> None:
        """Forget a gradient. The buffer is left alone, since an update may still be reading it."""
        if slot in self.sums:
            self.drain()  # A late addition must not land on the next gradient.
            if self.sources and (kept := self.sources.pop(slot, None)) is not None:
                kept.move_out()
            del self.sums[slot]
            if self.store.workspace.is_open:
                self.store.workspace.forget((Role.GRADIENTS, slot))

    def reserve(self, chunk: Chunk, dtype: torch.dtype) -> FlatBuffer:
        """The chunk's buffer, made or widened to hold `dtype`. Collective."""
        old = self.buffers.get(chunk)
        if old is None or old.dtype.itemsize < dtype.itemsize:
            self.store.drop_mirrors([] if old is None else [old])
            self.buffers[chunk] = self.store.allocate(
                chunk.name, chunk.layout, dtype, Role.GRADIENTS, chunk.placement_group
            )
            if old is not None:
                self.drain()
                with self.store.steady:
                    copy(self.buffers[chunk].shard, old.shard)
        return self.buffers[chunk]

    def add(self, slot: Slot, gradient: Tensor) -> None:
        """Add a flat gradient that no other rank has a share in."""
        chunk, first = slot.chunk, slot not in self.sums
        buffer = self.reserve(chunk, gradient.dtype if first else self.sum_dtype(chunk))
        if not (is_copy := first and buffer.dtype == gradient.dtype):
            buffer = self.reserve(chunk, self.sum_dtype(chunk))
        if not first and self.sums[slot].is_pending:
            self.settle(slot)
        self.store.reader.wait(buffer)
        with self.store.steady:
            if buffer.tier is Tier.DEVICE:
                self._add_on_device(buffer, slot, gradient, first)
            elif is_copy and buffer.tier is Tier.HOST:
                self.sums[slot], self._device_is_adding = Sum(norm(gradient)), True
                self._track(gradient.nbytes, self.store.streams.offload(buffer.view(slot.span), gradient))
            else:
                self._add_on_host(slot, gradient)
            self.mirrors.note_addition(chunk, buffer)
        if buffer.mirror is None:
            self._announce(chunk)
        self.make_room()

    def add_together(self, chunk: Chunk, gradients: Mapping[Slot, Tensor]) -> None:
        """As `add` for each, but in one launch if they are small and the chunk's sums are on the device."""
        earlier = [self.sums[slot] for slot in gradients if slot in self.sums]
        buffer = self.reserve(chunk, self.sum_dtype(chunk) if earlier else chunk.dtype)
        are_alike = len(earlier) in (0, len(gradients)) and not any(total.is_pending for total in earlier)
        are_small = all(each.numel() < _FUSED_ADD_NUMEL and each.dtype == chunk.dtype for each in gradients.values())
        if not (are_alike and are_small) or buffer.tier is not Tier.DEVICE or buffer.mirror is not None:
            for slot, gradient in gradients.items():
                self.add(slot, gradient)
            return
        self.store.reader.wait(buffer)
        with self.store.steady:
            totals = [buffer.view(slot.span) for slot in gradients]
            (torch_private.add_each if earlier else torch_private.copy_each)(totals, list(gradients.values()))
        self.sums |= {slot: Sum(None) for slot in gradients}
        self._device_is_adding = True
        self._announce(chunk)

    def sum_dtype(self, chunk: Chunk) -> torch.dtype:
        """The dtype in which a chunk's gradients are added up."""
        return chunk.dtype if chunk.dtype == self._narrow_dtype else master_dtype(chunk.dtype)

    def add_later(
        self, pieces: Sequence[tuple[Slot, Tensor]], scale: float, nbytes: int, arrival: Callable[[], object]
    ) -> None:
        """Add this rank's pieces of some gradients in one chunk, on the worker, once `arrival` has returned."""
        self._track(nbytes, self._add_on_worker(pieces, scale, arrival))
        self._announce(pieces[0][0].chunk)

    def _announce(self, chunk: Chunk) -> None:
        for listener in self.listeners:
            listener(chunk)

    def _add_on_device(self, buffer: FlatBuffer, slot: Slot, gradient: Tensor, first: bool) -> None:
        total, self._device_is_adding = buffer.view(slot.span), True
        if slot.span.numel >= _FUSED_ADD_NUMEL:
            self.sums[slot] = Sum(self.kernels.accumulate(total, gradient, 1.0, first))
        else:
            total.copy_(gradient) if first else total.add_(gradient)
            self.sums[slot] = Sum(None)

    def _add_on_host(self, slot: Slot, gradient: Tensor) -> None:
        """From a GPU, the gradient is staged in the host's memory, so that its copy overlaps earlier additions."""
        streams, self.has_added_on_host = self.store.streams, True
        room_bytes = min(MOST_STAGED_BYTES, self.store.allocator.ledger.free(Tier.HOST) // 4)
        if not gradient.is_cuda or gradient.nbytes > room_bytes:
            self._track(gradient.nbytes, self._add_on_worker([(slot, gradient)], 1.0, streams.mark()))
            return
        while self._staged and (
            self._staged[0][1].done() or gradient.nbytes + sum(nbytes for nbytes, _ in self._staged) > room_bytes
        ):
            self._await(self._staged.popleft()[1])
        staging = torch.empty(len(gradient), dtype=gradient.dtype, device=HOST, pin_memory=True)
        self._track(gradient.nbytes, streams.offload(staging, gradient))
        self._staged.append((gradient.nbytes, self._add_on_worker([(slot, staging)], 1.0, streams.mark())))

    def _add_on_worker(
        self, pieces: Sequence[tuple[Slot, Tensor]], scale: float, arrival: Callable[[], object]
    ) -> Future[None]:
        buffer = self.buffers[pieces[0][0].chunk]
        self.store.reader.wait(buffer)
        additions = []
        for slot, piece in pieces:
            first = slot not in self.sums
            if not first and self.sums[slot].is_pending:
                self.settle(slot)
            self.sums[slot] = Sum()
            additions.append(partial(self._accumulate, self.sums[slot], slot, piece, scale, first))

        def job() -> None:
            arrival()
            with torch_private.profiler_range(f"zero3::add {buffer.name}"):
                while additions:
                    additions.pop()(buffer)

        return self._worker.submit(job)

    def _accumulate(
        self, result: Sum, slot: Slot, piece: Tensor, scale: float, overwrite: bool, buffer: FlatBuffer
    ) -> None:
        def add(total_tile: Shard, tile: Shard) -> Tensor | float:
            with (
                staged([total_tile], None, write_back=True, read=not overwrite) as (total,),
                staged([tile], total.device, write_back=False) as (values,),
            ):
                return self.kernels.accumulate(total, values, scale, overwrite)

        total = buffer.shard[buffer.piece(slot.span)[0].slice]
        if buffer.tier is Tier.HOST and piece.is_cpu and self.kernels.native(total.dtype) is not None:
            # Nothing is staged, so tiles would only wake the threads more often.
            result.norm = float(add(total, piece))
        else:
            result.norm = math.hypot(*map(float, map_tiles(add, [total, piece])))

    def settle(self, slot: Slot) -> None:
        """Apply a pending scale and bound to the buffer. Collective."""
        self.source(slot).write(self.read(slot, self.sum_dtype(slot.chunk), self.store.device))

    def read(self, slot: Slot, dtype: torch.dtype, device: torch.device) -> Tensor:
        self.drain()
        total, buffer = self.sums[slot], self.buffers[slot.chunk]
        values = self.store.reader.fetch(buffer, slot.span, device).wait()
        return (total.settled(values) if total.is_pending else values).to(dtype)

    def copy_into(self, target: Tensor, slots: Sequence[Slot]) -> None:
        """Copy the gradients of neighbours on a lone rank's device, with their scales and bounds applied."""
        self.drain()
        target.copy_(self._view_of(slots))
        sums, start = [self.sums[slot] for slot in slots], slots[0].span.start
        for run, span in runs_of([slot.span for slot in slots], [(total.scale, total.bound) for total in sums]):
            sums[run.start].apply_to(target[span.start - start : span.stop - start])

    def replace(self, slots: Sequence[Slot], values: Tensor) -> None:
        """Store what `copy_into` gave. As in `ShardStore.change_now`, the current stream orders this rank's reads."""
        self.mirrors.invalidate(self.buffers[slots[0].chunk])
        self._view_of(slots).copy_(values)
        self.sums |= {slot: Sum(None) for slot in slots if slot in self.sums}

    def _view_of(self, slots: Sequence[Slot]) -> Tensor:
        self.store.reader.wait(buffer := self.buffers[slots[0].chunk])
        return buffer.view(Span(slots[0].span.start, slots[-1].span.stop))

    def write(self, name: str, slot: Slot, values: Tensor, are_agreed: bool) -> None:
        self.drain()
        buffer = self.reserve(slot.chunk, slot.chunk.dtype if slot.chunk.dtype == self._narrow_dtype else values.dtype)
        self.mirrors.invalidate(buffer)
        self.store.write(name, [buffer], slot.span, values, are_agreed=are_agreed)
        in_shard, in_span = buffer.piece(slot.span)
        # An agreed write may not have landed yet.
        self.sums[slot] = Sum(norm(values[in_span.slice]) if are_agreed else _norm_of(buffer.shard[in_shard.slice]))

    def apply_bounds(self, slots: Iterable[Slot]) -> None:
        """Settle the gradients that have a pending bound, since their norms do not follow from it. Collective."""
        for slot in slots:
            if self.sums[slot].bound != math.inf:
                self.settle(slot)

    def own_norm(self, slots: Iterable[Slot]) -> float:
        """The 2-norm of this rank's shards of some gradients, before any bound."""
        return self.start_norm(slots)()

    def start_norm(self, slots: Iterable[Slot]) -> Callable[[], float]:
        """As `own_norm`, without waiting. The result waits, and gives the norm that the gradients have now."""
        sums = [(slot, self.sums[slot]) for slot in slots]  # As in torch, one that is listed twice counts twice.
        if unknown := [slot for slot, total in sums if total.norm is None]:
            self._take_norms(unknown)
        return partial(self._finish_norm, [(total, total.scale) for _, total in sums])

    def _finish_norm(self, scaled: Sequence[tuple[Sum, float]]) -> float:
        self.drain()
        if unread := [(total, total.norm) for total, _ in scaled if isinstance(total.norm, Tensor)]:
            for (total, _), value in zip(unread, torch.stack([tensor for _, tensor in unread]).tolist(), strict=True):
                total.norm = value
        return math.hypot(*(scale * total.norm for total, scale in scaled))  # type: ignore[operator]

    def are_finite(self, slots: Iterable[Slot]) -> bool:
        """Whether this rank's shards of some gradients are finite. Neighbours without a norm are read as one."""
        singles: list[Slot] = []
        spans, buffers = [], []
        for slot in sorted(slots, key=attrgetter("number")):
            buffer = self.buffers[slot.chunk]
            if self.sums[slot].norm is not None or buffer.tier is not Tier.DEVICE:
                singles.append(slot)
            else:
                spans.append(slot.span)
                buffers.append(buffer)
        with self.store.steady:
            views: dict[torch.dtype, list[Tensor]] = {}
            for run, span in runs_of(spans, buffers):
                views.setdefault(buffers[run.start].dtype, []).append(buffers[run.start].view(span))
            norms = [each for dtype in views for each in torch_private.norms(views[dtype], master_dtype(dtype))]
        return math.isfinite(self.own_norm(singles) + (float(torch.stack(norms).sum()) if norms else 0))

    def _take_norms(self, slots: Iterable[Slot]) -> None:
        """Take the norms that were put off, in one launch for each dtype."""
        by_kind: dict[tuple[Tier, torch.dtype], list[Slot]] = {}
        for slot in slots:
            buffer = self.buffers[slot.chunk]
            by_kind.setdefault((buffer.tier, buffer.dtype), []).append(slot)
        with self.store.steady:
            for (tier, dtype), alike in by_kind.items():
                if tier is Tier.DEVICE:
                    views = [self.buffers[slot.chunk].view(slot.span) for slot in alike]
                    norms: Sequence[Tensor | float] = torch_private.norms(views, master_dtype(dtype))
                else:  # The planner has moved them since.
                    norms = [_norm_of(self.buffers[slot.chunk].shard[slot.span.slice]) for slot in alike]
                for slot, value in zip(alike, norms, strict=True):
                    self.sums[slot].norm = value

    def unscale(self, slots: Sequence[Slot], factor: float) -> bool:
        """Undo a loss scale, and say whether the gradients are finite on all ranks. Collective."""
        self.store.workspace.close()
        self.apply_bounds(slots)
        finite = all(self.store.world.exchange("the check for an overflow", math.isfinite(self.own_norm(slots))))
        for slot in slots:
            self.sums[slot].multiply(factor)
        return finite

    def make_room(self, patience_s: float | None = None) -> bool:
        """Wait until the gradients on their way here hold no more of the device than they may."""
        while self._in_transit:
            work = self._in_transit[0][1]
            if isinstance(work, Transfer) or not work.done():
                if self.transit_bytes <= self.transit_limit_bytes:
                    break
                if isinstance(work, Future) and patience_s is not None:
                    with waiting_for(self._cause):
                        if not wait([work], patience_s).done:
                            return False
            self._finish_oldest()
        return True

    def drain(self) -> None:
        """Block until every gradient added so far is in its buffer."""
        while self._in_transit:
            self._finish_oldest()
        while self._staged:
            self._await(self._staged.popleft()[1])
        if self._device_is_adding:
            self.store.streams.drain("the gradients are used")
            self._device_is_adding = False

    def close(self, together: bool) -> None:
        if together:
            self.drain()
            for slot in list(self.sums):
                self.clear(slot)
            self.buffers.clear()
        self._worker.close(wait=together)

    @property
    def _cause(self) -> Cause:
        """What most likely holds the worker up."""
        if self.store.allocator.ledger.used[Tier.DISK][Role.GRADIENTS]:
            return Cause.DISK
        return Cause.RANKS if self.store.world.size > 1 else Cause.CPU

    def _track(self, nbytes: int, work: Transfer | Future[None]) -> None:
        self._in_transit.append((nbytes, work))
        self.transit_bytes += nbytes

    def _finish_oldest(self) -> None:
        nbytes, work = self._in_transit[0]
        if isinstance(work, Transfer):
            work.settle()
        else:
            self._await(work)
        self._in_transit.popleft()
        self.transit_bytes -= nbytes

    def _await(self, work: Future[None]) -> None:
        with waiting_for(self._cause):
            self.store.world.watchdog.result(work, "the reduction of the gradients")


class InAccumulator(InStore, GradientBacking):
    def __init__(self, name: str, accumulators: Accumulators, slot: Slot) -> None:
        self.name, self._accumulators, self.slot, self.numel = name, accumulators, slot, slot.span.numel
        self.store, self.dtype = slot.chunk.store, master_dtype(slot.chunk.dtype)

    @property
    def key(self) -> Hashable:
        return Role.GRADIENTS, self.slot

    def fetch(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._accumulators.read(self.slot, dtype, device)

    def store_together(self, values: Tensor, are_agreed: bool) -> None:
        self._accumulators.write(self.name, self.slot, values, are_agreed)

    def follow(self, source: Source) -> None:
        self._accumulators.sources[self.slot] = source

    def unscale(self, backings: Sequence["InAccumulator"], factor: float) -> bool:
        return self._accumulators.unscale([backing.slot for backing in backings], factor)


def _norm_of(shard: Shard) -> float:
    norms = []
    for tiles in tiles_of([shard]):
        with staged(tiles, None, write_back=False) as (values,):
            norms.append(float(norm(values)))
    return math.hypot(*norms)
