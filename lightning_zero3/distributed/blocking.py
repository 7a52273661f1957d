"""Makes the host wait where the program's stream waits for NCCL.

A rank whose host ran on could block inside the CUDA driver: in `.cpu()`, or to load a kernel. That also blocks its read
server's copies. If the collective is waiting for a rank that first reads a sharded tensor alone, neither would go on.
A host that waits for a stream leaves the driver free.
"""

import weakref
from contextlib import ExitStack
from typing import Any

import torch

from lightning_zero3.distributed.launches import device_groups, is_nccl
from lightning_zero3.torch_private import collectives

_present: "weakref.WeakSet[BlockingCollectives]" = weakref.WeakSet()


class BlockingCollectives:
    """In force for as long as this object lives. Runs may overlap, so they share it."""

    def __init__(self) -> None:
        changes = ExitStack()
        changes.enter_context(collectives.after_each_wait(_is_the_programs, _wait_for_stream))
        weakref.finalize(self, changes.close)
        _present.add(self)

    @classmethod
    def shared(cls) -> "BlockingCollectives":
        return next(iter(_present), None) or cls()


def _is_the_programs(group: Any) -> bool:
    return group not in device_groups and is_nccl(group)


def _wait_for_stream() -> None:
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()
