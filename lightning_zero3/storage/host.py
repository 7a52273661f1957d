"""Host memory that we map ourselves: at exact size, zeroed, and freed with the last tensor that views it.

torch's pinned allocator rounds sizes up to powers of two and is several times slower to fill.
"""

import ctypes
import mmap
import os
import warnings
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import IO

import psutil
import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20
_HEAP_LIMIT_BYTES = 31 << 20  # About where glibc stops using its heap, in which huge pages would waste memory.
_FILL_BYTES = 32 * _HUGE_PAGE_BYTES  # A page or more for each thread.
_WORTH_TRIMMING_BYTES = 1 << 20
_LOOK_EVERY_BYTES, _MOST_GROWTH_BYTES = 16 << 20, 128 << 20
_ALIGNMENT_BYTES = 256
_MFD_CLOEXEC = 1
_MAP_FAILED = ctypes.c_void_p(-1).value

# Python's own mmap objects keep a file descriptor each, and unmap in a forked child what was never mapped there.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_locked: set[int] = set()


def map_memory(nbytes: int, descriptor: int | None = None) -> Tensor:
    """Map `nbytes` of private memory, or of an open file, as a uint8 tensor.

    Forked children do not get them: after a fork (DataLoader workers), every page we rewrote would be copied.
    """
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if descriptor is None else mmap.MAP_SHARED
    length = nbytes + (_HUGE_PAGE_BYTES if descriptor is None else 0)  # The slack is for alignment, and never touched.
    base = _libc.mmap(
        None, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1 if descriptor is None else descriptor, 0
    )
    if base == _MAP_FAILED:
        raise MemoryError(f"Could not map {nbytes:,} bytes of host memory: {os.strerror(ctypes.get_errno())}.")
    address = base + (-base % _HUGE_PAGE_BYTES if descriptor is None else 0)
    _libc.madvise(base, length, mmap.MADV_DONTFORK)
    _libc.madvise(address, nbytes, mmap.MADV_HUGEPAGE)

    buffer = (ctypes.c_uint8 * nbytes).from_address(address)
    with torch.inference_mode(False):
        memory = torch.frombuffer(buffer, dtype=torch.uint8)
    weakref.finalize(buffer, _unmap, os.getpid(), base, length, address).atexit = False
    return memory


def empty(numel: int, dtype: torch.dtype) -> Tensor:
    """`torch.empty` with huge pages. Under a hypervisor, faulting small ones in was half of a large model's set-up."""
    memory = torch.empty(numel, dtype=dtype, device="cpu")
    if memory.nbytes > _HEAP_LIMIT_BYTES:
        skipped = -memory.data_ptr() % mmap.PAGESIZE
        _libc.madvise(memory.data_ptr() + skipped, memory.nbytes - skipped - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return memory


def fill(fresh: Tensor, values: Tensor) -> None:
    """Copy flat `values` into pages that are still to be faulted in, on all of torch's threads and not CUDA's one."""
    if not values.is_cuda:
        fresh.copy_(values)
        return
    numel = _FILL_BYTES // values.itemsize
    for part, tile in zip(fresh.split(numel), values.split(numel), strict=True):
        part.copy_(torch.empty(len(tile), dtype=tile.dtype, device="cpu", pin_memory=True).copy_(tile))


def open_nameless_file() -> IO[bytes]:
    """An empty file in memory. It takes no room in /dev/shm, and is gone with its last user, however that ends."""
    descriptor = _libc.memfd_create(b"lightning-zero3", _MFD_CLOEXEC)  # conda's Python lacks `os.memfd_create`.
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return open(descriptor, "r+b")


def lock(memory: Tensor) -> bool:
    """Pin a whole mapping for the GPU's copy engines, for as long as it lives. Warn and return False on failure."""
    if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)) == 0:
        _locked.add(memory.data_ptr())
        return True
    with suppress(RuntimeError):  # The failure is left as CUDA's last error, for the next launch to raise.
        torch.ones(1, device="cuda")
    _warn_unlocked()
    return False


@cache
def _warn_unlocked() -> None:
    warnings.warn(
        "Host memory could not be page-locked, so copies to and from the GPU are slower and do not overlap with "
        "compute. Raise the locked-memory limit (`ulimit -l`, or `--ulimit memlock=-1` for Docker).",
        stacklevel=1,
    )


def _unmap(owner_pid: int, base: int, length: int, address: int) -> None:
    if os.getpid() == owner_pid:
        if address in _locked:
            _locked.remove(address)
            torch.cuda.cudart().cudaHostUnregister(address)
        _libc.munmap(base, length)


def return_freed_memory() -> None:
    """Hand the heap's free pages back to the system. glibc otherwise keeps the place of tensors that are gone."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def trim_heap(nbytes: int) -> None:
    """Return freed heap memory to the system, if the tensors being copied (of about `nbytes`) are large enough.

    Small allocations between the copies keep glibc from reusing a freed copy's space. Loading a checkpoint of
    4.8 GB left over 1 GB of such holes resident.
    """
    if nbytes >= _WORTH_TRIMMING_BYTES:
        return_freed_memory()


class HeapTrimmer:
    """Keeps the heap of the CPU accelerator small. Untrimmed, freed gradients made each rank's grow by a whole model.

    Pages that were given back must be faulted in again, so nothing is trimmed while the process has stopped growing.
    """

    def __init__(self) -> None:
        self._unseen_bytes = self._trimmed_rss_bytes = 0

    def note_traffic(self, nbytes: int) -> None:
        self._unseen_bytes += nbytes
        if self._unseen_bytes > _LOOK_EVERY_BYTES:
            self._unseen_bytes, process = 0, psutil.Process()
            rss_bytes = process.memory_info().rss
            self._trimmed_rss_bytes = min(self._trimmed_rss_bytes, rss_bytes)
            if rss_bytes > self._trimmed_rss_bytes + _MOST_GROWTH_BYTES:
                return_freed_memory()
                self._trimmed_rss_bytes = process.memory_info().rss


class PageToucher:
    """Faults new pages in on several threads: faster than the CUDA driver's one, and on the NUMA node of `cpus`."""

    def __init__(self, cpus: Collection[int], threads: int) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "zero3-pages", os.sched_setaffinity, (0, cpus))

    def touch(self, memory: Tensor) -> None:
        pages = memory.numpy()[:: mmap.PAGESIZE]
        part = max(1, -(-memory.nbytes // _HUGE_PAGE_BYTES // self._threads)) * _HUGE_PAGE_BYTES // mmap.PAGESIZE
        list(self._pool.map(lambda start: pages[start : start + part].fill(0), range(0, len(pages), part)))

    def close(self) -> None:
        self._pool.shutdown()


class Arena:
    """Hands out zeroed bytes. Small requests share a mapping, because a process may only have so many."""

    def __init__(self, map_bytes: Callable[[int], Tensor]) -> None:
        self._map_bytes = map_bytes
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self, nbytes: int) -> Tensor:
        if nbytes > _HUGE_PAGE_BYTES // 8:
            return self._map_bytes(nbytes)
        if nbytes > len(self._free):
            self._free = self._map_bytes(_HUGE_PAGE_BYTES)
        taken, self._free = self._free[:nbytes], self._free[nbytes + -nbytes % _ALIGNMENT_BYTES :]
        return taken
