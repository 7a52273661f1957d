"""Threads for the parts of a save that overlap."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Pool(ThreadPoolExecutor):
    """Runs a job on the calling thread once Python is exiting and refuses others, so that a late save still ends."""

    def submit(self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:
            return super().submit(job, *args, **kwargs)
        except RuntimeError:
            self.shutdown()  # The refused job may be in the queue, and must not run later.
        done: Future[T] = Future()
        done.set_result(job(*args, **kwargs))
        return done
