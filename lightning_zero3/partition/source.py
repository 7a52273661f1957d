"""What a sharded tensor has instead of a storage.

A `Source` is a flat run of elements with an identity: views share it, as they would a storage. Its `Home` says where
the values are now. A source can move to a home of its own, and does so whenever plain torch would have given it
separate memory: a lazy copy before its original changes, a gradient that is kept after `zero_grad`.
"""

import weakref
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from lightning_zero3.partition.layout import Span
from lightning_zero3.partition.plane import HOST, Plane
from lightning_zero3.partition.store import Store


class Home(ABC):
    dtype: torch.dtype  # The full precision, which can be more than the tensor shows.
    copies_lazily = False  # Whether every change to the values is announced by `Source.release_copies`.

    @abstractmethod
    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The flat values. They may be shared with a cache, so they must not be written."""

    def write(self, values: Tensor) -> bool:
        """Store flat values, or return False if this home does not take writes."""
        return False

    @property
    def store(self) -> Store | None:
        """Through which writes go, if every rank must make them."""
        return None


class Source:
    def __init__(self, name: str, numel: int, home: Home) -> None:
        self.name, self.numel, self.home = name, numel, home
        self.loan: weakref.ref[Tensor] | None = None  # A copy whose address foreign code was given.
        self.twin: weakref.ref[Source] | None = None  # Whose memory this would share in plain torch.
        self._copies: list[weakref.ref[Source]] = []

    def write(self, values: Tensor) -> None:
        self.release_copies()
        if not self.home.write(values):
            self.home = Private(values.to(HOST, copy=True))

    def lazy_copy(self, shown: torch.dtype, dtype: torch.dtype) -> "Source":
        """A copy, cast to `dtype`, of what a tensor of dtype `shown` sees here. It costs nothing until we change."""
        copy = Source(self.name, self.numel, Cast(self, shown, dtype))
        self._copies = [*(reference for reference in self._copies if reference()), weakref.ref(copy)]
        return copy

    def release_copies(self) -> None:
        """Call before the values change."""
        self.loan = None
        for reference in self._copies:
            if (copy := reference()) is not None and isinstance(copy.home, Cast):
                copy.move_out()
        self._copies = []

    def move_out(self) -> None:
        """Keep the present values, whatever happens to the present home."""
        self.home = Private(self.home.read(self.home.dtype, HOST).clone(), self.home.copies_lazily)


class Private(Home):
    """A whole tensor on the host that this rank alone has."""

    def __init__(self, values: Tensor, copies_lazily: bool = True) -> None:
        self.values, self.dtype, self.copies_lazily = values, values.dtype, copies_lazily

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.values.to(device).to(dtype)


class Cast(Home):
    copies_lazily = True

    def __init__(self, original: Source, shown: torch.dtype, dtype: torch.dtype) -> None:
        self._original, self._shown, self.dtype = original, shown, dtype

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        home = self._original.home
        if self._shown == home.dtype:  # One rounding, which the home may have ready: autocast reads a 16-bit plane.
            return home.read(self.dtype, device).to(dtype)
        return home.read(self._shown, device).to(self.dtype).to(dtype)


class Reinterpreted(Home):
    """Another source's bytes under another dtype, as from `view(dtype)`."""

    def __init__(self, original: Source, shown: torch.dtype, dtype: torch.dtype) -> None:
        self._original, self._shown, self.dtype = original, shown, dtype

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._original.home.read(self._shown, device).view(self.dtype).to(dtype)

    def write(self, values: Tensor) -> bool:
        self._original.write(values.view(self._shown))
        return True


class Unreadable(Home):
    """For a tensor that may be tested for and dropped, but has no values to give."""

    def __init__(self, dtype: torch.dtype, why: str) -> None:
        self.dtype, self._why = dtype, why

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        raise RuntimeError(self._why)

    def write(self, values: Tensor) -> bool:
        raise RuntimeError(self._why)


class InPlane(Home):
    """A span of one plane: optimizer state."""

    def __init__(self, name: str, plane: Plane, span: Span) -> None:
        self.name, self.plane, self.span, self.dtype = name, plane, span, plane.dtype

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.plane.fetch(self.span, device).wait().to(dtype)

    def write(self, values: Tensor) -> bool:
        plane = self.plane
        if plane.store.closed:
            return False
        plane.store.write(self.name, [plane], self.span, values)
        return True

    @property
    def store(self) -> Store:
        return self.plane.store
