"""Copies that overlap with compute. On the CPU accelerator the same calls simply copy.

Note [Memory and streams]
Device memory is always allocated on the stream that computes, and a copy stream first waits for that stream. A
`Transfer` holds both ends of its copy until the computing stream has been told to wait for it. So a freed block is
safe to reuse at once, memory does not grow when the host runs ahead, and `record_stream` is needed only when the
user computes on a second stream.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.storage.host import HeapTrimmer, map_memory
from lightning_zero3.storage.staging import Shard
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.storage.waits import Cause, Stopwatch, waiting_for

_OWN_MAPPING_BYTES = 2 << 20
_STAGING_BYTES = 8 << 20


@dataclass(eq=False)
class Transfer:
    result: Tensor
    source: Tensor | None = None  # Must not be freed or refilled until `done` has passed.
    done: torch.Event | None = None
    owner: torch.Stream | None = None  # The stream whose memory the device's end is.
    cause: Cause = Cause.PCIE

    def wait(self) -> Tensor:
        """Order the current stream after the copy. The host runs on."""
        if self.owner is not None:
            self.settle()
            if (current := torch.accelerator.current_stream(self.owner.device_index)) != self.owner:
                current.wait_stream(self.owner)
                self.result.record_stream(current)
        return self.result

    def settle(self) -> None:
        """Make it safe to reuse the memory of both ends."""
        if self.done is not None and self.owner is not None:
            if Stopwatch.running is None or not self.done.query():  # Timing what is over would only add its own cost.
                with waiting_for(self.cause):
                    self.owner.wait_event(self.done)
            self.done = self.source = None

    def __del__(self) -> None:
        self.settle()


@dataclass(eq=False)
class Loading(Transfer):
    """A copy from disk, which a thread is making. The host has to wait for it."""

    job: Future[None] | None = None

    def wait(self) -> Tensor:
        if self.job is not None:
            with torch_private.profiler_range("zero3::wait for the disk"), waiting_for(Cause.DISK):
                self.job.result()
            self.job = None
        return super().wait()


class Streams:
    """One stream towards the device and one away from it, since the link carries both at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._heap = HeapTrimmer()
        self._inward = torch.Stream(device) if device.type == "cuda" else None
        self._outward = torch.Stream(device) if device.type == "cuda" else None

    def current(self) -> object:
        """Return something that is equal for as long as the calling thread's stream is the same."""
        return self.device if self._inward is None else torch.accelerator.current_stream(self.device.index)

    def scratch(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Short-lived memory on the device. On the CPU, a large piece gets huge pages and stays out of the heap."""
        if self.device.type == "cpu" and numel * dtype.itemsize >= _OWN_MAPPING_BYTES:
            return map_memory(numel * dtype.itemsize).view(dtype)
        return torch.empty(numel, dtype=dtype, device=self.device)

    def fetch(self, source: Shard) -> Transfer:
        """Start a copy of `source` into new memory on the device."""
        target = self.scratch(len(source), source.dtype)
        if isinstance(source, Tensor):
            return self._copy(self._inward, target, source)
        owner = torch.accelerator.current_stream(self.device) if self._inward is not None else None
        last_use = owner.record_event() if owner is not None else None
        self._note_copy(source.nbytes)

        def load() -> None:
            if last_use is not None:
                last_use.wait()
            with torch.inference_mode(target.is_inference()):
                source.read_into(target)

        return Loading(target, owner=owner, job=source.disk.submit(load, is_fetch=True))

    def offload(self, target: Tensor, source: Tensor) -> Transfer:
        """Start a copy of `source`, which the current stream may still be computing."""
        return self._copy(self._outward, target, source)

    def upload(self, target: Tensor, source: Tensor) -> Transfer:
        """Start a copy into `target`, which was allocated on the current stream."""
        return self._copy(self._inward, target, source)

    def copy_aside(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        """Start a copy between tensors that no stream is using, from any thread. The result blocks until it is done."""
        stream = self._inward if target.is_cuda else self._outward
        with stream or nullcontext():
            target.copy_(source, non_blocking=True)
        return _end_of(stream)

    def arriving(self, result: Tensor, source: Tensor, wait: Callable[[], object]) -> Transfer:
        """A collective as a transfer. `wait` orders the current stream after it."""
        if self._inward is None:
            with waiting_for(Cause.RANKS):
                wait()
            return Transfer(result)
        with self._inward:
            wait()
        owner = torch.accelerator.current_stream(self.device)
        return Transfer(result, source, self._inward.record_event(), owner, Cause.RANKS)

    def mark(self) -> Callable[[], None]:
        """A function by which another thread can block until all compute and offloads queued so far have ended."""
        if self._outward is not None:
            self._outward.wait_stream(torch.accelerator.current_stream(self.device))
        return _end_of(self._outward)

    def drain(self, why: str) -> None:
        """Block until the device is idle, which is when host memory that it reads or writes may be touched."""
        if self.device.type == "cuda":
            with torch_private.profiler_range(f"zero3::wait for the device, before {why}"), waiting_for(Cause.PCIE):
                torch.cuda.synchronize(self.device)

    def _note_copy(self, nbytes: int) -> None:
        if self._inward is None:
            self._heap.note_traffic(nbytes)

    def _copy(self, stream: torch.Stream | None, target: Tensor, source: Tensor) -> Transfer:
        if stream is None:
            self._note_copy(source.nbytes)
            return Transfer(target.copy_(source))
        owner = torch.accelerator.current_stream(self.device)
        stream.wait_stream(owner)
        with stream:
            target.copy_(source, non_blocking=True)
        return Transfer(target, source, stream.record_event(), owner)


class PriorityReader:
    """Reads device memory while the streams that compute wait for another rank, which may be the reader.

    So it allocates nothing on the device or page-locked, and its priority gives it a hardware queue of its own.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1)
        with torch.inference_mode(False):
            self._staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, device=HOST, pin_memory=True)

    def read(self, values: Tensor) -> Tensor:
        """Copy flat `values`, which nothing is still writing, to the host."""
        result, staging = torch.empty_like(values, device=HOST), self._staging.view(values.dtype)
        for target, source in zip(result.split(len(staging)), values.split(len(staging)), strict=True):
            with torch.cuda.stream(self._stream):
                staged = staging[: len(source)].copy_(source, non_blocking=True)
            self._stream.synchronize()
            target.copy_(staged)
        return result


def _end_of(stream: torch.Stream | None) -> Callable[[], None]:
    """Return a function that blocks until the work now queued on `stream` has ended."""
    if stream is None:
        return lambda: None
    event = torch.cuda.Event(blocking=True)  # Sleeps instead of spinning: the kernels want every core.
    event.record(stream)
    return event.synchronize
