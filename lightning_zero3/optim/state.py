"""A fused optimizer's state.

`optimizer.state` keeps the optimizer's own keys and meaning. Its tensors are sharded ones over buffers in the weights'
own layout, so each rank has the state of exactly the weights that it owns.
"""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor

from lightning_zero3.model.parameter import BoundParameter
from lightning_zero3.ops.master import master_dtype
from lightning_zero3.ops.rules import SQUARES
from lightning_zero3.shards.backings import InBuffer, InCompactBuffer
from lightning_zero3.shards.chunk import Chunk
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.storage.tiers import Role
from lightning_zero3.tensor.layout import Span
from lightning_zero3.tensor.sharded import ShardedTensor, shows_source, wrap
from lightning_zero3.tensor.source import Source
from lightning_zero3.tensor.view import blank_like, flat_in_order_of

Keys = tuple[str | None, ...]


class FusedState:
    def __init__(self, optimizer: torch.optim.Optimizer, counts_steps: type | None, dtype: torch.dtype | None) -> None:
        """`dtype` is that of compact state, or None for the masters'."""
        self._optimizer, self._counts_steps, self.compact_dtype = optimizer, counts_steps, dtype
        self._buffers: weakref.WeakKeyDictionary[Chunk, dict[str, FlatBuffer]] = weakref.WeakKeyDictionary()
        self._sources: dict[int, dict[str, weakref.ref[Source]]] = {}  # By the slot's number.

    def buffers(self, chunk: Chunk) -> dict[str, FlatBuffer]:
        return self._buffers.get(chunk, {})

    def stored_dtype(self, chunk: Chunk, key: str = "") -> torch.dtype:
        if self.compact_dtype == torch.int8 and key in SQUARES:
            return torch.uint8
        return self.compact_dtype or master_dtype(chunk.dtype)

    def span_to_update(self, span: Span) -> Span:
        """Compact state is updated in whole blocks."""
        return span.padded if self.compact_dtype else span

    def buffer_with(self, bound: BoundParameter, key: str | None) -> FlatBuffer | None:
        """Where a parameter's state is once it is taken over. None if it has none, whatever the buffer still holds."""
        has_state = key is not None and self._optimizer.state.get(bound.parameter, {}).get(key) is not None
        return self._buffers[bound.slot.chunk][str(key)] if has_state else None

    def next_count(self, bound: BoundParameter, keys: Keys) -> float:
        """The number of a parameter's next step. Where the optimizer keeps none, only the first is told apart."""
        return self._next_count(self._optimizer.state.get(bound.parameter, {}), keys)

    def list_in_order(self, members: Iterable[tuple[BoundParameter, Keys]]) -> None:
        """Enter parameters in `optimizer.state` in torch's order, since `advance` comes to them chunk by chunk."""
        for bound, keys in members:
            if any(keys) or self._counts_steps:
                self._optimizer.state.setdefault(bound.parameter, {})

    def advance(self, members: Iterable[tuple[BoundParameter, Keys]]) -> Iterator[float]:
        """Make the state of some parameters ready for their next step, count that, and yield its number. Collective."""
        states = self._optimizer.state
        for bound, keys in members:
            state = states[bound.parameter] if any(keys) or self._counts_steps else {}
            count, sources = self._next_count(state, keys), self._sources.get(bound.slot.number, {})
            for key in keys:
                if key and (key not in sources or getattr(state.get(key), "zero3_source", self) is not sources[key]()):
                    self._own(bound, state, key)
            # Compact state is rounded by the step's number, so it is counted even where the optimizer does not.
            if self._counts_steps is int or (self.compact_dtype and any(keys) and not self._counts_steps):
                state["step"] = int(count)
            elif self._counts_steps:
                if isinstance(step := state.get("step"), Tensor) and step.is_cpu:
                    step.fill_(count)
                else:
                    state["step"] = torch.tensor(count, dtype=torch.float32, device="cpu")
            yield count

    def _next_count(self, state: dict[str, Any], keys: Keys) -> float:
        if self._counts_steps:
            return float(state.get("step", 0)) + 1
        if not keys[0] or state.get(keys[0]) is None:
            return 1
        return float(state.get("step", 1)) + 1 if self.compact_dtype else 2

    def take_over(self, bound: BoundParameter, keys: Keys) -> None:
        """Move state that was loaded, or made by the optimizer, into our buffers. Collective."""
        state = self._optimizer.state.get(bound.parameter, {})
        for key in filter(None, keys):
            if isinstance(value := state.get(key), Tensor) and not value.is_sparse:
                self._own(bound, state, key)

    def _own(self, bound: BoundParameter, state: dict[str, Any], key: str) -> None:
        """Make `state[key]` a tensor over our buffer, with the values that it has or should start with."""
        slot, chunk = bound.slot, bound.slot.chunk
        sources, value = self._sources.setdefault(slot.number, {}), state.get(key)
        earlier = sources[key]() if key in sources else None
        if earlier is not None and value is not None and shows_source(value, earlier, bound.parameter):
            return
        dtype, name, buffers = master_dtype(chunk.dtype), f"{key} of {slot.name}", self._buffers.setdefault(chunk, {})
        if value is not None and value.shape != bound.parameter.shape:
            raise ValueError(
                f"The optimizer's {name} has shape {tuple(value.shape)}, but the parameter has "
                f"{tuple(bound.parameter.shape)}. Delete a parameter's state when its shape changes."
            )
        if key not in buffers:
            stored = self.stored_dtype(chunk, key)
            buffers[key] = chunk.store.allocate(name, chunk.layout, stored, Role.STATE, chunk.placement_group)
        if earlier is not None:
            earlier.move_out()
        initial = self._optimizer.defaults.get("initial_accumulator_value", 0)
        if value is None and (initial or key in sources):  # Otherwise the buffer has zeros in this place.
            value = torch.full(bound.parameter.shape, initial, dtype=dtype, device="cpu")
        place = name, chunk.store, buffers[key], slot.span
        source = Source(
            name, slot.span.numel, InCompactBuffer(*place, dtype) if self.compact_dtype else InBuffer(*place)
        )
        if _is_sharded_apart(value, bound, dtype):  # Its holders follow it here.
            source.write(flat_in_order_of(bound.parameter, value, dtype))
            value.zero3_source.backing, sources[key] = source.backing, weakref.ref(value.zero3_source)
            return
        sources[key] = weakref.ref(source)
        if value is not None:
            source.write(flat_in_order_of(bound.parameter, value.to_dense() if value.is_sparse else value, dtype))
        state[key] = wrap(source, blank_like(bound.parameter, dtype), chunk.store.device)


def _is_sharded_apart(value: object, bound: BoundParameter, dtype: torch.dtype) -> TypeGuard[ShardedTensor]:
    """Whether `value` is state as an optimizer's own step has it: in a buffer of its own, in the form that we need."""
    if not isinstance(value, ShardedTensor) or not isinstance(backing := value.zero3_source.backing, InBuffer):
        return False
    is_apart = backing.is_apart and backing.store is bound.slot.chunk.store
    return is_apart and value.dtype == dtype and shows_source(value, value.zero3_source, bound.parameter)
