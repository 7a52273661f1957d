"""Copies tiles of host memory to the device, runs a kernel on them there, and copies them back.

Each lane has its own stream and buffer, and takes one tile at a time. While one lane's tile comes in, another's goes
out, so the link runs both ways. On the CPU accelerator the same calls simply copy.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_zero3.storage.worker import Worker

_LANES = 3
# A lane's buffer. The most is 2 ms of copying, ten times the Python that a tile costs.
_LEAST_LANE_BYTES, _MOST_LANE_BYTES = 1 << 20, 112 << 20
_ALIGNMENT_NUMEL = 64

Kernel = Callable[[list[Tensor]], object]


class Operand(NamedTuple):
    tensor: Tensor
    is_offloaded: bool  # Otherwise it is on the device already, and is used in place.
    is_written: bool


@dataclass
class _Lane:
    stream: torch.Stream | None
    buffer: Tensor
    done: torch.cuda.Event | None = None

    def wait(self) -> None:
        if self.done is not None:
            self.done.synchronize()


class TileStreamer:
    def __init__(self, device: torch.device) -> None:
        self._device, self._worker = device, Worker("stream", device)
        self._streams = [torch.Stream(device) if device.type == "cuda" else None for _ in range(_LANES)]
        self._lanes: list[_Lane] = []
        self._turns = cycle(range(_LANES))
        self.limit_bytes = 0

    @property
    def nbytes(self) -> int:
        return sum(lane.buffer.nbytes for lane in self._lanes)

    @staticmethod
    def share_of(working_bytes: int) -> int:
        return min(working_bytes // 8, _LANES * _MOST_LANE_BYTES)

    def run(self, operands: Sequence[Operand], kernel: Kernel) -> Callable[[], None]:
        """Start `kernel` on each tile of some flat tensors of one length. The result blocks until all are back."""
        self._allocate()
        itemsize = sum(each.tensor.itemsize for each in operands if each.is_offloaded) or 1
        numel = len(self._lanes[0].buffer) // itemsize // _ALIGNMENT_NUMEL * _ALIGNMENT_NUMEL

        def launch() -> list[torch.cuda.Event | None]:
            tiles = zip(*(each.tensor.split(numel) for each in operands), strict=True)
            return [self._dispatch(self._lanes[next(self._turns)], operands, each, kernel) for each in tiles]

        def wait() -> None:
            for event in filter(None, launched.result()):
                event.synchronize()

        launched = self._worker.submit(launch)
        return wait

    def release(self) -> None:
        """Free the buffers, once all tiles are back."""
        if self._lanes:
            self._worker.submit(lambda: list(map(_Lane.wait, self._lanes))).result()
            self._lanes = []

    def close(self, wait: bool) -> None:
        if wait:
            self.release()
        self._worker.close(wait)

    def _allocate(self) -> None:
        """Take about `limit_bytes`. That is done on this thread, because a worker could not recover from its lack."""
        nbytes = max(self.limit_bytes // _LANES, _LEAST_LANE_BYTES)
        if not self._lanes or not nbytes / 2 <= len(self._lanes[0].buffer) <= nbytes * 1.25:
            self.release()
            with torch.inference_mode(False):
                self._lanes = [
                    _Lane(stream, torch.empty(nbytes, dtype=torch.uint8, device=self._device))
                    for stream in self._streams
                ]
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)  # The memory's last user may still be running.

    def _dispatch(
        self, lane: _Lane, operands: Sequence[Operand], tiles: Sequence[Tensor], kernel: Kernel
    ) -> torch.cuda.Event | None:
        lane.wait()
        on_device, start = [], 0
        with lane.stream or nullcontext():
            for tile, operand in zip(tiles, operands, strict=True):
                if operand.is_offloaded:
                    place = lane.buffer[start : start + tile.nbytes].view(tile.dtype)
                    start += (len(tile) + -len(tile) % _ALIGNMENT_NUMEL) * tile.itemsize
                    tile = place.copy_(tile, non_blocking=True)
                on_device.append(tile)
            kernel(on_device)
            for tile, operand, result in zip(tiles, operands, on_device, strict=True):
                if operand.is_offloaded and operand.is_written:
                    tile.copy_(result, non_blocking=True)
            if lane.stream is not None:
                lane.done = torch.cuda.Event(blocking=True)  # Sleeps instead of spinning: the kernels want every core.
                lane.done.record()
        return lane.done
