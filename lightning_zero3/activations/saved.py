"""A tensor that autograd has saved, and the block of device memory that it lies in.

Note [Offloaded activations]
A block leaves the device only once nothing but autograd refers to it. So nothing can change it any more, and its
leaving does free memory: weights, buffers and the batch are never copied. The whole storage goes and comes back under
the same tensors, which keep their strides, their alignment and their sharing. That is why the results are exact.
"""

import weakref
from collections.abc import Callable
from enum import Enum, auto

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.storage.streams import Streams, Transfer


class Whereabouts(Enum):
    ON_DEVICE = auto()
    LEAVING = auto()  # It is being copied to the host, and still has its device memory.
    ON_HOST = auto()  # Its storage has no memory.
    PREFETCHED = auto()  # It has device memory again. Its copy on the host still holds, so it can give that up.
    WANTED = auto()  # By backward. It is on the device or on its way there, and stays.


def can_be_freed(storage: torch.UntypedStorage) -> bool:
    """False for memory that numpy or another process has seen."""
    is_shared = storage.device.type == "cpu" and storage.is_shared()
    return storage.resizable() and storage.nbytes() > 0 and not is_shared


class Block:
    def __init__(self, storage: torch.UntypedStorage, streams: Streams) -> None:
        self._storage, self._streams, self.nbytes = storage, streams, storage.nbytes()
        self.whereabouts = Whereabouts.ON_DEVICE
        self.users: weakref.WeakSet[Saved] = weakref.WeakSet()
        self._pieces: list[Tensor] = []
        self._transfers: list[Transfer] = []
        self._on_return: Callable[[], object] = lambda: None

    @property
    def may_leave(self) -> bool:
        is_unshared = torch_private.tensors_on(self._storage) == len(self.users)
        return self.whereabouts is Whereabouts.ON_DEVICE and is_unshared and can_be_freed(self._storage)

    def start_leaving(self, pieces: list[Tensor]) -> None:
        self._transfers = list(map(self._streams.offload, pieces, self._parts_like(pieces)))
        self._pieces, self.whereabouts = pieces, Whereabouts.LEAVING

    def finish_leaving(self, on_return: Callable[[], object]) -> None:
        """Free the device's memory. `on_return` is called once, when the block comes back or is dropped."""
        self._settle()
        self._storage.resize_(0)
        self._on_return, self.whereabouts = weakref.finalize(self, on_return), Whereabouts.ON_HOST

    def start_returning(self) -> None:
        """It may raise an out-of-memory error, and can then be called again."""
        if self.whereabouts is Whereabouts.ON_HOST:
            self._storage.resize_(self.nbytes)
            self._transfers = list(map(self._streams.upload, self._parts_like(self._pieces), self._pieces))
            self._on_return()
        self.whereabouts = Whereabouts.WANTED

    def prefetch(self) -> None:
        if self.whereabouts is Whereabouts.ON_HOST:
            self.start_returning()
            self.whereabouts = Whereabouts.PREFETCHED

    def finish_returning(self) -> None:
        self._settle()
        self._pieces = []

    def _settle(self) -> None:
        """After this, the streams' order makes it safe to reuse both ends. See Note [Memory and streams]."""
        transfers, self._transfers = self._transfers, []
        for transfer in transfers:
            transfer.settle()

    def _parts_like(self, pieces: list[Tensor]) -> tuple[Tensor, ...]:
        whole = torch.empty(0, dtype=torch.uint8, device=self._streams.device).set_(self._storage)
        return whole.split([len(piece) for piece in pieces])


class Saved:
    """What autograd keeps in the place of a tensor. Under hooks it does not check for writes, so this does."""

    def __init__(self, tensor: Tensor, block: Block | None, earlier: "list[weakref.ref[Block]]") -> None:
        """`earlier` has the blocks that the pass has saved so far. Later ones are appended to it."""
        # An output would keep its own graph alive, and a block counts its tensors.
        self._tensor = tensor if block is None and tensor.grad_fn is None else tensor.detach()
        self._version, self.block = torch_private.version_of(tensor), block
        self.order, self.position = earlier, len(earlier)
        if block is not None:
            block.users.add(self)
            earlier.append(weakref.ref(block))

    def checked(self) -> Tensor:
        if (version := torch_private.version_of(self._tensor)) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self._tensor.dtype} tensor of shape {list(self._tensor.shape)} is at version {version}; expected "
                f"version {self._version} instead."
            )
        return self._tensor
