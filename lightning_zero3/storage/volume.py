"""A rank's disk space: one unlinked file in each folder, striped into one range of bytes.

The files have no names from the start, so runs can share a folder, and nothing stays behind however a process ends.
"""

import ctypes
import errno
import fcntl
import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from lightning_zero3.ops.files import BLOCK_BYTES, PlainQueue, Segment, open_queue
from lightning_zero3.storage.sizes import format_bytes

STRIPE_BYTES = 1 << 20
_REMEDIES = {
    errno.ENOENT: "Create the folder, or give another `nvme_path`.",
    errno.ENOSPC: "Free some space, add a folder on another disk to `nvme_path`, or allow more `host_memory`.",
    errno.EIO: "The disk may be failing. Resume from the last checkpoint, with another `nvme_path`.",
}


class Volume:
    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders, self._queue = folders, open_queue(len(folders))
        self._files: list[IO[bytes]] = []
        self.buffered: list[Path] = []  # Where the page cache could not be bypassed.
        for folder in folders:
            with _explaining("open a file", [folder]):
                self._files.append(tempfile.TemporaryFile(buffering=0, dir=folder))  # noqa: SIM115
            weakref.finalize(self, self._files[-1].close).atexit = False
        self._size = self._used_end = 0  # All beyond `_used_end` is still zero.
        self._holes: list[tuple[int, int]] = []  # Their starts and ends, in order.
        self._released: deque[tuple[int, int]] = deque()  # A finalizer may run anywhere, so it takes no lock.
        self._lock = threading.Lock()
        self.reserve(1)
        for folder, file in zip(folders, self._files, strict=True):
            if isinstance(self._queue, PlainQueue) or not self._go_direct(file):
                self.buffered.append(folder)

    def free_bytes(self) -> int:
        """Return how much the volume can grow. Stripes are even, so the fullest disk sets the limit."""
        disks = [folder.stat().st_dev for folder in self.folders]
        shares = (shutil.disk_usage(f).free // disks.count(disk) for f, disk in zip(self.folders, disks, strict=True))
        return min(shares) * len(disks)

    def reserve(self, more_bytes: int) -> None:
        """Claim the disk's blocks for that many more bytes now, so that no write can find it full."""
        row_bytes = STRIPE_BYTES * len(self._files)
        size = -(-(self._used_end + more_bytes) // row_bytes) * row_bytes
        if size > self._size:
            for folder, file in zip(self.folders, self._files, strict=True):
                with _explaining(f"reserve {format_bytes(size / len(self._files))}", [folder]):
                    _allocate(file.fileno(), self._size // len(self._files), size // len(self._files))
            self._size = size

    def take(self, nbytes: int) -> tuple[int, bool]:
        """Allocate `nbytes`. Return their offset, and whether they are known to be zero."""
        nbytes += -nbytes % BLOCK_BYTES
        with self._lock:
            self._merge_released()
            for index, (start, end) in enumerate(self._holes):
                if end - start >= nbytes:
                    self._holes[index : index + 1] = [(start + nbytes, end)] * (end - start > nbytes)
                    return start, False
            self.reserve(nbytes)
            self._used_end += nbytes
            return self._used_end - nbytes, True

    def release(self, offset: int, nbytes: int) -> None:
        self._released.append((offset, offset + nbytes + -nbytes % BLOCK_BYTES))

    def transfer(self, offset: int, address: int, nbytes: int, is_write: bool) -> None:
        if error := self._queue.transfer(list(self._segments(offset, address, nbytes)), is_write):
            with _explaining("write" if is_write else "read", self.folders):
                raise OSError(error, os.strerror(error))

    def _segments(self, offset: int, address: int, nbytes: int) -> Iterator[Segment]:
        while nbytes:
            stripe, inside = divmod(offset, STRIPE_BYTES)
            row, column = divmod(stripe, len(self._files))
            length = nbytes if len(self._files) == 1 else min(nbytes, STRIPE_BYTES - inside)
            yield Segment(self._files[column].fileno(), row * STRIPE_BYTES + inside, address, length)
            offset, address, nbytes = offset + length, address + length, nbytes - length

    def _merge_released(self) -> None:
        if not self._released:
            return
        holes, self._holes = sorted(self._holes + [self._released.pop() for _ in range(len(self._released))]), []
        for start, end in holes:
            touches = self._holes and self._holes[-1][1] == start
            self._holes.append((self._holes.pop()[0] if touches else start, end))

    def _go_direct(self, file: IO[bytes]) -> bool:
        """Try to turn on `O_DIRECT`. It is tested by a write, since some file systems accept the flag and then fail."""
        flags, probe = fcntl.fcntl(file, fcntl.F_GETFL), ctypes.create_string_buffer(BLOCK_BYTES)
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
            if not self._queue.transfer([Segment(file.fileno(), 0, ctypes.addressof(probe), BLOCK_BYTES)], True):
                return True
        fcntl.fcntl(file, fcntl.F_SETFL, flags)
        return False


def _allocate(descriptor: int, start: int, end: int) -> None:
    """Reserve a file's blocks. `O_DIRECT` is off meanwhile, since glibc may fall back on one-byte writes."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags & ~os.O_DIRECT)
    try:
        os.posix_fallocate(descriptor, start, end - start)
    except OSError:
        os.ftruncate(descriptor, start)  # A failed attempt keeps what it got, and the disk would stay full.
        raise
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


@contextmanager
def _explaining(action: str, folders: Sequence[Path]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = " or ".join(repr(str(folder)) for folder in folders)
        remedy = _REMEDIES.get(error.errno or 0, "Give an `nvme_path` that is a writable folder on a local disk.")
        raise OSError(error.errno, f"The disk tier could not {action} in {where}: {error.strerror}. {remedy}") from None
