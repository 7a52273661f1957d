"""Host copies of the gradient sums that are on the device while their optimizer state is not.

With accumulation, a sum is touched in every batch and state once a step, so sums get the device first. The CPU then
needs each such sum once a step. It is copied during the last backward, which is guessed from the step before.
"""

from collections import Counter
from collections.abc import Callable

from lightning_zero3.shards.chunk import Chunk
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage.streams import Transfer
from lightning_zero3.storage.tiers import Tier


class Mirrors:
    def __init__(self, store: ShardStore, announce: Callable[[Chunk], None]) -> None:
        """`announce` is called as a mirror is overwritten."""
        self._store, self._announce = store, announce
        self._buffers: dict[Chunk, FlatBuffer] = {}
        self._current: dict[Chunk, Transfer] = {}  # The copies that no change to the sum has followed.
        self._additions, self._last_additions = Counter[Chunk](), Counter[Chunk]()

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self._buffers

    @property
    def nbytes(self) -> int:
        return sum(mirror.nbytes for mirror in self._buffers.values())

    def note_addition(self, chunk: Chunk, total: FlatBuffer) -> None:
        self.invalidate(chunk)
        self._additions[chunk] += 1
        if self._additions[chunk] == self._last_additions[chunk] and self._fits(chunk, total):
            self._copy(chunk, total)

    def invalidate(self, chunk: Chunk) -> None:
        self._current.pop(chunk, None)

    def for_update(self, chunk: Chunk, total: FlatBuffer, wanted: bool) -> FlatBuffer:
        """Return what a chunk's update should read: a mirror if one is `wanted` and the host has room, else `total`.

        The device must be idle.
        """
        self._last_additions[chunk] = self._additions.pop(chunk, 0)
        if not wanted or not self._fits(chunk, total):
            self.drop(chunk)
            if not wanted or total.tier is not Tier.DEVICE or (mirror := self._store.allocate_staging(total)) is None:
                return total
            self._buffers[chunk] = mirror
        if chunk not in self._current:
            self._copy(chunk, total)
            self._store.streams.drain("an update reads a gradient's copy")
        self.invalidate(chunk)
        return self._buffers[chunk]

    def drop(self, chunk: Chunk) -> None:
        if chunk in self._buffers:
            self._store.reader.wait(self._buffers[chunk])
            self._store.streams.drain("a gradient's copy is freed")
            self.invalidate(chunk)
            del self._buffers[chunk]

    def drop_all(self) -> None:
        for chunk in list(self._buffers):
            self.drop(chunk)

    def _fits(self, chunk: Chunk, total: FlatBuffer) -> bool:
        return chunk in self._buffers and total.tier is Tier.DEVICE and self._buffers[chunk].dtype == total.dtype

    def _copy(self, chunk: Chunk, total: FlatBuffer) -> None:
        self._announce(chunk)
        self._store.reader.wait(mirror := self._buffers[chunk])
        self._current[chunk] = self._store.streams.offload(mirror.memory, total.memory)
