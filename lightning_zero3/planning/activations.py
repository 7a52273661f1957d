"""How much of a batch's activations `offload_activations="auto"` sends to the host.

They go last, after all else that we hold, and only if the batch would not fit without that. `Demand` counts them
wherever they are, so it always tells what a batch needs unaided.
"""

from functools import cached_property

from torch import nn

from lightning_zero3.activations.offload import ActivationOffload, attributes_lost_by
from lightning_zero3.planning.demand import Demand

# Shares of the device.
_WATCHED_FROM = 0.25  # In a batch of which nothing is known. What it has saved until then cannot leave.
_MOST_UNMEASURED = 0.75  # Compiled code cannot retry an allocation, so a new batch is kept below this.
_EACH_RESCUE = 0.1  # Running out stalls the device, so it should not happen for every layer.

_PATIENCE_STEPS = 20


class ActivationPlan:
    def __init__(self, offload: ActivationOffload, demand: Demand, module: nn.Module, is_auto: bool) -> None:
        self._offload, self._demand, self._module, self._is_auto = offload, demand, module, is_auto
        self._most_bytes = self._earlier_most_bytes = self._idle_steps = 0

    @property
    def is_in_use(self) -> bool:
        return self._is_auto and self._offload.is_in_use

    @property
    def relief_bytes(self) -> int:
        """What the present batch can be trusted to have on the host at its peak."""
        return int(min(self._offload.wanted_bytes, max(self._most_bytes, self._earlier_most_bytes)))

    @cached_property
    def _hooks_could_show(self) -> bool:
        """A custom backward may read what the program has put on a parameter. Nobody has asked us to risk that."""
        trained = (parameter for parameter in self._module.parameters() if parameter.requires_grad)
        return any(not name.startswith("_") for parameter in trained for name in attributes_lost_by(parameter))

    def host_bytes(self) -> int:
        """Return what is on the host now, of what counts as the program's demand."""
        self._most_bytes = max(self._most_bytes, nbytes := self._offload.host_bytes * self._is_auto)
        return nbytes

    def adjust(self, is_familiar: bool, capacity: int, least_spare_bytes: int, wanted_spare_bytes: int) -> None:
        """Call when a batch starts, and when it outgrows what was expected."""
        if not self._is_auto:
            return
        needed = self._demand.batch_bytes
        if is_familiar:
            excess = needed + wanted_spare_bytes - capacity if needed + least_spare_bytes > capacity else 0
        else:
            excess = needed - int(_MOST_UNMEASURED * capacity)
        may_not_fit = excess > 0 or (self._demand.is_unknown and needed > _WATCHED_FROM * capacity)
        if may_not_fit and not self._hooks_could_show and self._offload.watch():
            self._offload.wanted_bytes = max(self._offload.wanted_bytes, excess)
            self._offload.send()

    def rescue(self, capacity: int) -> bool:
        return self._offload.evict(max(1, int(_EACH_RESCUE * capacity)))

    def end_step(self) -> None:
        self._idle_steps = 0 if self._most_bytes else self._idle_steps + 1
        self._most_bytes, self._earlier_most_bytes = 0, self._most_bytes or self._earlier_most_bytes
        if self._is_auto and self._idle_steps > _PATIENCE_STEPS:
            self._offload.release()

    def close(self) -> None:
        self._offload.rescue = lambda: False
