"""Carries tiles of host memory to the device, has work done on them there, and carries them back.

Each lane has its own stream and buffer, and takes one load at a time. While one lane's load comes in, another's goes
out, so the link runs both ways. On the CPU accelerator the same calls simply copy.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_zero3.storage.worker import Worker

LANES = 3
# A lane's buffer. The most is 2 ms of copying, ten times the Python that a load costs.
_LEAST_LANE_BYTES, _MOST_LANE_BYTES = 1 << 20, 112 << 20
_ALIGNMENT_NUMEL = 64
_POLL_S = 5e-4


class Cargo(NamedTuple):
    tensor: Tensor
    is_away: bool  # Otherwise it is on the device already, and is used in place.
    is_written: bool


@dataclass(frozen=True)
class Load:
    cargo: Sequence[Cargo]  # Flat, and of one length.
    work: Callable[[list[Tensor]], object]
    on_return: Callable[[], object]


class Conveyor:
    def __init__(self, device: torch.device) -> None:
        self._device, self._worker = device, Worker("stream", device)
        self._streams = [torch.Stream(device) if device.type == "cuda" else None for _ in range(LANES)]
        self._buffers: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    @staticmethod
    def share_of(working_bytes: int) -> int:
        return min(working_bytes // 8, LANES * _MOST_LANE_BYTES)

    def prepare(self, nbytes: int) -> None:
        """Take about that much device memory. It is taken here, because a worker could not recover from its lack."""
        lane_bytes = max(nbytes // LANES, _LEAST_LANE_BYTES)
        if not self._buffers or not lane_bytes / 2 <= len(self._buffers[0]) <= lane_bytes * 1.25:
            self.release()
            with torch.inference_mode(False):
                self._buffers = [torch.empty(lane_bytes, dtype=torch.uint8, device=self._device) for _ in range(LANES)]
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)  # The memory's last user may still be running.

    def release(self) -> None:
        """Give the memory back, once all loads are."""
        if self._buffers:
            self._worker.submit(lambda: None).result()
            self._buffers = []

    def tile_numel(self, bytes_per_element: int) -> int:
        return len(self._buffers[0]) // bytes_per_element // _ALIGNMENT_NUMEL * _ALIGNMENT_NUMEL

    def run(self, next_load: Callable[[], Load | None], must_yield: Callable[[], bool]) -> Future[None]:
        """Carry loads, on a thread of our own, until `next_load` has none. None starts while we `must_yield`."""

        def job() -> None:
            under_way: deque[Callable[[], None]] = deque()
            for stream, buffer in cycle(zip(self._streams, self._buffers, strict=True)):
                while len(under_way) == LANES or must_yield():
                    if under_way:
                        under_way.popleft()()
                    else:
                        time.sleep(_POLL_S)
                if (load := next_load()) is None:
                    break
                under_way.append(self._dispatch(load, stream, buffer))
            for finish in under_way:
                finish()

        return self._worker.submit(job)

    def close(self, wait: bool) -> None:
        self._worker.close(wait)
        if wait:
            self._buffers = []

    def _dispatch(self, load: Load, stream: torch.Stream | None, buffer: Tensor) -> Callable[[], None]:
        """Queue a load's whole journey. The result blocks until it is back."""
        nearby, start, event = [], 0, None
        with stream or nullcontext():
            for tensor, is_away, _ in load.cargo:
                if is_away:
                    place = buffer[start : start + tensor.nbytes].view(tensor.dtype)
                    start += (len(tensor) + -len(tensor) % _ALIGNMENT_NUMEL) * tensor.itemsize
                    tensor = place.copy_(tensor, non_blocking=True)
                nearby.append(tensor)
            load.work(nearby)
            for (tensor, is_away, is_written), copy in zip(load.cargo, nearby, strict=True):
                if is_away and is_written:
                    tensor.copy_(copy, non_blocking=True)
            if stream is not None:
                event = torch.cuda.Event(blocking=True)  # Sleeps instead of spinning: the kernels want every core.
                event.record()

        def finish() -> None:
            if event is not None:
                event.synchronize()
            load.on_return()

        return finish
