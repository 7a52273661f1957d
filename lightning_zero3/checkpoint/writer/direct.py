"""Writes a file from start to end on another thread, so that the disk works while the next bytes are prepared.

Full buffers bypass the page cache. That spares a copy into fresh pages, and leaves `fsync` almost nothing to wait for.
"""

import errno
import fcntl
import io
import os
from collections import deque
from concurrent.futures import Future
from typing import Any

import numpy as np

from lightning_zero3.checkpoint.writer.pool import Pool
from lightning_zero3.storage.host import map_memory

BUFFER_BYTES = 16 << 20
_BUFFERS = 3  # One is being written, one is ready, and one is being filled.


class DirectFile(io.RawIOBase):
    """Appends to an empty file. A write's failure is raised by a later `write`, or by `finish`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._position, self._may_be_direct = descriptor, 0, True
        self._thread, self._writes = Pool(1, "zero3-file"), deque[Future[None]]()
        self._buffers = map_memory(_BUFFERS * BUFFER_BYTES).numpy().reshape(_BUFFERS, -1)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """`zipfile` tries it. Python 3.12's own refusal is an `OverflowError` from 2 GiB on."""
        raise io.UnsupportedOperation("seek")

    def write(self, data: Any) -> int:
        """Copy `data` into the buffers. It blocks only while all of them are waiting for the disk."""
        rest = whole = np.frombuffer(data, np.uint8)  # numpy copies without the interpreter's lock.
        while len(rest):
            if len(self._writes) == _BUFFERS:
                self._writes[0].result()
                self._writes.popleft()
            buffer, filled = self._filling()
            part, rest = rest[: BUFFER_BYTES - filled], rest[BUFFER_BYTES - filled :]
            buffer[filled : filled + len(part)] = part
            self._position += len(part)
            if filled + len(part) == BUFFER_BYTES:
                self._writes.append(self._thread.submit(self._store, buffer.data, self._position - BUFFER_BYTES))
        return len(whole)

    def finish(self) -> None:
        """Write what is left, and wait until all of the file is on the disk."""
        for write in self._writes:
            write.result()
        buffer, filled = self._filling()
        self._store(buffer[:filled].data, self._position - filled)
        os.fsync(self._descriptor)

    def close(self) -> None:
        """Drop what is not written yet. The thread does not use the descriptor after this."""
        self._thread.shutdown(cancel_futures=True)
        super().close()

    def _filling(self) -> tuple[np.ndarray, int]:
        """Return the buffer that takes the next byte, and how many it has."""
        count, filled = divmod(self._position, BUFFER_BYTES)
        return self._buffers[count % _BUFFERS], filled

    def _store(self, content: memoryview, offset: int) -> None:
        while content:
            is_direct = self._may_be_direct and len(content) == BUFFER_BYTES  # Anything less may not be aligned.
            try:
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT if is_direct else 0)
                count = os.pwrite(self._descriptor, content, offset)
            except OSError as error:
                if not is_direct or error.errno == errno.EIO:
                    raise
                self._may_be_direct = False  # File systems refuse it in several ways. Any other failure comes again.
            else:
                content, offset = content[count:], offset + count
