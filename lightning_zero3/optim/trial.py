"""Finds out whether streaming helps the CPU on this machine, by trying the other way for one step now and then. Pure.

Both routes read the host's memory. Where that is the limit, and not the cores, streaming only gets in the way: on an
H100 with 16 cores it made steps 5 to 23% slower, although each route's own rate looked good.
"""

from typing import NamedTuple

_FIRST_TRIAL_STEP = 2  # The steps before it still allocate and compile.
_FIRST_PAUSE_STEPS, _LONGEST_PAUSE_STEPS = 32, 512
_WORTHWHILE = 0.9


class Cost(NamedTuple):
    """Of one step."""

    update_s: float  # For each offloaded element, until the last was done.
    step_s: float  # It shows what fetches lost, but varies with the batch.


class Trial:
    def __init__(self) -> None:
        self.pays = False
        self._step, self._trial_step, self._pause = 0, _FIRST_TRIAL_STEP, _FIRST_PAUSE_STEPS
        self._tried = Cost(0, 0)

    @property
    def streams(self) -> bool:
        """In the present step."""
        return self.pays != (self._step == self._trial_step)

    def end_step(self, cost: Cost) -> None:
        if self._step == self._trial_step:
            self._tried = cost
        elif self._step > self._trial_step:
            streamed, alone = (cost, self._tried) if self.pays else (self._tried, cost)
            self.pays = streamed.update_s < _WORTHWHILE * alone.update_s and streamed.step_s < alone.step_s
            self._trial_step += self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_STEPS)
        self._step += 1
