"""Runs each chunk's update where its state is: on the device, on the CPU, or streamed through the device.

Note [Sharing the backlog]
The CPU and the conveyor work off one backlog of offloaded chunks, in the order of the next forward pass. The CPU takes
from the front. The conveyor takes tiles from just far enough behind that they are back when the CPU gets there, by
the rates measured so far. So each does the share that its speed earns, and chunks still finish in order.
The conveyor takes part only while a `Trial` finds that the two together beat the CPU alone.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial

import torch

from lightning_zero3 import torch_private
from lightning_zero3.ops import reference
from lightning_zero3.ops.kernels import KernelSet
from lightning_zero3.ops.master import master_dtype
from lightning_zero3.ops.native import NativeKernels
from lightning_zero3.optim.trial import Cost, Trial
from lightning_zero3.optim.update import CPU_TURN_NUMEL, Piece, Rate, Update
from lightning_zero3.partition.partitioner import Partitioner
from lightning_zero3.partition.placement import Route
from lightning_zero3.partition.plane import HOST
from lightning_zero3.storage.conveyor import LANES, Cargo, Load
from lightning_zero3.storage.staging import Shard, staged, tiles_of
from lightning_zero3.storage.tiers import Tier
from lightning_zero3.storage.waits import Cause

_LEAST_CONVEYOR_BYTES = 32 << 20  # With smaller tiles, streaming takes more Python than it is worth.


class Routes:
    def __init__(self, partitioner: Partitioner) -> None:
        self._partitioner, self._store, self._route = partitioner, partitioner.store, partitioner.options.route
        self._backlog: deque[Update] = deque()
        self._change = threading.Condition()  # Guards the backlog and its updates.
        self._failure: BaseException | None = None
        self.cpu, self.streamed = Rate(), Rate()
        self.finished_at = self._last_return = self._began_at = 0.0
        self.trial, self._streamable_numel = Trial(), 0

    def begin_step(self) -> None:
        now = time.perf_counter()
        if self._streamable_numel:
            update_s = (now if self._backlog else self.finished_at) - self._began_at
            self.trial.end_step(Cost(update_s / self._streamable_numel, now - self._began_at))
        self._began_at, self._streamable_numel = now, 0

    def submit(self, update: Update) -> None:
        """Start an update. Collective, and only after `Store.begin_change`."""
        planes = update.planes
        for plane in planes:  # Only the CPU's route queues behind earlier jobs by itself.
            plane.wait()
        if update.is_all_in(Tier.DEVICE):
            self._store.change_now(partial(self._run_on_device, update), update.written)
            return
        state_is_on_device = all(plane.tier is Tier.DEVICE for plane in update.state or [update.gradient])
        if any(plane.tier is Tier.DISK for plane in planes):
            self._submit_to_disk(update, self._store.device if state_is_on_device else HOST)
            return
        update.only_streamed = state_is_on_device or self._route is Route.STREAMED
        if not update.only_streamed and self._can_stream(update):
            self._streamable_numel += update.chunk.layout.shard_numel
            update.also_streamed = self.trial.streams
        streams = update.only_streamed or update.also_streamed
        if streams:
            self._partitioner.conveyor.prepare(self._partitioner.conveyor_bytes)
        with self._change:
            self._backlog.append(update)
        self._queue(partial(self._finish, update), update, Cause.PCIE if update.only_streamed else Cause.CPU)
        if streams:
            self._partitioner.conveyor.run(self._next_load, self._must_yield).add_done_callback(self._note_failure)

    def _submit_to_disk(self, update: Update, device: torch.device) -> None:
        """The disk's lanes start at once, and run ahead of the pipeline. The disk is the limit, so nothing streams."""
        disk = self._store.disk
        assert disk is not None
        jobs = [
            disk.submit(partial(self._run_tile, update, piece, tiles, device))
            for piece in update.pieces
            for tiles in tiles_of([plane.shard[piece.span.slice] for plane in update.planes_of(piece)])
        ]

        def finish() -> None:
            with torch_private.profiler_range(f"zero3::wait for the disk's update of {update.chunk.name}"):
                for job in jobs:
                    job.result()
            self.finished_at = time.perf_counter()

        self._queue(finish, update, Cause.DISK)

    def _queue(self, job: Callable[[], None], update: Update, cause: Cause) -> None:
        self._store.submit(job, update.written, update.chunk.layout.whole, [update.gradient], cause)

    def _can_stream(self, update: Update) -> bool:
        partitioner = self._partitioner
        return (
            self._route is Route.AUTO
            and partitioner.conveyor_bytes >= _LEAST_CONVEYOR_BYTES
            and self._kernels(update, partitioner.device) is not reference
        )

    def _kernels(self, update: Update, device: torch.device) -> KernelSet:
        return self._partitioner.kernels.on(device, master_dtype(update.chunk.dtype))

    def _run_on_device(self, update: Update) -> None:
        with torch_private.profiler_range(f"zero3::update {update.chunk.name}"):
            for piece in update.pieces:
                self._run(update, piece, self._store.device)

    def _run(self, update: Update, piece: Piece, device: torch.device) -> None:
        kernels, planes = self._kernels(update, device), update.planes_of(piece)
        if update.leaves_state:
            assert isinstance(kernels, NativeKernels)
            gradient, *others = (plane.memory[piece.span.slice] for plane in planes)
            master, state = update.arrange(piece, others)
            kernels.update(master, gradient, state, piece.step, into=(master, [None] * len(state)))
            return
        if kernels is not reference and all(plane.shard.device == device for plane in planes):
            update.apply(kernels, piece, [plane.memory[piece.span.slice] for plane in planes])
            return
        for tiles in tiles_of([plane.shard[piece.span.slice] for plane in planes]):
            self._run_tile(update, piece, tiles, device)

    def _run_tile(self, update: Update, piece: Piece, tiles: Sequence[Shard], device: torch.device) -> None:
        """Tiles bound the staged copies, and the reference's temporaries."""
        with staged(tiles[:1], device, write_back=False) as read, staged(tiles[1:], device, write_back=True) as written:
            update.apply(self._kernels(update, device), piece, read + written)

    def _finish(self, update: Update) -> None:
        """The pipeline's job: do on the CPU what the conveyor has not taken, and wait for what it has."""
        with torch_private.profiler_range(f"zero3::update {update.chunk.name}"):
            for piece in self._turns(update):
                with self.cpu.timing(piece.span.numel):
                    self._run(update, piece, HOST)
        with self._change:
            if update.pieces or update.under_way:
                with torch_private.profiler_range(f"zero3::wait for the streaming of {update.chunk.name}"):
                    self._change.wait_for(lambda: self._failure or not (update.pieces or update.under_way))
            self._backlog.remove(update)
        self.finished_at = time.perf_counter()
        if self._failure is not None:
            raise self._failure

    def _turns(self, update: Update) -> Iterator[Piece]:
        while not update.only_streamed:
            with self._change:
                if not update.pieces:
                    return
                piece = update.take(CPU_TURN_NUMEL)
            yield piece

    def _must_yield(self) -> bool:
        """Forward's fetches go first. Sharing the link with the conveyor, they made a 6.7B step 7% slower."""
        with self._change:
            waiting = [update.only_streamed for update in self._backlog if update.pieces]
        return bool(waiting) and not any(waiting) and self._store.streams.is_fetching

    def _next_load(self) -> Load | None:
        """See Note [Sharing the backlog]."""
        speed_ratio = self.cpu.per_second / self.streamed.per_second if self.streamed.seconds else 2.0
        ahead_numel = 0  # What the CPU has to do before it needs the tile.
        with self._change:
            for update in self._backlog:
                if not update.pieces:
                    continue
                planes = update.planes_of(update.pieces[-1])
                away_bytes = sum(plane.dtype.itemsize for plane in planes if plane.tier is not Tier.DEVICE)
                tile_numel = self._partitioner.conveyor.tile_numel(max(away_bytes, 1))
                ahead_numel += sum(piece.span.numel for piece in update.pieces)
                is_far_enough = ahead_numel > tile_numel * (1 + LANES * min(speed_ratio, 4))
                if update.only_streamed or (is_far_enough and update.also_streamed):
                    update.under_way += 1
                    return self._load(update, update.take(tile_numel, from_back=True))
        return None

    def _load(self, update: Update, piece: Piece) -> Load:
        start = time.perf_counter()

        def on_return() -> None:
            with self._change:
                now = time.perf_counter()
                self.streamed.add(piece.span.numel, now - max(start, self._last_return))  # Loads overlap.
                self._last_return, update.under_way = now, update.under_way - 1
                self._change.notify_all()

        stored = update.chunk.planes if update.leaves_state else update.written
        cargo = [
            Cargo(plane.memory[piece.span.slice], plane.tier is not Tier.DEVICE, plane in stored)
            for plane in update.planes_of(piece)
        ]
        return Load(cargo, partial(update.apply, self._kernels(update, self._store.device), piece), on_return)

    def _note_failure(self, journey: Future[None]) -> None:
        if journey.exception() is not None:
            with self._change:
                self._failure = journey.exception()
                self._change.notify_all()
