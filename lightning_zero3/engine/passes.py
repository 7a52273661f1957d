"""What happens around each forward and backward pass."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from lightning_zero3.activations.offload import ActivationOffload
from lightning_zero3.gradients.hooks import GradientHooks
from lightning_zero3.model.sharded_model import ShardedModel
from lightning_zero3.planning import shortage
from lightning_zero3.planning.demand import size_of
from lightning_zero3.planning.planner import FixedPlanner
from lightning_zero3.planning.working_memory import WorkingMemory
from lightning_zero3.shards.cache import Pass
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage.tiers import Tier
from lightning_zero3.tensor import pointers


class Wrapper(Protocol):
    @property
    def syncs_gradients(self) -> bool: ...


class Passes:
    def __init__(
        self,
        store: ShardStore,
        planner: FixedPlanner,
        working: WorkingMemory,
        hooks: GradientHooks,
        model: ShardedModel,
        activations: ActivationOffload,
        activations_tier: Tier | None,
    ) -> None:
        self._planner, self._working, self._hooks, self._residency = planner, working, hooks, model.residency
        self._store, self._model = store, model
        self._activations, self._activations_tier = activations, activations_tier
        self._size = size_of(None)  # Of the latest batch.
        self.wrappers: weakref.WeakSet[Wrapper] = weakref.WeakSet()

    @contextmanager
    def forward(self, batch: Any, training: bool) -> Iterator[None]:
        """Around one of the module's steps: make room for the batch, and prefetch weights."""
        kind, self._size = Pass.FORWARD if training else Pass.EVALUATION, size_of(batch)
        with (
            self._explaining_shortage(),
            self._activations.saving(),
            self._planner.batch(self._size, training),
            self._residency.passing(training or None),
            self._prefetching(kind),
        ):
            yield

    def agree_on_cache(self) -> None:
        """Make the ranks' caches alike, so that they ask for the same weights at once. Call it within `forward`."""
        cache, allocator = self._working.cache, self._store.allocator
        own = self._planner.spare_bytes(), cache.fingerprint(), allocator.offloads_anything
        spares, contents, lags = zip(*self._store.world.exchange("the start of a training step", own), strict=True)
        if allocator.gathers_weights:
            cache.updates_lag = any(lags)
            if len(set(contents)) > 1:
                cache.shrink(0)
            self._planner.keep_within(min(spares))

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Around backward. On leaving, the gradients are averaged over the ranks. Collective."""
        with (
            self._explaining_shortage(),
            self._planner.backward(),
            self._residency.passing(False),
            self._prefetching(Pass.BACKWARD),
            self._hooks.backward(syncs=any(wrapper.syncs_gradients for wrapper in self.wrappers) or not self.wrappers),
        ):
            yield

    @contextmanager
    def _explaining_shortage(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            if "lightning-zero3" not in str(error):  # The planner has not explained it, nor has an inner pass.
                weights, host_bytes = self._model.module.parameters(), self._activations.host_bytes
                why = shortage.explain(str(error), self._size, weights, self._activations_tier, host_bytes)
                error.args = (f"{error} lightning-zero3: {why}",)
            raise

    @contextmanager
    def _prefetching(self, kind: Pass) -> Iterator[None]:
        self._working.share_out()
        pointers.release_copies()
        with self._working.cache.following(kind):
            yield
        pointers.release_copies()
