"""What happens around each forward and backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_zero3.gradients.hooks import GradientHooks
from lightning_zero3.model.residency import Residency
from lightning_zero3.planning.planner import FixedPlanner
from lightning_zero3.planning.working_memory import WorkingMemory
from lightning_zero3.shards.cache import Pass
from lightning_zero3.tensor import pointers


class Passes:
    def __init__(
        self,
        planner: FixedPlanner,
        working: WorkingMemory,
        hooks: GradientHooks,
        residency: Residency,
    ) -> None:
        self._planner, self._working, self._hooks, self._residency = planner, working, hooks, residency

    @contextmanager
    def forward(self, batch: Any, training: bool) -> Iterator[None]:
        """Around one of the module's steps: make room for the batch, and prefetch weights."""
        kind = Pass.FORWARD if training else Pass.EVALUATION
        with self._planner.batch(batch, training), self._residency.passing(training or None), self._prefetching(kind):
            yield

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Around backward. On leaving, the gradients are averaged over the ranks. Collective."""
        with (
            self._planner.backward(),
            self._residency.passing(False),
            self._prefetching(Pass.BACKWARD),
            self._hooks.backward(),
        ):
            yield

    @contextmanager
    def _prefetching(self, kind: Pass) -> Iterator[None]:
        self._working.share_out()
        pointers.release_copies()
        with self._working.cache.following(kind):
            yield
        pointers.release_copies()
