"""Measures how long the training loop waits, by cause. Like a profiler, it is on or off for the whole process.

On a GPU, a host that waits loses nothing while there is work in the queue, and a stream can wait while the host runs
on. So a wait counts by the gap between two events on the stream that computes.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum

import torch


class Cause(Enum):
    PCIE = "pcie"
    CPU = "cpu"
    DISK = "disk"
    RANKS = "ranks"
    OPTIMIZER = "optimizer"  # A step that nothing overlaps: Muon's, or an optimizer's own.


class Stopwatch:
    running: "Stopwatch | None" = None

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_timing = device, False
        self._seconds: defaultdict[Cause, float] = defaultdict(float)
        self._gaps: deque[tuple[Cause, torch.Event, torch.Event]] = deque()

    def start(self) -> None:
        Stopwatch.running = self

    def stop(self) -> None:
        Stopwatch.running = None

    def take(self) -> dict[Cause, float]:
        """Return the seconds lost since the last call. A wait that the GPU has not reached counts in a later call."""
        while self._gaps and self._gaps[0][2].query():
            cause, start, end = self._gaps.popleft()
            self._seconds[cause] += start.elapsed_time(end) / 1000
        return {cause: self._seconds.pop(cause, 0.0) for cause in Cause}

    @contextmanager
    def timing(self, cause: Cause) -> Iterator[None]:
        """Time the block as a wait for `cause`. Nested waits, and those of our background threads, do not count."""
        if self._is_timing or threading.current_thread().name.startswith("zero3-"):
            yield
            return
        self._is_timing, start_s, start = True, time.perf_counter(), self._event()
        try:
            yield
        finally:
            self._is_timing = False
        if start is not None and (end := self._event()) is not None:
            self._gaps.append((cause, start, end))
        else:
            self._seconds[cause] += time.perf_counter() - start_s

    def _event(self) -> torch.Event | None:
        if self._device.type != "cuda":
            return None
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event


_UNTIMED = nullcontext()


def waiting_for(cause: Cause) -> AbstractContextManager[None]:
    return _UNTIMED if Stopwatch.running is None else Stopwatch.running.timing(cause)
