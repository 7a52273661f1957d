"""Counts the collectives that this rank has launched, the program's and ours.

Note [Launch order]
NCCL needs every rank to launch its collectives in one order, across all groups, and the program has collectives of its
own. So each message of an exchange carries its rank's `Position`. The ranks are *in step* if each has launched the
same collectives, and only then does a gather run on the devices. Otherwise the shards cross through the host.
Backward launches its reductions without an exchange only where earlier ones held no collective of the program's.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from lightning_zero3.torch_private import collectives

# What has been launched on each group since the ranks last met, by the group's name and size.
Position = dict[tuple[str, int], int]

host_groups: weakref.WeakSet[Any] = weakref.WeakSet()  # Ours on gloo. Threads use them at any time.
device_groups: weakref.WeakSet[Any] = weakref.WeakSet()  # Ours for weights and gradients.


class Launches:
    def __init__(self) -> None:
        self._at_meeting = _counts()

    def note_meeting(self) -> None:
        self._at_meeting = _counts()

    def position(self) -> Position:
        before = self._at_meeting
        return {key: since for key, count in _counts().items() if (since := count - before.get(key, 0))}

    def is_ahead_of(self, theirs: Position) -> bool:
        return any(count > theirs.get(key, 0) for key, count in self.position().items())


def are_in_step(positions: Sequence[Position | None]) -> bool:
    """None stands for a rank that cannot launch anything now."""
    reports = Counter(report for position in positions for report in (position or {}).items())
    return None not in positions and all(ranks == size for ((_, size), _), ranks in reports.items())


def launched_by_program() -> int:
    ours = {group.group_name for group in device_groups}
    return sum(count for (name, _), count in _counts().items() if name not in ours)


def is_nccl(group: Any) -> bool:
    return group in collectives.process_groups() and "nccl" in dist.get_backend_config(group)


def _counts() -> Position:
    counts: Position = {}
    for group in collectives.process_groups():
        if group not in host_groups:
            with suppress(RuntimeError):  # Only gloo, NCCL and UCC count.
                counts[group.group_name, group.size()] = collectives.launched(group)
    return counts
