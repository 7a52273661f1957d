"""Puts off SLURM's requeue signal until the ranks are between two batches.

Lightning saves from inside the signal's handler, which interrupts each rank somewhere else: in an update that has
reached half the chunks, or in a collective.
"""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment

from lightning_zero3.distributed.world import World
from lightning_zero3.plugins.lightning_private import SignalHandlers


class _Postponed:
    def __init__(self, handler: Callable[[int, Any], object]) -> None:
        self.handler, self.is_due = handler, False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_due = True


def postpone_requeue(environment: ClusterEnvironment | None) -> None:
    """Replace Lightning's requeue handler by one that only notes the signal. Lightning resets it when the run ends."""
    if (number := _signal_of(environment)) is not None and threading.current_thread() is threading.main_thread():
        handler = signal.getsignal(number)
        if isinstance(handler, SignalHandlers):
            signal.signal(number, _Postponed(handler))


def serve_requeue(environment: ClusterEnvironment | None, join_world: Callable[[], World]) -> None:
    """If the signal has come to any rank, save and requeue on all. Collective."""
    if (number := _signal_of(environment)) is None:
        return
    postponed = signal.getsignal(number)
    if isinstance(postponed, _Postponed) and any(join_world().exchange("the check for a requeue", postponed.is_due)):
        postponed.handler(number, None)
        postponed.is_due = False  # Only now: the same signal may reach this rank later than another.


def _signal_of(environment: ClusterEnvironment | None) -> int | None:
    requeues = isinstance(environment, SLURMEnvironment) and environment.auto_requeue
    return environment.requeue_signal if requeues else None  # type: ignore[union-attr]
