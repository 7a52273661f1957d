"""Host memory for activations: the rank's own, page-locked for a GPU, and reused from batch to batch."""

from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.shards.allocator import Allocator
from lightning_zero3.storage.tiers import Receipt

_ALIGNMENT_BYTES = 256


class HostPool:
    """Hands out consecutive pieces of slabs. A slab is free again when no piece of it is alive."""

    def __init__(self, allocator: Allocator, slab_bytes: int) -> None:
        self._allocator, self._slab_bytes = allocator, slab_bytes + -slab_bytes % _ALIGNMENT_BYTES
        self._slabs: list[tuple[Tensor, Receipt]] = []
        self._current, self._used_bytes = -1, self._slab_bytes

    @property
    def is_empty(self) -> bool:
        return not self._slabs

    def take(self, nbytes: int) -> list[Tensor] | None:
        """Return pieces of that many bytes in all, or None if the host has no room."""
        pieces = []
        while nbytes > 0:
            if self._used_bytes == self._slab_bytes and not self._open_slab():
                return None
            pieces.append(piece := self._slabs[self._current][0][self._used_bytes :][:nbytes])
            self._used_bytes += len(piece) + -len(piece) % _ALIGNMENT_BYTES
            nbytes -= len(piece)
        return pieces

    def release(self) -> None:
        """Give the free slabs back. No copy may be running."""
        self._slabs = [entry for entry in self._slabs if not torch_private.has_memory_to_itself(entry[0])]
        self._current, self._used_bytes = -1, self._slab_bytes

    def _open_slab(self) -> bool:
        count = len(self._slabs)
        in_turn = ((self._current + step) % count for step in range(1, count + 1))
        index = next((index for index in in_turn if torch_private.has_memory_to_itself(self._slabs[index][0])), count)
        if index == count:
            if (new := self._allocator.for_activations(self._slab_bytes)) is None:
                return False
            self._slabs.append(new)
        self._current, self._used_bytes = index, 0
        return True
