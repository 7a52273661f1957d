"""What is known of a parameter's summed gradient, besides its buffer: a norm, and a pending scale and bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lightning_zero3.ops.master import master_dtype


@dataclass(slots=True)
class Sum:
    """A parameter's gradient: what its buffer holds, times `scale`, clamped to plus or minus `bound`."""

    # Of what this rank's shard holds. Valid once the accumulators are drained, and None until someone asks for it.
    norm: Tensor | float | None = 0.0
    bound: float = math.inf
    _scale: float = 1.0
    _late_factor: Callable[[], float] | None = None

    @property
    def scale(self) -> float:
        """It may wait for the device. See `multiply_later`."""
        if self._late_factor is not None:
            self._scale, self._late_factor = self._scale * self._late_factor(), None
        return self._scale

    @property
    def is_pending(self) -> bool:
        return self.scale != 1 or self.bound != math.inf

    def settled(self, values: Tensor) -> Tensor:
        """Return a copy of what the buffer holds, in full precision, with the scale and bound applied."""
        return self.apply_to(values.to(master_dtype(values.dtype), copy=True))

    def apply_to(self, values: Tensor) -> Tensor:
        if self.scale != 1:
            values.mul_(self.scale)
        return values if self.bound == math.inf else values.clamp_(-self.bound, self.bound)

    def multiply(self, factor: float) -> None:
        self._scale = self.scale * factor
        if self.bound != math.inf:
            self.bound *= factor

    def multiply_later(self, factor: Callable[[], float]) -> None:
        """As `multiply`, for a sum without a bound. `factor` is called when the scale is first needed."""
        self._scale, self._late_factor = self.scale, factor
