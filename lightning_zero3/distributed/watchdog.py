"""Waits for other ranks and threads. No wait is longer than the timeout, or outlasts a rank that has failed."""

import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_zero3 import torch_private
from lightning_zero3.distributed.launches import is_nccl
from lightning_zero3.distributed.node_status import NodeStatus
from lightning_zero3.distributed.rendezvous import Rendezvous
from lightning_zero3.storage.waits import Cause, waiting_for

T = TypeVar("T")

_CHECK_INTERVAL_S = 0.5
LOCKSTEP = (
    "Every rank must build the same model, run backward and the optimizer step, and write to gradients and "
    "optimizer state, in the same order: move any such call out of an `if trainer.is_global_zero` block."
)
_NCCL_ORDER = (
    " Or a GPU is stuck behind an asynchronous collective that the other ranks launch later: NCCL needs one order on "
    "all ranks, so launch it at the same point on each."
)


class Watchdog:
    """Ends a wait when another rank fails, as seen in `NodeStatus` or in a key of the rendezvous store."""

    def __init__(self, rank: int, timeout: timedelta) -> None:
        self.rank, self._timeout_s = rank, timeout.total_seconds()
        self.node_status: NodeStatus | None = None
        self.failure_key: str | None = None
        self.rendezvous = Rendezvous()
        self.has_lost_contact = False  # gloo closes a group's sockets at its timeout.
        self._threads_failure: BaseException | None = None

    def wait(self, done: Callable[[float], bool], what: str) -> None:
        """Call `done`, which may block for the seconds that it is given, until it is true."""
        deadline = time.monotonic() + self._timeout_s
        with torch_private.profiler_range(f"zero3::wait for {what}"), waiting_for(Cause.RANKS):
            while not done(_CHECK_INTERVAL_S):
                self.check_threads()
                if (failure := self.failure_elsewhere()) and not done(0.001):
                    raise RuntimeError(f"Rank {self.rank} was waiting for {what}, but {failure}")
                if time.monotonic() > deadline:
                    raise self._timed_out(what)

    def result(self, future: futures.Future[T], what: str) -> T:
        if not future.done():
            self.wait(lambda seconds: bool(futures.wait([future], seconds).done), what)
        with self.explaining(what):
            return future.result()

    def finish(self, work: Any, what: str) -> None:
        """Wait for a collective on a gloo group."""
        self.wait(lambda seconds: has_ended(work, seconds), what)
        with self.explaining(what):
            work.wait()

    @contextmanager
    def explaining(self, what: str) -> Iterator[None]:
        """Replace gloo's error about a closed socket or a timeout by one that says what happened to the other rank."""
        try:
            yield
        except RuntimeError as error:
            if "gloo/transport" not in str(error) or str(error).startswith("Rank "):
                raise
            self.has_lost_contact = True
            time.sleep(0.1)  # A killed process closes its sockets a moment before it is seen to be dead.
            cause = self.failure_elsewhere()
            if cause is None and "timed out" in str(error).lower():
                raise self._timed_out(what) from error
            cause = cause or "another rank has ended: look for its error."
            raise RuntimeError(f"Rank {self.rank} was waiting for {what}, but {cause}") from error

    def post_failure(self, error: BaseException) -> None:
        cause = f"rank {self.rank} failed with {type(error).__name__}: {error}"
        if self.node_status:
            self.node_status.post_failure(cause)
        if self.failure_key is not None:
            self.rendezvous.set_once(self.failure_key, cause)

    def note_threads_failure(self, error: BaseException) -> None:
        """End all ranks' waits after a background thread has failed. Its own rank may be waiting elsewhere."""
        if self.failure_key is not None and self._threads_failure is None:
            self._threads_failure = error
            self.post_failure(error)

    def check_threads(self) -> None:
        if self._threads_failure is not None:
            raise self._threads_failure

    def failure_elsewhere(self) -> str | None:
        failure = self.node_status.failure() if self.node_status else None
        return failure or (self.failure_key and self.rendezvous.get(self.failure_key))

    def frozen_rank(self, seconds: float) -> str | None:
        """As `failure_elsewhere`, for a rank that has stood still for the timeout. Call it every so many `seconds`."""
        if self.node_status is None or not (frozen := self.node_status.beat(round(self._timeout_s / seconds))):
            return None
        self.has_lost_contact = True
        return f"ranks {frozen} have been frozen for {self._timeout_s:g} s (the `timeout`)."

    def _timed_out(self, what: str) -> TimeoutError:
        self.has_lost_contact = True
        absent = self.node_status.absent() if self.node_status else []
        return TimeoutError(
            f"Rank {self.rank} waited {self._timeout_s:g} s (the `timeout`) for {what}"
            f"{f', and ranks {absent} never came to it' if absent else ''}. {LOCKSTEP}"
            f"{_NCCL_ORDER if is_nccl(dist.group.WORLD) else ''}"
        )


def has_ended(work: Any, seconds: float) -> bool:
    """Whether a collective on a gloo group ends, well or badly, within `seconds`."""
    try:
        return work.wait(timedelta(seconds=seconds))
    except RuntimeError:
        return work.is_completed()
