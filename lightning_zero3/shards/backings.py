"""What a sharded tensor's values are read from and written to, if they are in a run's flat buffers."""

from abc import abstractmethod
from collections.abc import Hashable

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.ops import compact
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.tensor.layout import Span
from lightning_zero3.tensor.source import Backing


class InStore(Backing):
    """Values of which each rank has a shard. During an optimizer's own step they pass through the workspace."""

    name: str
    numel: int
    store: ShardStore

    @property
    @abstractmethod
    def key(self) -> Hashable:
        """Equal for backings of the same values."""

    @property
    def working_dtype(self) -> torch.dtype:
        """That of its copy in the workspace."""
        return self.dtype

    @property
    def uses_workspace(self) -> bool:
        return self.store.workspace.is_open

    @property
    def outlives_its_run(self) -> bool:
        return self.store.closed

    @abstractmethod
    def fetch(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """As `read`, from the shards."""

    @abstractmethod
    def store_together(self, values: Tensor, are_agreed: bool) -> None:
        """Write to the shards. See `ShardStore.write`. Collective."""

    def store_alone(self, values: Tensor) -> None:
        """Write to the shards, without knowing whether the other ranks are about to."""
        self.store_together(values, are_agreed=False)

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        workspace = self.store.workspace
        if not self.uses_workspace:
            return self.fetch(dtype, device)
        if (values := workspace.written(self.key)) is not None:
            return values if (dtype, device) == (values.dtype, self.store.device) else values.to(device, dtype)
        if (dtype, device) == (self.working_dtype, self.store.device) and not self.is_at_hand(dtype, device):
            return workspace.read(self.key, lambda: self.fetch(dtype, device))
        return self.fetch(dtype, device)

    def is_at_hand(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether an optimizer's operators may work on the values where they live."""
        return False

    def in_place(self, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        workspace = self.store.workspace
        if not self.uses_workspace or (dtype, device) != (self.working_dtype, self.store.device):
            return None
        if (values := workspace.written(self.key)) is None and workspace.has_room(self.numel * dtype.itemsize):
            values = self.read(dtype, device)
            workspace.keep(self, values := values if torch_private.has_memory_to_itself(values) else values.clone())
        return values

    def write(self, values: Tensor) -> bool:
        if self.store.closed:
            return False
        if not self.uses_workspace:
            self.store_alone(values)
            return True
        workspace = self.store.workspace
        kept = workspace.written(self.key)
        if kept is None and values.dtype == self.working_dtype and workspace.has_room(values.nbytes):
            workspace.keep(self, values.to(self.store.device, copy=True))
        elif kept is None:
            workspace.forget(self.key)
            self.store_alone(values)
        elif kept.dtype != values.dtype:  # As `Master.assign`: what a narrower write leaves alone keeps its precision.
            values = values.to(kept.device)
            kept.copy_(torch.where(kept.to(values.dtype) == values, kept, values))
        elif kept is not values:
            kept.copy_(values)
        workspace.store_if_crowded()
        return True

    def await_all_ranks(self, what: str) -> None:
        if not self.store.closed:
            self.store.world.exchange(what)


class InBuffer(InStore):
    """A span of one flat buffer: optimizer state."""

    is_optimizer_state = True
    is_apart = False  # Whether the buffer is this tensor's own, and not in a chunk's layout.

    def __init__(self, name: str, store: ShardStore, buffer: FlatBuffer, span: Span) -> None:
        self.name, self.store, self.buffer, self.span = name, store, buffer, span
        self.dtype, self.numel = buffer.dtype, span.numel

    @property
    def key(self) -> Hashable:
        return self.buffer, self.span

    def is_at_hand(self, dtype: torch.dtype, device: torch.device) -> bool:
        return self.buffer.is_resident and (self.buffer.dtype, self.store.device) == (dtype, device)

    def in_place(self, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        is_in_its_buffer = self.uses_workspace and self.store.workspace.written(self.key) is None
        if is_in_its_buffer and dtype == self.dtype and self.is_at_hand(dtype, device):
            return self.fetch(dtype, device)
        return super().in_place(dtype, device)

    def write(self, values: Tensor) -> bool:
        return values is self.buffer.views.get(self.span) or super().write(values)  # A buffer that moves has new views.

    def fetch(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self.is_at_hand(dtype, device):
            self.store.reader.wait(self.buffer)
            return self.buffer.view(self.span)
        return self.store.reader.fetch(self.buffer, self.span, device).wait().to(dtype)

    def store_together(self, values: Tensor, are_agreed: bool) -> None:
        self.store.write(self.name, [self.buffer], self.span, values, are_agreed=are_agreed)


class InCompactBuffer(InBuffer):
    """Optimizer state that shows `dtype`, and is stored in fewer bits. See Note [Compact state]."""

    def __init__(self, name: str, store: ShardStore, buffer: FlatBuffer, span: Span, dtype: torch.dtype) -> None:
        super().__init__(name, store, buffer, span)
        self.dtype = dtype

    def fetch(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        stored = self.store.reader.fetch(self.buffer, self.span.padded, device).wait()
        return compact.decode(stored)[: self.numel].to(dtype)

    def fetch_own(self, span: Span) -> Tensor:
        """Decode a span of the buffer that this rank owns, and that starts at a block."""
        return compact.decode(self.store.reader.fetch_own(self.buffer, span.padded))[: span.numel]

    def store_together(self, values: Tensor, are_agreed: bool) -> None:
        stored = compact.encode(values, self.buffer.dtype)
        self.store.write(self.name, [self.buffer], self.span.padded, stored, are_agreed=are_agreed)
