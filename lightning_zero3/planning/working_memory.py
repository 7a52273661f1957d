"""The device memory that flat buffers leave to the cache and to data in transit: the planner's one lever on them."""

from collections.abc import Container, Hashable, Iterator
from contextlib import contextmanager

from lightning_zero3.gradients.hooks import GradientHooks
from lightning_zero3.shards.cache import DeviceCache
from lightning_zero3.storage.tiers import Ledger, Tier
from lightning_zero3.storage.tile_streamer import TileStreamer

MOST_TRANSIT_BYTES = 2 * 10**9
_WORKSPACE_SHARE = 0.75


class WorkingMemory:
    def __init__(self, ledger: Ledger, cache: DeviceCache, hooks: GradientHooks, streamer: TileStreamer | None) -> None:
        """`streamer` is None if it takes no memory of a device."""
        self._ledger, self.cache, self.accumulators, self._streamer = ledger, cache, hooks.accumulators, streamer
        self._local_sums, self.limit_bytes = hooks.local, 0
        self._workspace, self._lent_bytes = hooks.accumulators.store.workspace, 0

    @property
    def nbytes(self) -> int:
        gradient_bytes = self.accumulators.transit_bytes + self._local_sums.nbytes
        copy_bytes = self.cache.nbytes + self._workspace.nbytes
        return copy_bytes + gradient_bytes + (self._streamer.nbytes if self._streamer else 0)

    def share_out(self, limit_bytes: int | None = None) -> None:
        """Divide a new limit, or else the last one, among its users. It shrinks to what the device's budget leaves."""
        self.limit_bytes = self.limit_bytes if limit_bytes is None else limit_bytes
        nbytes = max(0, min(self.limit_bytes, self._ledger.free(Tier.DEVICE)))
        self.accumulators.transit_limit_bytes = min(nbytes // 4, MOST_TRANSIT_BYTES)
        self.cache.limit_bytes = nbytes - self.accumulators.transit_limit_bytes
        if self._streamer is not None:
            self._streamer.limit_bytes = TileStreamer.share_of(nbytes)
            self.cache.limit_bytes -= self._streamer.limit_bytes
        self.cache.limit_bytes = max(0, self.cache.limit_bytes - self._lent_bytes)
        self.cache.shrink(self.cache.limit_bytes)
        self._local_sums.limit_bytes = self.cache.limit_bytes
        if self._local_sums.nbytes and self._local_sums.nbytes + self.cache.nbytes > self.cache.limit_bytes:
            self._local_sums.offload()

    @contextmanager
    def for_own_step(self, unaliased: Container[Hashable]) -> Iterator[None]:
        """Open the workspace, with most of the cache's room. Collective."""
        try:
            self._lent_bytes = int(self.cache.limit_bytes * _WORKSPACE_SHARE)
            self.share_out()
            self._workspace.open(self._lent_bytes, unaliased)
            yield
            self._workspace.close()
        finally:
            self._lent_bytes = 0
            self.share_out()

    def release(self) -> None:
        """Free the cached weights and other copies, the local sums and the streamer's buffers."""
        self.cache.shrink(0)
        self._workspace.release()
        self._local_sums.offload()
        if self._streamer is not None:
            self._streamer.release()
