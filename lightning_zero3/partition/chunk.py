"""A chunk of weights, the unit of transfer and placement, and a parameter's slot in it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_zero3.ops.master import REST_DTYPE, Master, master_dtype
from lightning_zero3.partition.cache import DeviceCache
from lightning_zero3.partition.layout import Layout, Span
from lightning_zero3.partition.plane import Bundle, Plane
from lightning_zero3.partition.source import Home
from lightning_zero3.partition.store import Store
from lightning_zero3.storage.staging import copy, write_shards
from lightning_zero3.storage.tiers import Role


def weight_dtype(dtype: torch.dtype, trainable: bool, autocast: torch.dtype | None) -> torch.dtype:
    """The dtype of the plane that operators read. Under autocast it is the one that they would cast to."""
    if dtype != torch.float32 or autocast is None:
        return dtype
    return autocast if trainable or autocast == torch.bfloat16 else dtype  # An fp16 copy costs memory; a split, none.


class Chunk:
    """The planes are as in ops/master.py. 16-bit parameters get their `rest` when they are first updated."""

    def __init__(
        self, store: Store, index: int, name: str, layout: Layout, dtype: torch.dtype, read_as: torch.dtype
    ) -> None:
        """`name` is that of its first parameter."""
        self.store, self.index, self.layout, self.dtype = store, index, layout, dtype
        self.name, self.bundle = f"chunk {index} ({name})", Bundle()
        self.weight = store.allocate(self.name, layout, read_as, Role.WEIGHTS, self.bundle)
        self.rest: Plane | None = None
        if read_as != dtype:
            self.rest = store.allocate(self.name, layout, REST_DTYPE[read_as], Role.WEIGHTS, self.bundle)

    @property
    def planes(self) -> list[Plane]:
        return [self.weight] if self.rest is None else [self.weight, self.rest]

    @property
    def lacks_master(self) -> bool:
        return self.rest is None and self.dtype in REST_DTYPE

    def fill(self, shard: Tensor) -> None:
        """Give this rank's shard its first values. Collective."""

        def job() -> None:
            write_shards([plane.shard for plane in self.planes], shard, self.assign)

        self.store.pipeline.wait(self.store.submit(job, self.planes, self.layout.whole), self.name)

    def keep_master(self) -> None:
        """From now on, hold 16-bit parameters in full precision. Collective."""
        if self.lacks_master:
            dtype = REST_DTYPE[self.dtype]
            rest = self.rest = self.store.allocate(self.name, self.layout, dtype, Role.MASTERS, self.bundle)
            if rest.dtype.is_floating_point:  # A remainder starts at zero; a whole master, at the weight.
                self.store.submit(lambda: copy(rest.shard, self.weight.shard), [rest], self.layout.whole, [self.weight])

    @property
    def assign(self) -> Callable[..., None] | None:
        """How values get into tiles of `planes`, unless by a plain copy."""
        return None if self.rest is None else lambda values, weight, rest: Master(weight, rest).assign(values)


@dataclass(frozen=True, eq=False)
class Slot:
    number: int  # The same on every rank.
    name: str
    chunk: Chunk
    span: Span


class InSlot(Home):
    """A parameter's values."""

    copies_lazily = True

    def __init__(self, slot: Slot, cache: DeviceCache) -> None:
        self.slot, self._cache = slot, cache

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        chunk = self.slot.chunk
        return chunk.dtype if chunk.rest is None else master_dtype(chunk.dtype)

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        chunk, span = self.slot.chunk, self.slot.span
        chunk.store.check_process(self.slot.name)
        wants_master = chunk.rest is not None and dtype != chunk.weight.dtype
        if device == chunk.store.device and not chunk.store.closed:
            weight = self._cache.read(chunk.weight, span)
        else:
            weight = chunk.weight.fetch(span, device).wait()
        if chunk.rest is None or not wants_master:
            return weight.to(dtype)
        # Few operators read in full precision, so the rest comes by the parameter and stays out of the cache.
        return Master(weight, chunk.rest.fetch(span, device).wait()).value().to(dtype)

    def write(self, values: Tensor) -> bool:
        chunk = self.slot.chunk
        if chunk.store.closed:
            return False
        if values.dtype != chunk.dtype:
            chunk.keep_master()
        chunk.store.write(self.slot.name, chunk.planes, self.slot.span, values, chunk.assign)
        return True

    @property
    def store(self) -> Store:
        return self.slot.chunk.store
