"""Releases the pages of an mmapped checkpoint once they are read. Until then they count as this process's memory.

The mapping is private, and a hook may have edited a tensor in it. Dropping such a page would undo the edit, so only
those that the kernel still reports as the file's are dropped.
"""

import ctypes
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_zero3.checkpoint.nesting import map_tensors
from lightning_zero3.storage.host import trim_heap
from lightning_zero3.storage.mappings import file_mappings
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.layout import Span, is_dense
from lightning_zero3.tensor.sharded import wrap
from lightning_zero3.tensor.source import Backing, Source
from lightning_zero3.tensor.view import blank_like, flat_in_order_of

_READ_AROUND_BYTES = 2 << 20  # A fault maps the neighbours too, up to a huge page.
_IS_FILE_PAGE = np.uint64(1 << 61)  # In an entry of /proc/self/pagemap.

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class MappedPages(TorchFunctionMode):
    """Releases pages of the files that are mapped when it is made. As a context, it does so after each `copy_`."""

    def __init__(self) -> None:
        super().__init__()
        self._mappings = [Span(mapping.start, mapping.stop) for mapping in file_mappings()]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is Tensor.copy_ and len(args) > 1:
            self.release(args[1])
        return result

    def lazily(self, value: Any) -> Any:
        """Wrap a mapped tensor so that each read copies its values out and releases its pages. Return others as is."""
        if self._around(value) is None or value.ndim == 0 or not is_dense(value.shape, value.stride()):
            return value
        backing = _InMapping(flat_in_order_of(value, value), self)
        return wrap(Source("a tensor of the checkpoint", value.numel(), backing), blank_like(value), HOST)

    def lazy_state(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Apply `lazily` to an optimizer's state. Nested state, like LBFGS's, is cloned because torch keeps it."""

        def lazy(entries: Any) -> Any:
            if not isinstance(entries, dict):
                return map_tensors(Tensor.clone, entries)
            return {
                key: self.lazily(value) if isinstance(value, Tensor) else map_tensors(Tensor.clone, value)
                for key, value in entries.items()
            }

        return saved | {"state": {key: lazy(own) for key, own in saved["state"].items()}} if "state" in saved else saved

    def release(self, value: Any) -> None:
        if (span := self._around(value)) is None:
            return
        trim_heap(value.nbytes)
        with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as table:  # Some sandboxes have none.
            table.seek(span.start // mmap.PAGESIZE * 8)
            entries = np.frombuffer(table.read(span.numel // mmap.PAGESIZE * 8), np.uint64)
            edges = np.flatnonzero(np.diff(entries & _IS_FILE_PAGE != 0, prepend=False, append=False))
            for start, stop in (edges.reshape(-1, 2) * mmap.PAGESIZE).tolist():
                _libc.madvise(span.start + start, stop - start, mmap.MADV_DONTNEED)

    def _around(self, value: Any) -> Span | None:
        """Return the address range that reading `value` may have paged in, or None if it is not in a mapped file."""
        if type(value) is not Tensor or not value.is_cpu or value.layout != torch.strided or value.is_quantized:
            return None
        start, stop = value.data_ptr(), value.data_ptr() + value.nbytes
        around = Span(start - start % _READ_AROUND_BYTES, stop + -stop % _READ_AROUND_BYTES)
        return next((around.overlap(span) for span in self._mappings if span.start <= start < span.stop), None)


class _InMapping(Backing):
    copies_lazily = True

    def __init__(self, values: Tensor, pages: MappedPages) -> None:
        self._values, self._pages, self.dtype = values, pages, values.dtype

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        values = self._values.to(device, dtype, copy=True)
        self._pages.release(self._values)
        return values
