"""A background thread that runs jobs in order while the training loop goes on."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType
from typing import TypeVar

import torch

T = TypeVar("T")


class Worker:
    """Runs jobs in order. A job's future is done only once its GPU work is. After one job fails, all later ones do."""

    def __init__(self, name: str, device: torch.device, cpus: Collection[int] = ()) -> None:
        """Create the thread, pinned to `cpus` if any are given."""
        self._device = device
        self._thread = ThreadPoolExecutor(1, f"zero3-{name}", prepare_thread, (device, cpus))
        self._failure: BaseException | None = None
        self._traceback: TracebackType | None = None
        self.on_failure: Callable[[BaseException], None] = lambda error: None

    def submit(self, job: Callable[[], T], then: Callable[[], None] = lambda: None) -> Future[T]:
        """Queue `job`. `then` runs once its results are in memory, before the future is done."""
        return self._thread.submit(self._run, job, then)

    def close(self, wait: bool) -> None:
        """End the thread when the queued jobs have run."""
        self._thread.shutdown(wait)

    def _run(self, job: Callable[[], T], then: Callable[[], None]) -> T:
        if self._failure is not None:
            raise self._failure.with_traceback(self._traceback)  # Each raise would otherwise lengthen it.
        try:
            with torch.no_grad():
                result = job()
            finish_own_stream(self._device)
            then()
        except BaseException as error:
            self._failure, self._traceback = error, error.__traceback__
            self.on_failure(error)
            raise
        return result


def prepare_thread(device: torch.device, cpus: Collection[int]) -> None:
    use_own_stream(device)
    if cpus:
        os.sched_setaffinity(0, cpus)


def use_own_stream(device: torch.device) -> None:
    """Give the calling thread a stream of its own, so that its work overlaps with compute."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))


def finish_own_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
