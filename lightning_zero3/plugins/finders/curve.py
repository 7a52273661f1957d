"""Chooses a learning rate from a range test's losses. Pure.

The losses are smoothed against the logarithm of the rate. The choice lies a little before the bottom of that curve,
and only if the fall to there is far larger than the noise between batches could make it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

LEAST_POINTS = 20
_WIDTH_DECADES = 0.25  # The smoothing's standard deviation.
_MOST_OF_THE_FALL = 0.9  # The bottom starts here. A loss that stays low has no single least point.
_SAFETY = 4  # At the bottom, the rate is already too high for a long run.
_BEFORE_THE_FALL_DECADES = 1.5
_LEAST_SHARE = 0.005  # Of the loss, for a fall to matter.
_SIGNIFICANT, _CERTAIN = 3.5, 6.0  # In standard errors.
_BLOWN_UP_POINTS = 3


def has_blown_up(losses: Sequence[float]) -> bool:
    """Whether the latest losses are not finite, or far above the first ones."""
    if not math.isfinite(losses[-1]) or len(losses) < LEAST_POINTS:
        return not math.isfinite(losses[-1])
    first = np.array(losses[: LEAST_POINTS // 2])
    return bool(min(losses[-_BLOWN_UP_POINTS:]) > first.mean() + max(abs(first.mean()), 5 * first.std()))


@dataclass(frozen=True)
class Curve:
    rates: np.ndarray
    losses: np.ndarray  # Finite.

    def less_the_noise_of(self, control: "Curve") -> "Curve":
        """Take out what each batch contributes. `control` has the same batches' losses, on weights that never move."""
        count = min(len(self.losses), len(control.losses))
        noise = control.losses[:count] - control.losses[:count].mean()
        paired = Curve(self.rates[:count], self.losses[:count] - noise)
        # A loader that cannot be rewound gives other batches the second time.
        is_better = count >= LEAST_POINTS and paired.losses[:LEAST_POINTS].std() < self.losses[:LEAST_POINTS].std()
        return paired if is_better else self

    @property
    def smoothed(self) -> np.ndarray:
        return self._weights @ self.losses

    @property
    def is_certain(self) -> bool:
        return self.significance > _CERTAIN

    @cached_property
    def significance(self) -> float:
        """The fall in standard errors, or 0 if it is too small to matter."""
        if (fall := self._level - self.smoothed[self._least]) <= _LEAST_SHARE * abs(self._level):
            return 0.0
        steps = np.abs(np.diff(self.losses[: self._least + 2]))
        # Normal noise has neighbours that are 2 / sqrt(pi) deviations apart. It may grow with the rate.
        noise = max(steps.mean(), steps[-LEAST_POINTS // 2 :].mean()) * math.sqrt(math.pi) / 2
        error = noise * math.sqrt(np.square(self._weights[self._least]).sum() + 1 / self._flat_points)
        return float(fall / error) if error else math.inf

    @property
    def choice(self) -> float | None:
        """None if the loss does not fall."""
        if self.significance < _SIGNIFICANT:
            return None
        smoothed = self.smoothed[: self._least + 1]
        is_above = smoothed > self._level - _MOST_OF_THE_FALL * (self._level - smoothed[-1])
        return float(self.rates[np.flatnonzero(is_above)[-1] + 1]) / _SAFETY

    @cached_property
    def _weights(self) -> np.ndarray:
        decades = np.log10(self.rates)
        weights = np.exp(-0.5 * np.square((decades[:, None] - decades) / _WIDTH_DECADES))
        return weights / weights.sum(1, keepdims=True)

    @cached_property
    def _least(self) -> int:
        return LEAST_POINTS // 2 + int(self.smoothed[LEAST_POINTS // 2 :].argmin())

    @property
    def _flat_points(self) -> int:
        is_early = self.rates < self.rates[self._least] / 10**_BEFORE_THE_FALL_DECADES
        return max(int(is_early.sum()), LEAST_POINTS // 2)

    @property
    def _level(self) -> float:
        return float(self.losses[: self._flat_points].mean())
