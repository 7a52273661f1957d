"""Moves bytes between memory and files: by the queue in `csrc`, or without it by plain calls, one at a time."""

import ctypes
import errno
import os
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple, Protocol

BLOCK_BYTES = 4096
_REQUESTS_IN_FLIGHT = 16


class Segment(NamedTuple):
    descriptor: int
    offset: int
    address: int
    nbytes: int


class FileQueue(Protocol):
    def transfer(self, segments: Sequence[Segment], is_write: bool) -> int:
        """Block until all are done. Return 0, or the first errno."""


class PlainQueue:
    """The fallback queue, with blocking reads and writes. They are not aligned, so it cannot use `O_DIRECT`."""

    def transfer(self, segments: Sequence[Segment], is_write: bool) -> int:
        move = os.pwritev if is_write else os.preadv
        try:
            for descriptor, offset, address, nbytes in segments:
                left = memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")
                while left:
                    if not (moved := move(descriptor, [left], offset + nbytes - len(left))):
                        return errno.EIO  # The file has been cut short.
                    left = left[moved:]
        except OSError as error:
            return error.errno or errno.EIO
        return 0


def open_queue(disks: int) -> FileQueue:
    try:
        return import_module("lightning_zero3._native").DiskQueue(_REQUESTS_IN_FLIGHT * disks)
    except ImportError:
        return PlainQueue()
