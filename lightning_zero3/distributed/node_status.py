"""A few bytes of shared memory in which the ranks of a node tell each other how they are, without a collective."""

import os

import numpy as np
import psutil
from torch import Tensor

_ROW = np.dtype([("pid", "i8"), ("jobs", "i8"), ("exchanges", "i8"), ("beats", "i8"), ("failure", "S1000")])


class NodeStatus:
    """One row for each rank. A rank writes only its own."""

    def __init__(self, memory: Tensor, ranks: list[int], rank: int) -> None:
        self._rows, self._ranks, self._own = memory.numpy().view(_ROW), ranks, ranks.index(rank)
        self._jobs = self._rows["jobs"]
        self._rows["pid"][self._own] = os.getpid()
        self._heard = self._rows["beats"].copy()
        self._missed = np.zeros(len(ranks), int)

    @staticmethod
    def nbytes(ranks: int) -> int:
        return ranks * _ROW.itemsize

    def post_jobs_done(self, count: int) -> None:
        self._jobs[self._own] = count

    def jobs_done_here(self) -> int:
        return int(self._jobs[self._own])

    def jobs_done_by_all(self) -> int:
        return min(self._jobs.tolist())

    def count_exchange(self) -> None:
        self._rows["exchanges"][self._own] += 1

    def absent(self) -> list[int]:
        """The ranks that have not come to the exchange in which this one waits."""
        exchanges = self._rows["exchanges"]
        return [rank for rank, count in zip(self._ranks, exchanges, strict=True) if count < exchanges[self._own]]

    def beat(self, patience: int) -> list[int]:
        """Show that this process runs. Return the ranks that have not done so during more than `patience` calls."""
        self._rows["beats"][self._own] += 1
        beats = self._rows["beats"].copy()
        self._heard, self._missed = beats, np.where(beats == self._heard, self._missed + 1, 0)
        return [rank for rank, missed in zip(self._ranks, self._missed, strict=True) if missed > patience]

    def post_failure(self, cause: str) -> None:
        self._rows["failure"][self._own] = cause.encode(errors="replace")

    def failure(self) -> str | None:
        """Describe another rank's failure or death, as the end of a sentence. None if there is none."""
        others = [(rank, row) for rank, row in zip(self._ranks, self._rows, strict=True) if row["pid"] != os.getpid()]
        for rank, row in others:
            if row["pid"] and not row["failure"] and not _is_running(int(row["pid"])):
                return f"rank {rank} has ended without an error. If it was killed, host memory may have run out."
        failures = [row["failure"].decode(errors="replace") for _, row in others if row["failure"]]
        return min(failures, key=lambda failure: "was waiting for" in failure, default=None)  # Prefer the first cause.


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
