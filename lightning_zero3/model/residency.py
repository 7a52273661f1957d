"""Decides which chunks on the device show their weights as ordinary tensors. Only a lone rank has whole weights there.

Note [Residency]
Nothing tells us when a resident parameter is read, so its memory must stay where it is and be up to date at all
times. A chunk is exposed only at the start of a batch, and only if it is updated on the compute stream or the step
waits for its update. It is withdrawn before it moves, which is possible only while no view or graph refers to its
parameters.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from lightning_zero3.model import bnb
from lightning_zero3.model.parameter import BoundParameter
from lightning_zero3.shards.chunk import Chunk
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage.tiers import Role, Tier
from lightning_zero3.tensor import tracing
from lightning_zero3.tensor.resident import PlainContents, is_in_no_graph
from lightning_zero3.torch_private import compiler

_SENTINEL_EVERY = 16  # Chunks. No more than the cache looks ahead.


class Residency:
    def __init__(self, module: nn.Module, store: ShardStore) -> None:
        self._module, self._store = module, store
        self._members: dict[FlatBuffer, list[BoundParameter]] = {}  # Of each chunk that may be exposed, by its weight.
        self._abandoned: list[tuple[str, weakref.ref[torch.UntypedStorage]]] = []
        self._passes, self._awaits_backward = 0, False
        self._settled_for: object = None

    def track(self, bound: Iterable[BoundParameter]) -> None:
        """Call with all the sharded parameters, whenever they have changed."""
        if self._store.world.size > 1:
            return
        # cuDNN points a recurrent layer's weights at a buffer of its own, from C++.
        recurrent = (part for part in self._module.modules() if isinstance(part, nn.RNNBase))
        repointed = {id(weight) for part in recurrent for weight in part.parameters() if weight.is_cuda}
        packed = set(map(id, bnb.parts_of_4_bits(self._module)))
        earlier, self._members, self._settled_for = self._members, {}, None
        for item in bound:
            is_ordinary = item.parameter.zero3_plain_class is nn.Parameter and id(item.parameter) not in repointed
            if is_ordinary or id(item.parameter) in packed:
                self._members.setdefault(item.slot.chunk.weight, []).append(item)
        for buffer in earlier.keys() - self._members.keys():
            buffer.is_exposed, buffer.version = False, object()

    @contextmanager
    def passing(self, leaves_graph: bool | None) -> Iterator[None]:
        """Around a pass. `leaves_graph` says whether a backward is due after it, or is None if it has no say."""
        self._passes += 1
        if leaves_graph is not None:
            self._awaits_backward = leaves_graph
        try:
            yield
        finally:
            self._passes -= 1

    def expose(self, sentinels: bool, room_for_casts: bool, step_may_wait: bool) -> None:
        """Make resident whatever can be. Call it before a batch.

        `sentinels` keeps a few chunks sharded, whose reads start prefetches and let the planner look at memory.
        Under autocast a resident weight is fp32, and torch keeps its 16-bit cast until backward: `room_for_casts`.
        `step_may_wait` adds the weights whose state is offloaded.
        """
        if self._store.has_other_readers:  # One may be inside an operator on a parameter whose class would change.
            return
        settings = sentinels, room_for_casts, step_may_wait
        if self._passes or self._settled_for == (self._store.allocator.changes, settings):
            return
        elsewhere = {buffer.placement_group for buffer in self._store.buffers() if buffer.tier is not Tier.DEVICE}
        state_is_offloaded = self._store.allocator.tiers[Role.STATE] in (Tier.HOST, Tier.DISK)
        settled = True
        for buffer, members in self._members.items():
            chunk = members[0].slot.chunk
            is_split = chunk.placement_group in elsewhere or (
                state_is_offloaded and any(item.parameter.requires_grad for item in members)
            )
            wanted = buffer.tier is Tier.DEVICE and not (
                (is_split and (chunk.is_cast or not step_may_wait))
                or (sentinels and chunk.index % _SENTINEL_EVERY == 0)
                or (chunk.is_cast and not room_for_casts)
                or any(tracing.was_compiled(item.parameter) for item in members)  # It would be compiled again.
            )
            if any(contents.is_hidden for _, contents in self._resident(buffer)):
                settled &= self.release(buffer)
            if wanted and not buffer.is_exposed:
                settled &= self._expose(chunk, members)
            elif not wanted:
                settled &= self.release(buffer)
                if buffer.tier is not Tier.DEVICE:
                    chunk.store_for_fetching()
        self._settled_for = (self._store.allocator.changes, settings) if settled else None

    def withdraw(self) -> None:
        """Make sharded whatever can be, so that it is free to move. Call it before a batch."""
        for buffer in self._members:
            self.release(buffer)

    def release(self, buffer: FlatBuffer) -> bool:
        """Withdraw a buffer's resident parameters if nothing needs them. Say whether the buffer may move now."""
        if buffer.is_exposed:
            members = self._resident(buffer)
            if not all(contents.is_idle(self._graphs_are_spent) for _, contents in members):
                return False
            for item, contents in members:
                contents.withdraw(frees_memory=True)
                item.parameter.zero3_source.release_copies()  # A pointer's copy may have missed a write.
            buffer.is_exposed, buffer.version, self._settled_for = False, object(), None
            compiler.recheck_parameters(self._module)
        return True

    def is_pinned(self, buffer: FlatBuffer) -> bool:
        return buffer.is_exposed and not all(
            contents.is_idle(self._graphs_are_spent) for _, contents in self._resident(buffer)
        )

    def leave_views_behind(self, bound: BoundParameter) -> None:
        """Move a resident parameter's chunk, before `p.data = x`, so that its views keep the old values."""
        buffer = bound.slot.chunk.weight
        members = self._resident(buffer)
        self._store.move(buffer, Tier.DEVICE)
        for item, contents in members:
            if item is not bound:
                self._abandoned.append((item.slot.name, weakref.ref(contents.plain.untyped_storage())))
            contents.move_to(buffer.memory[item.slot.span.slice])

    def check(self) -> None:
        """Raise if a parameter, or a view of one, has lost its link to the weight that a step is about to update."""
        abandoned, self._abandoned = self._abandoned, []
        for name in (name for name, storage in abandoned if storage() is not None):
            raise RuntimeError(
                f"A view of {name} stopped following it when another parameter's `.data` was assigned. Take views "
                "where they are used, or from `parameter.data`."
            )
        for buffer in self._members:
            for item, contents in self._resident(buffer):
                if contents.plain.data_ptr() != contents.address:
                    raise RuntimeError(
                        f"{item.slot.name} was given other memory without `parameter.data = value`, so the optimizer's "
                        "update would not reach it. Assign to `.data`, or use `copy_`."
                    )

    def await_updates(self) -> None:
        """Call after a step. Only a chunk whose state is not on the device has an update to wait for."""
        for buffer in self._members:
            if buffer.is_exposed:
                self._store.reader.wait(buffer)

    @property
    def _graphs_are_spent(self) -> bool:
        return not self._passes and not self._awaits_backward

    def _resident(self, buffer: FlatBuffer) -> list[tuple[BoundParameter, PlainContents]]:
        return [(item, contents) for item in self._members[buffer] if (contents := item.contents) is not None]

    def _hide_all(self) -> None:
        for buffer in self._members:
            for _, contents in self._resident(buffer):
                contents.hide()
        self._settled_for = None
        compiler.recheck_parameters(self._module)

    def _expose(self, chunk: Chunk, members: Sequence[BoundParameter]) -> bool:
        if not all(self._can_show(item) for item in members):
            return False
        try:
            chunk.store_for_operators()
        except (torch.OutOfMemoryError, MemoryError):
            return False
        self._store.reader.wait(chunk.weight)
        for item in members:
            PlainContents(item.parameter, chunk.weight.memory[item.slot.span.slice], self._hide_all)
        chunk.weight.is_exposed = True
        compiler.recheck_parameters(self._module)
        return True

    def _can_show(self, item: BoundParameter) -> bool:
        parameter = item.parameter
        return (
            item.is_bound
            and parameter.zero3_source.backing is item.backing
            and parameter.dtype == item.slot.chunk.dtype
            and not parameter.zero3_source.has_lazy_copies  # They count on hearing of each write.
            and is_in_no_graph(parameter, self._graphs_are_spent)
        )
