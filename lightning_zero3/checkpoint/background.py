"""Writes a snapshot while training goes on."""

import logging
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_zero3.checkpoint.agreement import Exchange, alone

_log = logging.getLogger(__name__)


class Background:
    """Runs a save and later jobs on a thread. A failure is logged, cancels the later jobs, and is raised by `wait`."""

    def __init__(self, save: Callable[[], None], path: object, timeout: timedelta) -> None:
        self._path, self._timeout_s = path, timeout.total_seconds()
        self._thread = futures.ThreadPoolExecutor(1, "zero3-checkpoint")
        self._last = self._thread.submit(self._run, save, None)

    def then(self, job: Callable[[], None]) -> None:
        self._last = self._thread.submit(self._run, job, self._last)

    def wait(self) -> None:
        self._thread.shutdown(wait=False)
        if not futures.wait([self._last], self._timeout_s).done:
            raise TimeoutError(f"The checkpoint {self._path} was not written in {self._timeout_s:g} s (the `timeout`).")
        self._last.result()

    def _run(self, job: Callable[[], None], earlier: futures.Future[None] | None) -> None:
        if earlier is not None:
            earlier.result()
        try:
            job()
        except Exception as error:
            _log.error("Saving the checkpoint %s in the background failed: %s", self._path, error)
            raise


def exchanging_on(group: Any) -> Exchange:
    """Return an `Exchange` over a gloo `group` that no other thread uses. The group's timeout bounds each wait."""

    def exchange(what: str, value: Any) -> list[Any]:
        values: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(values, value, group)
        return values

    return alone if group is None else exchange
