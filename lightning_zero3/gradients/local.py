"""A rank's own sums of whole gradients, kept within a window of accumulation so that the ranks reduce once a step."""

from collections.abc import Collection, Iterable

from torch import Tensor

from lightning_zero3.gradients.accumulators import Accumulators
from lightning_zero3.shards.chunk import Slot
from lightning_zero3.storage.tiers import HOST


class LocalSums:
    def __init__(self, accumulators: Accumulators) -> None:
        self._accumulators = accumulators
        self.sums: dict[Slot, Tensor] = {}  # Flat.
        self.nbytes = 0  # On the device.
        self.limit_bytes = 0  # For these and the whole weights together. A cached weight saves more, and comes first.

    def would_fit(self, slots: Collection[Slot], trainable: Iterable[Slot]) -> bool:
        weight_bytes = sum(chunk.weight.nbytes for chunk in {slot.chunk for slot in slots})
        sum_bytes = sum(slot.span.numel * self._accumulators.sum_dtype(slot.chunk).itemsize for slot in trainable)
        return weight_bytes + sum_bytes <= self.limit_bytes

    def add(self, slot: Slot, gradient: Tensor) -> None:
        earlier = self.pop(slot)  # Any operator may set off `offload`.
        if earlier is None:
            total = gradient.to(self._accumulators.sum_dtype(slot.chunk))
        else:
            total = earlier.to(gradient.device).add_(gradient)
        self.sums[slot] = total
        self.nbytes += self._device_bytes(slot, total)

    def pop(self, slot: Slot) -> Tensor | None:
        if (total := self.sums.pop(slot, None)) is not None:
            self.nbytes -= self._device_bytes(slot, total)
        return total

    def offload(self) -> None:
        """Give the device's memory back."""
        for slot, total in list(self.sums.items()):
            self.sums[slot] = total.to(HOST)
        self.nbytes = sum(self._device_bytes(slot, total) for slot, total in self.sums.items())

    def _device_bytes(self, slot: Slot, total: Tensor) -> int:
        return total.nbytes if total.device == slot.chunk.store.device else 0
