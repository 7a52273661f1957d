"""A chunk of weights, the unit of transfer and placement, and a parameter's slot in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_zero3.ops.master import REST_DTYPE, Master, encode, master_dtype
from lightning_zero3.shards.backings import InStore
from lightning_zero3.shards.cache import DeviceCache
from lightning_zero3.shards.flat_buffer import FlatBuffer, PlacementGroup
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage.staging import copy, write_shards
from lightning_zero3.storage.tiers import Role, Tier
from lightning_zero3.tensor.layout import Layout, Span


def weight_dtype(dtype: torch.dtype, trainable: bool, autocast: torch.dtype | None) -> torch.dtype:
    """The dtype of the buffer that operators read. Under autocast it is the one that they would cast to."""
    if dtype != torch.float32 or autocast is None:
        return dtype
    return autocast if trainable or autocast == torch.bfloat16 else dtype  # An fp16 copy costs memory; a split, none.


class Chunk:
    """Neighbouring parameters in one flat buffer, `weight`, with the `rest` of their masters as in ops/master.py.

    16-bit parameters get their `rest` when they are first updated.
    """

    def __init__(
        self, store: ShardStore, index: int, name: str, layout: Layout, dtype: torch.dtype, read_as: torch.dtype
    ) -> None:
        """`name` is that of its first parameter."""
        self.store, self.index, self.layout, self.dtype, self._read_as = store, index, layout, dtype, read_as
        self.name, self.placement_group = f"chunk {index} ({name})", PlacementGroup()
        self.weight = store.allocate(self.name, layout, read_as, Role.WEIGHTS, self.placement_group)
        self.rest: FlatBuffer | None = None
        if read_as != dtype:
            self.rest = store.allocate(self.name, layout, REST_DTYPE[read_as], Role.WEIGHTS, self.placement_group)

    @property
    def buffers(self) -> list[FlatBuffer]:
        return [self.weight] if self.rest is None else [self.weight, self.rest]

    @property
    def lacks_master(self) -> bool:
        return self.rest is None and self.dtype in REST_DTYPE

    @property
    def is_cast(self) -> bool:
        """Whether autocast makes operators read another dtype than the parameters'."""
        return self._read_as != self.dtype

    def store_for_operators(self) -> None:
        """Make `weight` hold the parameters' own dtype, as resident parameters need. For a lone rank's device."""
        if self.weight.dtype != self.dtype:
            for buffer in self.buffers:
                self.store.reader.wait(buffer)
            self.store.retype(self.weight, self.dtype, Master(*(buffer.memory for buffer in self.buffers)).value())
            self.rest = None

    def store_for_fetching(self) -> None:
        """Undo `store_for_operators` in the host's memory, if that has room: it halves the bytes of each fetch."""
        weight, store = self.weight, self.store
        has_room = store.allocator.ledger.free(Tier.HOST) > 2 * weight.nbytes
        if weight.dtype != self._read_as and weight.tier is Tier.HOST and has_room:
            store.reader.wait(weight)
            rounded, rest = encode(weight.memory, self._read_as)
            self.rest = store.allocate(self.name, self.layout, rest.dtype, Role.WEIGHTS, self.placement_group)
            copy(self.rest.shard, rest)
            store.retype(weight, self._read_as, rounded)

    def fill(self, parts: Sequence[tuple[Span, Tensor]]) -> None:
        """Give spans of this rank's shard their first values, from the host. Collective."""

        def job() -> None:
            for span, values in parts:
                write_shards([buffer.shard[span.slice] for buffer in self.buffers], values, self.assign)

        self.store.submit_and_wait(job, self.buffers, self.layout.whole, self.name)

    def keep_master(self) -> None:
        """From now on, hold 16-bit parameters in full precision. Collective."""
        if self.lacks_master:
            dtype = REST_DTYPE[self.dtype]
            rest = self.rest = self.store.allocate(self.name, self.layout, dtype, Role.MASTERS, self.placement_group)
            if rest.dtype.is_floating_point:  # A remainder starts at zero; a whole master, at the weight.
                self.store.submit(lambda: copy(rest.shard, self.weight.shard), [rest], self.layout.whole, [self.weight])

    @property
    def assign(self) -> Callable[..., None] | None:
        """How values get into tiles of `buffers`, unless by a plain copy."""
        return None if self.rest is None else lambda values, weight, rest: Master(weight, rest).assign(values)


@dataclass(frozen=True, eq=False)
class Slot:
    number: int  # The same on every rank.
    name: str
    chunk: Chunk
    span: Span


class InSlot(InStore):
    """A parameter's values."""

    takes_lone_writes = True

    def __init__(self, slot: Slot, cache: DeviceCache) -> None:
        self.slot, self.store, self._cache = slot, slot.chunk.store, cache
        self.name, self.numel = slot.name, slot.span.numel
        self.owner: Callable[[], Tensor | None] = lambda: None  # The tensor that is bound to the slot.

    @property
    def key(self) -> Slot:
        return self.slot

    @property
    def uses_workspace(self) -> bool:
        workspace = self.store.workspace
        return workspace.is_open and (not self.slot.chunk.weight.is_exposed or self.slot in workspace.unaliased)

    @property
    def working_dtype(self) -> torch.dtype:
        return master_dtype(self.slot.chunk.dtype)

    @property
    def copies_lazily(self) -> bool:  # type: ignore[override]
        return not self.slot.chunk.weight.is_exposed and not self.store.workspace.has_lent(self.slot)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        chunk = self.slot.chunk
        return chunk.dtype if chunk.rest is None else master_dtype(chunk.dtype)

    @property
    def own_copy(self) -> Tensor | None:
        """What this rank alone has written. See Note [Lone writes]."""
        return self.store.lone_writes.copies.get(self.slot.number)

    def fetch(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        chunk, span = self.slot.chunk, self.slot.span
        self.store.reader.check_process(self.slot.name)
        if (own := self.own_copy) is not None:
            return own.to(device).to(dtype)
        wants_master = chunk.rest is not None and dtype != chunk.weight.dtype
        if device == chunk.store.device and not chunk.store.closed:
            weight = self._cache.read(chunk.weight, span)
        else:
            weight = self.store.reader.fetch(chunk.weight, span, device).wait()
        if chunk.rest is None or not wants_master:
            return weight.to(dtype)
        # Few operators read in full precision, so the rest comes by the parameter and stays out of the cache.
        return Master(weight, self.store.reader.fetch(chunk.rest, span, device).wait()).value().to(dtype)

    def own_memory(self, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        weight, store = self.slot.chunk.weight, self.store
        if not weight.is_resident or (dtype, device) != (weight.dtype, store.device) or store.closed:
            return None
        store.reader.wait(weight)
        return weight.view(self.slot.span)

    def store_alone(self, values: Tensor) -> None:
        store = self.store
        if store.world.size == 1:
            self.store_together(values, are_agreed=False)
        else:
            store.streams.drain("a write")
            store.lone_writes.write(self, self.slot.number, self.slot.name, values)

    def store_together(self, values: Tensor, are_agreed: bool) -> None:
        chunk = self.slot.chunk
        if values.dtype != chunk.dtype:
            chunk.keep_master()
        self.store.write(self.slot.name, chunk.buffers, self.slot.span, values, chunk.assign, are_agreed)
