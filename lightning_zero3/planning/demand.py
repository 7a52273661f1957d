"""Learns how much device memory the user's program needs for itself: activations, and whatever else it holds. Pure."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from torch import Tensor

Size = tuple[int, ...]

_FIRST_PATIENCE_STEPS = 20
_MOST_OBJECTS = 10_000  # A batch may refer to its whole dataset.


class Demand:
    """A peak counts for some steps after it was last reached, so that rare long batches do not cost speed forever."""

    def __init__(self) -> None:
        self._growths: defaultdict[Hashable, dict[Size, int]] = defaultdict(dict)  # Of memory, by stage and batch.
        self._entry: tuple[dict[Size, int], Size] = {(): 0}, ()
        self._level = self._growth = self._expected = self._guess = self._peak = self._earlier_peak = 0
        self._steps, self._patience_steps = 0, _FIRST_PATIENCE_STEPS

    @property
    def nbytes(self) -> int:
        return max(self._guess, self._peak, self._earlier_peak)

    @property
    def transient_bytes(self) -> int:
        """The part that comes and goes."""
        return max(0, self.nbytes - self._level)

    @property
    def batch_bytes(self) -> int:
        """What the present batch needs, as far as is known."""
        return max(self._expected, self._level + self._growth)

    @property
    def is_unknown(self) -> bool:
        """Whether no batch of the present stage has been measured, so that there is not even a guess."""
        return not self._entry[0]

    def begin(self, stage: Hashable, size: Size, level: int) -> bool:
        """A batch starts with `level` bytes in use. Say whether one at least as large has been measured."""
        growths, self._level, self._guess, self._growth = self._growths[stage], level, 0, 0
        covering = [known for known in growths if _ratio(size, known) <= 1]
        if covering:
            size = min(covering, key=growths.__getitem__)
            self._peak = max(self._peak, level + growths[size])
        else:  # Erring on the high side costs one slow step, and compiled code cannot retry an allocation.
            self._guess = level + int(min((n * _ratio(size, known) for known, n in growths.items()), default=0))
        self._entry, self._expected = (growths, size), self._guess or level + growths.get(size, 0)
        return bool(covering)

    def observe(self, nbytes: int, by_batch: bool) -> None:
        """That much was in use, during the batch or in a hook after it."""
        self._peak = max(self._peak, nbytes)
        if by_batch:
            self._growth = max(self._growth, nbytes - self._level)
            if self._entry[1] in self._entry[0]:
                self.complete()

    def complete(self) -> None:
        """The batch has been through all its passes. One that was skipped or has failed says little of its size."""
        growths, size = self._entry
        growths[size] = max(growths.get(size, 0), self._growth)

    def end_step(self) -> None:
        self._guess, self._steps = 0, self._steps + 1
        if self._steps > self._patience_steps:
            self._steps, self._earlier_peak, self._peak = 0, self._peak, 0

    def grow_patient(self) -> None:
        """Call when forgetting a peak has cost a round trip of state, so that a recurring one stops doing so."""
        self._patience_steps *= 2


def size_of(batch: Any) -> Size:
    """Its elements, and its longest extent on each of the first axes: attention grows faster than the tokens do."""
    shapes = list(_shapes(batch))
    longest = (max((shape[axis] for shape in shapes if len(shape) > axis), default=0) for axis in range(3))
    return sum(map(math.prod, shapes)), *longest


def _shapes(batch: Any) -> Iterator[Size]:
    waiting, budget = deque([batch]), _MOST_OBJECTS
    while waiting and (budget := budget - 1):
        item = waiting.popleft()
        with suppress(Exception):  # A batch may be of any class, and what we cannot size is left to the watch.
            if isinstance(item, Tensor) and item.is_nested:
                yield (item.numel(),)
            elif hasattr(type(item), "shape") and isinstance(item.shape, tuple):
                yield tuple(map(int, item.shape))
            elif isinstance(item, str | bytes) or (isinstance(item, list) and isinstance(item[0], int | float)):
                yield (len(item),)
            elif isinstance(item, Mapping | list | tuple):
                waiting.extend(islice(item.values() if isinstance(item, Mapping) else item, budget))
            elif not isinstance(item, Iterator) and not callable(item):
                waiting.extend(vars(item).values())


def _ratio(size: Size, known: Size) -> float:
    return max(ours / max(theirs, 1) if ours > theirs else 1 for ours, theirs in zip(size, known, strict=True))
