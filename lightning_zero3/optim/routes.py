"""Runs each chunk's update where its state is: on the device, on the CPU, or streamed through the device."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from lightning_zero3 import torch_private
from lightning_zero3.ops import reference
from lightning_zero3.ops.kernels import Kernels, KernelSet
from lightning_zero3.ops.master import master_dtype
from lightning_zero3.ops.native import NativeKernels
from lightning_zero3.optim.update import Piece, Rate, Update
from lightning_zero3.shards.placement import Route
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage.staging import Shard, staged, tiles_of
from lightning_zero3.storage.tiers import HOST, Tier
from lightning_zero3.storage.tile_streamer import Operand, TileStreamer
from lightning_zero3.storage.waits import Cause

# Offloaded bytes an element. Streaming so few loads the link as the CPU's fetch of a weight and its sum would, and
# needs neither mirrors nor the CPU.
MOST_STREAMED_ITEMSIZE = 4


class Routes:
    def __init__(self, store: ShardStore, kernels: Kernels, streamer: TileStreamer, route: Route) -> None:
        self._store, self.kernels, self._streamer, self._route = store, kernels, streamer, route
        self._await_upload: Callable[[], object] | None = None  # Queues the wait for the latest mirror's way back.
        self.cpu_rate = Rate()
        self.finished_at = 0.0  # When the latest queued update ended.

    def submit(self, update: Update) -> None:
        """Start an update. Collective, and only after `ShardStore.begin_change`."""
        store, buffers = self._store, update.buffers
        for buffer in buffers:  # Only the CPU's route queues behind earlier jobs by itself.
            store.reader.wait(buffer)
        state_is_on_device = all(buffer.tier is Tier.DEVICE for buffer in update.state or [update.gradient])
        if update.is_all_in(Tier.DEVICE):
            store.change_now(partial(self._run, update, store.device), update.written)
        elif any(buffer.tier is Tier.DISK for buffer in buffers):
            self._queue(self._start_on_disk(update, store.device if state_is_on_device else HOST), update, Cause.DISK)
        elif state_is_on_device or self._streams(update):
            self._queue([self._start_streaming(update, piece) for piece in update.pieces], update, Cause.PCIE)
        elif update.master[0] is update.chunk.weight.mirror:
            self._queue_mirrored(update)
        else:
            self._queue([partial(self._run_on_cpu, update)], update, Cause.CPU)

    def flush(self) -> None:
        """Queue what `submit` has held back. Call it after a step's last update, also if the step fails."""
        await_upload, self._await_upload = self._await_upload, None
        if await_upload is not None:
            await_upload()

    def runs_on_cpu(self, update: Update) -> bool:
        """Whether an update's state and the rest of its master are in the host's memory, and are updated there."""
        is_on_host = all(buffer.tier is Tier.HOST for buffer in update.written[1:])
        is_on_disk = any(buffer.tier is Tier.DISK for buffer in update.buffers)
        return is_on_host and not is_on_disk and bool(update.state) and not self._streams(update)

    def _streams(self, update: Update) -> bool:
        if self._route is Route.AUTO and update.master[0].tier is update.gradient.tier is Tier.DEVICE:
            offloaded = (buffer for buffer in update.buffers if buffer.tier is not Tier.DEVICE)
            return sum(buffer.dtype.itemsize for buffer in offloaded) <= MOST_STREAMED_ITEMSIZE
        return self._route is Route.STREAMED

    def _queue_mirrored(self, update: Update) -> None:
        """Update a weight that is on the device in its mirror. The copies both ways overlap other chunks' kernels.

        The mirror is filled at every step, because a resident weight may have been written unseen.
        """
        store, weight, mirror = self._store, update.chunk.weight, update.master[0]
        store.reader.wait(weight)
        uploads: list[Callable[[], None]] = []

        def upload() -> None:
            uploads.append(store.streams.copy_aside(weight.memory, mirror.memory))

        download = store.streams.copy_aside(mirror.memory, weight.memory)
        self._queue([download, partial(self._run_on_cpu, update), upload], update, Cause.CPU)
        self.flush()  # Only now is the chunk before waited for, so that the CPU never idles.
        self._await_upload = partial(store.submit, lambda: uploads.pop()(), [weight], weight.layout.whole, [mirror])

    def _queue(self, jobs: Sequence[Callable[[], object]], update: Update, cause: Cause) -> None:
        def run() -> None:
            with torch_private.profiler_range(f"zero3::wait for the {cause.value} to update {update.chunk.name}"):
                for job in jobs:
                    job()
            self.finished_at = time.perf_counter()

        self._store.submit(run, update.written, update.chunk.layout.whole, [update.gradient], cause)

    def _start_on_disk(self, update: Update, device: torch.device) -> list[Callable[[], object]]:
        """Give all the tiles to the disk's threads at once, which then run ahead of the update queue."""
        disk = self._store.allocator.disk
        assert disk is not None
        return [
            disk.submit(partial(self._run_tile, update, piece, tiles, device)).result
            for piece in update.pieces
            for tiles in tiles_of([buffer.shard[piece.span.slice] for buffer in update.buffers_of(piece)])
        ]

    def _start_streaming(self, update: Update, piece: Piece) -> Callable[[], None]:
        operands = [
            Operand(buffer.memory[piece.span.slice], buffer.tier is not Tier.DEVICE, buffer is not update.gradient)
            for buffer in update.buffers_of(piece)
        ]
        return self._streamer.run(operands, partial(update.apply, self._kernels(update, self._store.device), piece))

    def _run_on_cpu(self, update: Update) -> None:
        with self.cpu_rate.timing(sum(piece.span.numel for piece in update.pieces)):
            self._run(update, HOST)

    def _run(self, update: Update, device: torch.device) -> None:
        kernels = self._kernels(update, device)
        with torch_private.profiler_range(f"zero3::update {update.chunk.name}"):
            for piece in update.pieces:
                tensors = [buffer.view(piece.span) for buffer in update.buffers_of(piece)]
                if update.leaves_state:
                    assert isinstance(kernels, NativeKernels)
                    master, state = update.arrange(piece, tensors[1:])
                    kernels.update(master, tensors[0], state, piece.step, stores_state=False)
                elif kernels is not reference and all(tensor.device == device for tensor in tensors):
                    update.apply(kernels, piece, tensors)
                else:  # Tiles bound the staged copies, and the reference's temporaries.
                    for tiles in tiles_of(tensors):
                        self._run_tile(update, piece, tiles, device)

    def _run_tile(self, update: Update, piece: Piece, tiles: Sequence[Shard], device: torch.device) -> None:
        with staged(tiles[:1], device, write_back=False) as read, staged(tiles[1:], device, write_back=True) as written:
            update.apply(self._kernels(update, device), piece, read + written)

    def _kernels(self, update: Update, device: torch.device) -> KernelSet:
        return self.kernels.on(device, master_dtype(update.chunk.dtype))
