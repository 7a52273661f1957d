"""The disk tier: flat arrays in a `Volume`, and the host memory (tiles) through which they are read and written."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from lightning_zero3.ops.files import BLOCK_BYTES
from lightning_zero3.storage import host, machine
from lightning_zero3.storage.volume import Volume
from lightning_zero3.storage.worker import finish_own_stream, prepare_thread

T = TypeVar("T")

_THREADS = 6  # Each reads, computes and writes a tile in turn, so together they overlap all three.
_TILES = 5 * _THREADS + 4  # For each thread a gradient, a master's two parts and two moments; and some spare.
_LEAST_TILE_BYTES, _MOST_TILE_BYTES = 1 << 16, 8 << 20


class _Lease:
    """Shared by an extent and its slices. Their disk space is released when the last of them is freed."""


@dataclass(frozen=True)
class Extent:
    """A flat array on disk. It slices and takes a `copy_` as a tensor does; `copy` and `staged` do the rest."""

    disk: "Disk"
    lease: _Lease
    offset: int
    numel: int
    dtype: torch.dtype
    device = torch.device("meta")  # Never equals a real device, so callers always copy the extent.

    def __len__(self) -> int:
        return self.numel

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __getitem__(self, part: slice) -> "Extent":
        start, stop, _ = part.indices(self.numel)
        return replace(self, offset=self.offset + start * self.dtype.itemsize, numel=max(stop - start, 0))

    def copy_(self, values: Tensor) -> "Extent":
        for part in self.tiles():
            extent, source = self[part], values[part]
            if self._is_like(source):
                extent.transfer(source, is_write=True)
            else:
                with self.disk.tile_for(extent) as tile:
                    extent.transfer(tile.copy_(source), is_write=True)
        return self

    def read_into(self, target: Tensor) -> Tensor:
        if self._is_like(target):
            self.transfer(target, is_write=False)
            return target
        for part in self.tiles():
            with self.disk.tile_for(self[part]) as tile:
                self[part].transfer(tile, is_write=False)
                target[part].copy_(tile)
        return target

    def transfer(self, tensor: Tensor, is_write: bool) -> None:
        assert self._is_like(tensor) and len(tensor) == self.numel
        self.disk.volume.transfer(self.offset, tensor.data_ptr(), self.nbytes, is_write)

    def tiles(self) -> Iterator[slice]:
        step = self.disk.tile_bytes // self.dtype.itemsize
        return (slice(start, start + step) for start in range(0, self.numel, step))

    def _is_like(self, tensor: Tensor) -> bool:
        is_lazy = tensor.is_conj() or tensor.is_neg()
        return tensor.is_cpu and tensor.dtype == self.dtype and tensor.is_contiguous() and not is_lazy


class Disk:
    def __init__(self, folders: Sequence[Path], device: torch.device, cpus: Collection[int], host_bytes: int) -> None:
        """Open the volume and its I/O threads. The tiles will take about `host_bytes` of host memory."""
        with machine.running_on(cpus):
            self.volume = Volume(folders)
        self._device, self.tile_bytes = device, _tile_bytes(host_bytes)
        self._free_tiles: list[Tensor] = []
        self._lock = threading.Lock()
        # Fetches have threads of their own, so that forward does not queue behind a whole step's updates.
        self._pools = [ThreadPoolExecutor(n, "zero3-disk", prepare_thread, (device, cpus)) for n in (_THREADS, 2)]

    @staticmethod
    def share_of(host_bytes: int) -> int:
        """Return how much of a host memory budget to reserve for tiles."""
        return _TILES * _tile_bytes(host_bytes // 16)

    def zeros(self, numel: int, dtype: torch.dtype) -> Extent:
        extent, is_zero = self._take(numel, dtype)
        return extent if is_zero else extent.copy_(torch.zeros(1, dtype=dtype, device="cpu").expand(numel))

    def empty(self, numel: int, dtype: torch.dtype) -> Extent:
        return self._take(numel, dtype)[0]

    @contextmanager
    def tile_for(self, extent: Extent) -> Iterator[Tensor]:
        """Lend host memory for at most one tile, at the extent's offset within a block so direct I/O need not copy."""
        with self._lock:
            memory = self._free_tiles.pop() if self._free_tiles else None
        if memory is None:
            memory = host.map_memory(self.tile_bytes + BLOCK_BYTES)
            if self._device.type == "cuda":
                host.lock(memory)
        start = extent.offset % BLOCK_BYTES
        yield memory[start : start + extent.nbytes].view(extent.dtype)
        with self._lock:
            self._free_tiles.append(memory)

    def submit(self, job: Callable[[], T], is_fetch: bool = False) -> Future[T]:
        """Run `job` on one of several threads. The future is done only when its work on the device is too."""

        def run() -> T:
            with torch.no_grad():
                result = job()
            finish_own_stream(self._device)
            return result

        return self._pools[is_fetch].submit(run)

    def run_all(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Run the jobs in parallel, after the calling thread's GPU work, and return their results."""
        finish_own_stream(self._device)  # The threads' own streams would not wait for the caller's work.
        futures = [self.submit(job) for job in jobs]
        wait(futures)  # Even if one fails: the others still use the caller's memory.
        return [future.result() for future in futures]

    def close(self, wait: bool) -> None:
        """End the threads and free the tiles. The arrays can still be read."""
        for pool in self._pools:
            pool.shutdown(wait)
        with self._lock:
            self._free_tiles = []

    def _take(self, numel: int, dtype: torch.dtype) -> tuple[Extent, bool]:
        offset, is_zero = self.volume.take(numel * dtype.itemsize)
        extent = Extent(self, _Lease(), offset, numel, dtype)
        weakref.finalize(extent.lease, self.volume.release, offset, extent.nbytes).atexit = False
        return extent, is_zero


def _tile_bytes(host_bytes: int) -> int:
    return min(max(host_bytes // _TILES // _LEAST_TILE_BYTES * _LEAST_TILE_BYTES, _LEAST_TILE_BYTES), _MOST_TILE_BYTES)
