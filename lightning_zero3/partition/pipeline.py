"""The one queue through which weights and optimizer state change.

Note [Tickets]
Every rank submits the same jobs in the same order, each for its own shards, so a job has the same number, its
ticket, everywhere. A plane remembers the ticket of the last job that touches it, and a reader waits until every
rank of the node has finished that many jobs. That guards against reading too early. Against overwriting too early,
jobs are only submitted after `Store.begin_change`, at which every rank has finished reading.
"""

import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future

import torch

from lightning_zero3.partition.team import Team
from lightning_zero3.storage.worker import Worker

_POLL_S = 1e-4


class Pipeline:
    def __init__(self, team: Team, device: torch.device, cpus: Collection[int]) -> None:
        self._watch, self._board = team.watch, team.watch.board
        self._worker = Worker("update", device, cpus)
        self._running: deque[tuple[int, Future[None]]] = deque()
        self._done_here = self._board.jobs_done_here() if self._board else 0  # A team outlives a run.
        self._done_by_all = self.last_ticket = self._done_here

    def submit(self, job: Callable[[], None]) -> int:
        self.last_ticket += 1
        self._running.append((self.last_ticket, self._worker.submit(job, then=self._publish)))
        return self.last_ticket

    @property
    def is_idle(self) -> bool:
        """On this rank."""
        return self._done_here == self.last_ticket

    def reached(self, ticket: int) -> bool:
        if ticket > self._done_by_all:
            self._done_by_all = self._board.jobs_done_by_all() if self._board else self._done_here
        return ticket <= self._done_by_all

    def wait(self, ticket: int, name: str) -> None:
        """Block the host, which must not queue a copy of memory that a job is still writing."""
        while self._running and self._running[0][0] <= ticket:
            self._watch.result(self._running[0][1], f"the update of {name}")
            self._running.popleft()
        self.wait_aside(ticket, name)

    def wait_aside(self, ticket: int, name: str) -> None:
        """`wait` for a thread other than the one that submits."""
        if not self.reached(ticket):
            self._watch.wait(lambda seconds: self._poll(ticket, seconds), f"the other ranks' update of {name}")

    def close(self, wait: bool) -> None:
        self._worker.close(wait)

    def _publish(self) -> None:
        self._done_here += 1
        if self._board:
            self._board.post_jobs_done(self._done_here)

    def _poll(self, ticket: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.reached(ticket) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return self.reached(ticket)
