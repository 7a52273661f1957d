"""What `data_ptr` and `untyped_storage` give for a sharded tensor.

Note [Addresses]
Programs use an address in two ways: to read values, as Triton and safetensors do, and as a weight's identity. So a
source has one address for life, which no other shares, and there is memory behind it only for a while after each
request. On the host that is a reserved range whose pages are given back. A GPU has no such thing, so there the number
points at a short-lived copy, and compares and hashes as a lasting one. A weight that lies whole on its device gives
its own memory.
"""

import mmap
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_zero3.storage import host, machine
from lightning_zero3.tensor.source import Source

_LEAST_KEPT, _MOST_KEPT_BYTES = 16, 1 << 30  # On a GPU: more pointers than one launch takes, and more while they fit.
_WORTH_A_LOOK_BYTES = 4 << 20  # A look at the host's free memory takes about as long as copying this much.
_identities = count(1 << 60, 1 << 40)  # Above any real address.

_homes: "weakref.WeakKeyDictionary[Source, dict[tuple[torch.dtype, torch.device], _Home]]" = weakref.WeakKeyDictionary()
_kept: dict[int, Tensor] = {}  # The copies that pointers lead to, oldest first.


def _by_identity(compare: Callable[[int, int], Any]) -> Any:
    def method(self: "Address", other: object) -> Any:
        return compare(self.identity, getattr(other, "identity", other)) if isinstance(other, int) else NotImplemented

    return method


class Address(int):
    """To C and to `int`, where a copy is now. To comparisons, sets and dictionaries, its `identity`."""

    identity: int

    @classmethod
    def of(cls, pointer: int, identity: int) -> "Address":
        (address := cls(pointer)).identity = identity
        return address

    def __add__(self, offset: Any) -> Any:
        return Address.of(int(self) + offset, self.identity + offset) if type(offset) is int else int(self) + offset

    def __sub__(self, other: Any) -> Any:
        return self.identity - other.identity if isinstance(other, Address) else self + -other

    def __hash__(self) -> int:
        return hash(self.identity)

    __radd__ = __add__
    __eq__, __ne__, __lt__ = map(_by_identity, (operator.eq, operator.ne, operator.lt))
    __le__, __gt__, __ge__ = map(_by_identity, (operator.le, operator.gt, operator.ge))


class _Home:
    """Where the copies of one source go."""

    def __init__(self) -> None:
        self.identity, self.changes = next(_identities), -1
        self.storage: Callable[[], torch.UntypedStorage | None] = lambda: None
        self._range: mmap.mmap | None = None
        weakref.finalize(self, _kept.pop, self.identity, None).atexit = False

    def allocate(self, nbytes: int, device: torch.device) -> torch.UntypedStorage:
        if not _has_pages(device) or not nbytes:
            storage = torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()
            address = Address.of(storage.data_ptr(), self.identity) if nbytes else 0
            storage.data_ptr = lambda: address  # type: ignore[method-assign]
        else:
            self._range = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE) if self._range is None else self._range
            pages = np.frombuffer(self._range, np.uint8)
            weakref.finalize(pages, self._range.madvise, mmap.MADV_DONTNEED).atexit = False
            storage = torch.from_numpy(pages).untyped_storage()
        self.storage, self.changes = weakref.ref(storage), -1
        return storage


def storage_of(source: Source, dtype: torch.dtype, device: torch.device) -> torch.UntypedStorage:
    """Return memory with the source's values. It lasts while it is referred to, and in a run until `release_copies`."""
    if (memory := source.backing.own_memory(dtype, device)) is not None:
        return storage_for(memory)
    home = _homes.setdefault(source, defaultdict(_Home))[dtype, device]
    with torch.inference_mode(False):
        if (storage := home.storage()) is None:
            _require_room(source.name, source.numel * dtype.itemsize, device)
            storage = home.allocate(source.numel * dtype.itemsize, device)
        copy = torch.empty(0, dtype=dtype, device=device).set_(storage)
        if home.changes != source.changes or not source.backing.copies_lazily:
            copy.copy_(source.backing.read(dtype, device))
            home.changes = source.changes
            host.trim_heap(copy.nbytes if _has_pages(device) else 0)
    if not source.backing.outlives_its_run:
        _keep(home, copy)
    return storage


def storage_for(memory: Tensor) -> torch.UntypedStorage:
    """Return a storage of its own for a flat part of a larger one."""
    start = int(memory.storage_offset()) * memory.element_size()
    return memory.untyped_storage()[start : start + memory.nbytes]


def release_copies() -> None:
    _kept.clear()


def _require_room(name: str, nbytes: int, device: torch.device) -> None:
    if _has_pages(device) and nbytes >= _WORTH_A_LOOK_BYTES and 2 * nbytes > machine.free_host_bytes():
        raise MemoryError(
            f"The address of {name} leads to a copy, and the host's memory has no room for another. "
            "`save_pretrained` takes those of all weights at once: save a checkpoint instead, and use "
            "`lightning-zero3 export --format hf`."
        )


def _keep(home: _Home, copy: Tensor) -> None:
    _kept.pop(home.identity, None)
    _kept[home.identity] = copy
    if not _has_pages(copy.device):
        while len(_kept) > _LEAST_KEPT and sum(each.nbytes for each in list(_kept.values())) > _MOST_KEPT_BYTES:
            del _kept[next(iter(_kept))]


def _has_pages(device: torch.device) -> bool:
    return device.type == "cpu"
