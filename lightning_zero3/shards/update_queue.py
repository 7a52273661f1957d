"""The one queue through which weights and optimizer state change.

Note [Sequence numbers]
Every rank submits the same jobs in the same order, each for its own shards, so a job has the same sequence number
everywhere. A buffer remembers the number of the last job that touches it, and a reader waits until every rank of the
node has finished that many jobs. So nothing is read too early. Nothing is overwritten too early because jobs are only
submitted after `ShardStore.begin_change`, at which every rank has finished reading. A read that gathers names
its sequence number, and each rank reaches that before it gives its shard.
"""

import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress

import torch

from lightning_zero3.distributed.world import World
from lightning_zero3.storage.worker import Worker

_POLL_S = 1e-4


class UpdateQueue:
    def __init__(self, world: World, device: torch.device, cpus: Collection[int]) -> None:
        self._watchdog, self._node_status = world.watchdog, world.watchdog.node_status
        self._worker = Worker("update", device, cpus)
        self._worker.on_failure = self._watchdog.note_threads_failure
        self._running: deque[tuple[int, Future[None]]] = deque()
        self._done_here = self._node_status.jobs_done_here() if self._node_status else 0  # A world outlives a run.
        self._done_by_all = self.last_sequence_number = self._done_here

    def submit(self, job: Callable[[], None]) -> int:
        self.last_sequence_number += 1
        self._running.append((self.last_sequence_number, self._worker.submit(job, then=self._publish)))
        return self.last_sequence_number

    def reached(self, sequence_number: int) -> bool:
        if sequence_number > self._done_by_all:
            self._done_by_all = self._node_status.jobs_done_by_all() if self._node_status else self._done_here
        return sequence_number <= self._done_by_all

    def is_past(self, sequence_number: int) -> bool:
        """Whether a job has been waited for already."""
        return sequence_number <= self._done_by_all and not (self._running and self._running[0][0] <= sequence_number)

    def wait(self, sequence_number: int, name: str) -> None:
        """Block until a job is done on all the node's ranks. Until then, no copy of what it writes may be queued."""
        while self._running and (oldest := self._running[0])[0] <= sequence_number:
            self._watchdog.result(oldest[1], f"the update of {name}")
            with suppress(ValueError):  # A thread of the user's has waited for it too.
                self._running.remove(oldest)
        self.poll_until(sequence_number, name)

    def poll_until(self, sequence_number: int, name: str) -> None:
        """As `wait`, for a thread other than the one that submits."""
        if not self.reached(sequence_number):
            self._watchdog.wait(
                lambda seconds: self._poll(sequence_number, seconds), f"the other ranks' update of {name}"
            )

    def close(self, wait: bool) -> None:
        self._worker.close(wait)

    def _publish(self) -> None:
        self._done_here += 1
        if self._node_status:
            self._node_status.post_jobs_done(self._done_here)

    def _poll(self, sequence_number: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.reached(sequence_number) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return self.reached(sequence_number)
