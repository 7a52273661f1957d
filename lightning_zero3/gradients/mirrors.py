"""Keeps up the host's mirrors of the gradient sums that are on the device while their optimizer state is not.

With accumulation, a sum is touched in every batch and state once a step, so sums get the device first. The CPU then
needs each such sum once a step. It is copied during the last backward, which is guessed from the step before.
"""

import weakref
from collections import Counter
from collections.abc import Callable

from lightning_zero3.shards.chunk import Chunk
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage.streams import Transfer


class SumMirrors:
    def __init__(self, store: ShardStore, announce: Callable[[Chunk], None]) -> None:
        """`announce` is called as a mirror is overwritten."""
        self._store, self._announce = store, announce
        # By mirror, the copies that no change to the sum has followed.
        self._current: weakref.WeakKeyDictionary[FlatBuffer, Transfer] = weakref.WeakKeyDictionary()
        self._additions, self._last_additions = Counter[int](), Counter[int]()  # By the chunk's index.

    def note_addition(self, chunk: Chunk, total: FlatBuffer) -> None:
        self.invalidate(total)
        self._additions[chunk.index] += 1
        if total.mirror is not None and self._additions[chunk.index] == self._last_additions[chunk.index]:
            self._copy(chunk, total, total.mirror)

    def invalidate(self, total: FlatBuffer) -> None:
        if total.mirror is not None:
            self._current.pop(total.mirror, None)

    def for_update(self, chunk: Chunk, total: FlatBuffer, wanted: bool) -> FlatBuffer:
        """Return what a chunk's update should read: a mirror if one is `wanted` and the host has room, else `total`.

        The device must be idle.
        """
        self._last_additions[chunk.index] = self._additions.pop(chunk.index, 0)
        if (mirror := self._store.mirror(total, wanted)) is None:
            return total
        if mirror not in self._current:
            self._copy(chunk, total, mirror)
            self._store.streams.drain("an update reads a gradient's mirror")
        self.invalidate(total)
        return mirror

    def _copy(self, chunk: Chunk, total: FlatBuffer, mirror: FlatBuffer) -> None:
        self._announce(chunk)
        self._store.reader.wait(mirror)
        self._current[mirror] = self._store.streams.offload(mirror.memory, total.memory)
