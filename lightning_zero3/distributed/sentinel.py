"""Frees a GPU whose collectives wait for a rank that has failed.

NCCL's kernels spin until their peers come, and the program may be blocked behind one, where no wait of ours can end it.
"""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from functools import partial

import torch

from lightning_zero3.distributed.launches import device_groups, is_nccl
from lightning_zero3.distributed.watchdog import Watchdog
from lightning_zero3.torch_private import collectives

_LOOK_EVERY_S = 0.5
_STUCK_S = 3.0

_logger = logging.getLogger(__name__)


class Sentinel:
    """A thread that looks out for other ranks' failures, for as long as this object lives."""

    def __init__(self, watchdog: Watchdog, device: torch.device) -> None:
        stopped = threading.Event()
        arguments = watchdog, device, stopped
        threading.Thread(target=_look_out, args=arguments, name="zero3-sentinel", daemon=True).start()
        weakref.finalize(self, stopped.set)


def abort_collectives(device: torch.device) -> None:
    """Abort our NCCL groups, and the program's too if the device is still stuck then."""
    ours = [group for group in device_groups if is_nccl(group)]
    for group in ours:
        device_groups.discard(group)
    if ours and not _finish_in_time([*(group.abort for group in ours), partial(torch.cuda.synchronize, device)]):
        others = [group for group in collectives.process_groups() if is_nccl(group) and group not in ours]
        _finish_in_time(group.abort for group in others)


def _look_out(watchdog: Watchdog, device: torch.device, stopped: threading.Event) -> None:
    while not stopped.wait(_LOOK_EVERY_S):
        cause = watchdog.failure_elsewhere() or watchdog.frozen_rank(_LOOK_EVERY_S)
        # While the device is not stuck, the main thread notices by itself, or needs the other rank no more.
        if cause and not _finish_in_time([partial(torch.cuda.synchronize, device)]) and not stopped.is_set():
            error = RuntimeError(f"Rank {watchdog.rank} was waiting for its GPU, but {cause}")
            watchdog.note_threads_failure(error)
            _logger.error(error)  # The main thread may meet NCCL's own error first.
            abort_collectives(device)
            return


def _finish_in_time(jobs: Iterable[Callable[[], object]]) -> bool:
    """Run the jobs all at once: one abort can wait for a kernel that only another ends."""
    threads = [threading.Thread(target=job, name="zero3-abort", daemon=True) for job in jobs]
    deadline = time.monotonic() + _STUCK_S
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)
