"""What a sharded tensor has instead of a storage.

A `Source` is a flat run of elements with an identity: views share it, as they would a storage. Its `Backing` holds
the values. A source gets a private backing whenever plain torch would have given it separate memory: a lazy copy
before its original changes, a gradient that is kept after `zero_grad`.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from typing_extensions import Self

from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.layout import Span


class Backing(ABC):
    dtype: torch.dtype  # The full precision, which can be more than the tensor shows.
    copies_lazily = False  # Whether every change to the values is announced by `Source.release_copies`.
    takes_lone_writes = False  # Whether one rank may write while the others do not.
    is_optimizer_state = False

    @abstractmethod
    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the flat values. They may be shared with a cache, so they must not be written."""

    @property
    def outlives_its_run(self) -> bool:
        return False

    def write(self, values: Tensor) -> bool:
        """Store flat values, or return False if this backing does not take writes."""
        return False

    def in_place(self, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        """Return flat values that an operator may change and then pass to `write`, if that saves a copy."""
        return None

    def own_memory(self, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        """Return the flat values where they live, if they are whole there and a pointer may lead to them."""
        return None

    def await_all_ranks(self, what: str) -> None:  # noqa: B027
        """Wait for the other ranks, if they have shards of these values."""


class GradientBacking(Backing):
    """The sum of a parameter's gradients."""

    @abstractmethod
    def follow(self, source: "Source") -> None:
        """Make `source` the one that `p.grad` shows."""

    @abstractmethod
    def unscale(self, backings: Sequence[Self], factor: float) -> bool:
        """Undo a loss scale for these gradients of one run. Say whether they are finite on all ranks. Collective."""


class Source:
    def __init__(self, name: str, numel: int, backing: Backing) -> None:
        self.name, self.numel, self.backing = name, numel, backing
        self.changes = 0
        self.twin: tuple[weakref.ref[Source], Span] | None = None  # Whose memory this would share in plain torch.
        self._copies: list[weakref.ref[Source]] = []

    @property
    def has_lazy_copies(self) -> bool:
        return any(copy is not None and isinstance(copy.backing, Cast) for copy in (each() for each in self._copies))

    def write(self, values: Tensor) -> None:
        self.release_copies()
        if not self.backing.write(values):
            self.backing = Private(values.to(HOST, copy=True))

    def lazy_copy(self, shown: torch.dtype, dtype: torch.dtype) -> "Source":
        """Copy what a tensor of dtype `shown` sees here, cast to `dtype`. No data moves until this source changes."""
        copy = Source(self.name, self.numel, Cast(self, shown, dtype))
        self._copies = [*(reference for reference in self._copies if reference()), weakref.ref(copy)]
        return copy

    def release_copies(self) -> None:
        """Give the lazy copies values of their own. Call it before these values change."""
        self.changes += 1
        for reference in self._copies:
            if (copy := reference()) is not None and isinstance(copy.backing, Cast):
                copy.move_out()
        self._copies = []

    def move_out(self) -> None:
        """Copy the values to a private backing, so that they outlast changes to the present one."""
        self.backing = Private(self.backing.read(self.backing.dtype, HOST).clone(), self.backing.copies_lazily)


class Private(Backing):
    """A whole tensor on the host that this rank alone has."""

    def __init__(self, values: Tensor, copies_lazily: bool = True) -> None:
        self.values, self.dtype, self.copies_lazily = values, values.dtype, copies_lazily

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.values.to(device).to(dtype)


class Cast(Backing):
    copies_lazily = True

    def __init__(self, original: Source, shown: torch.dtype, dtype: torch.dtype) -> None:
        self._original, self._shown, self.dtype = original, shown, dtype

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        backing = self._original.backing
        if (
            self._shown == backing.dtype
        ):  # One rounding, which the backing may have ready: autocast reads a 16-bit buffer.
            return backing.read(self.dtype, device).to(dtype)
        return backing.read(self._shown, device).to(self.dtype).to(dtype)


class Reinterpreted(Backing):
    """Another source's bytes under another dtype, as from `view(dtype)`."""

    def __init__(self, original: Source, shown: torch.dtype, dtype: torch.dtype) -> None:
        self._original, self._shown, self.dtype = original, shown, dtype

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._original.backing.read(self._shown, device).view(self.dtype).to(dtype)

    def write(self, values: Tensor) -> bool:
        self._original.write(values.view(self._shown))
        return True


class Flipped(Backing):
    """Another source's values conjugated or negated, as from `conj()`. `flip` is its own inverse."""

    def __init__(self, original: Source, shown: torch.dtype, flip: Callable[[Tensor], Tensor]) -> None:
        self._original, self.dtype, self._flip = original, shown, flip

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._flip(self._original.backing.read(self.dtype, device)).to(dtype)

    def write(self, values: Tensor) -> bool:
        self._original.write(self._flip(values))
        return True


class Unreadable(Backing):
    """For a tensor that may be tested for and dropped, but has no values to give."""

    def __init__(self, dtype: torch.dtype, why: str) -> None:
        self.dtype, self._why = dtype, why

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        raise RuntimeError(self._why)

    def write(self, values: Tensor) -> bool:
        raise RuntimeError(self._why)
