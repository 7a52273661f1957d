"""Shards a module's parameters for the length of one run, and gives them back."""

import weakref
from collections import Counter
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_zero3.gradients.hooks import GradientHooks
from lightning_zero3.model.aliases import find_aliases
from lightning_zero3.model.construction import InitShard, gather_init_shards
from lightning_zero3.model.parameter import BoundParameter, binding_of
from lightning_zero3.model.residency import Residency
from lightning_zero3.model.validation import check_parameters, check_untied
from lightning_zero3.ops.master import REST_DTYPE
from lightning_zero3.shards.cache import DeviceCache
from lightning_zero3.shards.chunk import Chunk, InSlot, Slot, weight_dtype
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage import host, machine
from lightning_zero3.storage.tiers import HOST, Role, Tier
from lightning_zero3.tensor import foreign, pointers
from lightning_zero3.tensor.layout import Layout, pack
from lightning_zero3.tensor.sharded import ShardedTensor, become, set_plain_gradient, wrap
from lightning_zero3.tensor.source import Source
from lightning_zero3.tensor.view import blank_like, shown_in, values_of
from lightning_zero3.torch_private import compiler

_SMALL_COPIES_BYTES = 2 * 10**9  # Several ranks get whole copies back only if that is no strain on any machine.


class ChunkPlan(NamedTuple):
    parameters: dict[str, nn.Parameter]
    layout: Layout
    dtype: torch.dtype
    read_as: torch.dtype  # Under autocast, the 16-bit dtype that operators read.

    @property
    def itemsize(self) -> int:
        return self.read_as.itemsize + (REST_DTYPE[self.read_as].itemsize if self.read_as != self.dtype else 0)


def plan_chunks(
    parameters: dict[str, nn.Parameter], chunk_bytes: int, ranks: int, autocast: torch.dtype | None
) -> list[ChunkPlan]:
    """Pack parameters into chunks, in the module's order. Frozen ones go apart, so that they cost no state."""
    kinds: dict[tuple[torch.dtype, bool], list[str]] = {}
    for name, parameter in parameters.items():
        kinds.setdefault((parameter.dtype, parameter.requires_grad), []).append(name)
    plans = []
    for (dtype, trainable), names in kinds.items():
        numels = [parameters[name].numel() for name in names]
        for members in pack(numels, chunk_bytes // dtype.itemsize):
            layout = Layout.of((numels[index] for index in members), ranks)
            chosen = {names[index]: parameters[names[index]] for index in members}
            plans.append(ChunkPlan(chosen, layout, dtype, weight_dtype(dtype, trainable, autocast)))
    position = {name: index for index, name in enumerate(parameters)}
    return sorted(plans, key=lambda plan: position[next(iter(plan.parameters))])


class ShardedModel:
    def __init__(
        self,
        module: nn.Module,
        store: ShardStore,
        cache: DeviceCache,
        hooks: GradientHooks,
        chunk_bytes: int,
        autocast: torch.dtype | None,
    ) -> None:
        self.module, self._store, self._cache, self._hooks = module, store, cache, hooks
        self._world, self._chunk_bytes, self._autocast = store.world, chunk_bytes, autocast
        self.bound: list[BoundParameter] = []
        self.residency = Residency(module, store)
        self._aliases: weakref.WeakValueDictionary[int, ShardedTensor] = weakref.WeakValueDictionary()
        self._chunk_numbers, self._slot_numbers = count(), count()

    def shard(self, everywhere: bool = False) -> None:
        """Shard the parameters that are new, with rank 0's values, and let go of those that have left the module.

        Collective if there are any. Parameters on another device are left alone, unless `everywhere` is set.
        """
        local = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())  # Each rank has its own, as under DDP.
        parameters = {name: parameter for name, parameter in self.module.named_parameters() if name not in local}
        check_untied(parameters)
        self._release_all_but(parameters.values())
        new = {
            name: parameter
            for name, parameter in parameters.items()
            if binding_of(parameter) is None and (everywhere or parameter.device == self._store.device)
        }
        if not new and not everywhere:
            return
        check_parameters(self.module, new, self._world, self._store.device)
        plans, allocator = plan_chunks(new, self._chunk_bytes, self._world.size, self._autocast), self._store.allocator
        nbytes = sum(allocator.footprint(plan.layout, plan.itemsize, Role.WEIGHTS) for plan in plans)
        self._store.drop_mirrors()
        allocator.require(Role.WEIGHTS, Counter({Role.WEIGHTS: nbytes}))
        aliases = find_aliases(self.module, new, self._store.device)
        self._cache.expect([self._shard_chunk(plan).weight for plan in plans])
        for alias in aliases:
            self._aliases[id(alias.tensor)] = alias.follow()
        foreign.serve(self.module)
        self.residency.track(self.bound)
        compiler.recheck_parameters(self.module)
        if everywhere:
            gather_init_shards(self._world)
        host.return_freed_memory()

    def close(self, together: bool) -> None:
        """Close the store, and leave the module usable on the host. Unless `together`, no rank waits for another."""
        bound, self.bound = self._still_bound(), []
        self._cache.forget([item.slot.chunk.weight for item in bound])
        pointers.release_copies()
        for item in bound:
            item.unbind()
        self.residency.track(())
        self._store.close(together)
        parameters = [item.parameter for item in bound]
        whole = together and self._has_room_for(sum(parameter.nbytes for parameter in parameters))
        del bound  # So that each chunk is freed as its last parameter is copied.
        aliases: dict[Source, list[ShardedTensor]] = {}
        for alias in (alias for alias in self._aliases.values() if isinstance(alias, ShardedTensor)):
            aliases.setdefault(alias.zero3_source, []).append(alias)
        for parameter in parameters:
            set_plain_gradient(parameter, None)
            source = parameter.zero3_source
            values = source.backing.read(parameter.dtype, HOST) if whole else None
            for tensor in (parameter, *aliases.pop(source, ())):
                become(tensor, wrap(source, tensor, HOST) if values is None else shown_in(values, tensor))

    def _has_room_for(self, copy_bytes: int) -> bool:
        ranks = len(self._world.node)
        small = ranks == 1 or ranks * copy_bytes <= _SMALL_COPIES_BYTES
        room = min(machine.free_host_bytes(), self._store.allocator.ledger.free(Tier.HOST))
        return all(self._world.exchange("teardown", small and ranks * copy_bytes < room))

    def _still_bound(self) -> list[BoundParameter]:
        return [item for item in self.bound if item.is_bound]

    def _release_all_but(self, parameters: Iterable[Tensor]) -> None:
        present = {id(parameter) for parameter in parameters}
        gone = [item for item in self.bound if id(item.parameter) not in present or not item.is_bound]
        if gone:
            for item in gone:
                self._hooks.accumulators.clear(item.slot)
                item.unbind()
            self.bound = self._still_bound()
            self.residency.track(self.bound)
            emptied = {item.slot.chunk for item in gone} - {item.slot.chunk for item in self.bound}
            self._cache.forget(chunk.weight for chunk in emptied)
            for chunk in emptied:
                self._hooks.accumulators.buffers.pop(chunk, None)

    def _shard_chunk(self, plan: ChunkPlan) -> Chunk:
        members, layout, name = plan.parameters, plan.layout, next(iter(plan.parameters))
        chunk = Chunk(self._store, next(self._chunk_numbers), name, layout, plan.dtype, plan.read_as)
        packed = host.empty(layout.whole.numel, chunk.dtype).zero_()
        for parameter, span in zip(members.values(), layout.spans, strict=True):
            values = values_of(parameter, HOST) if isinstance(parameter, ShardedTensor) else parameter.detach()
            shown_in(packed[span.slice], blank_like(parameter)).copy_(values)
        with self._world.channel.lock:
            self._world.exchange(what := f"the first values of {name}")
            own = self._world.channel.scatter(packed, what)
        chunk.fill(own)
        for (name, parameter), span in zip(members.items(), layout.spans, strict=True):
            backing = InSlot(Slot(next(self._slot_numbers), name, chunk, span), self._cache)
            self.bound.append(BoundParameter(parameter, backing, self._hooks, self.residency.leave_views_behind))
        host.trim_heap(chunk.weight.nbytes)  # Or the model would be in memory twice until the last chunk.
        return chunk


def own_host_bytes(parameter: Tensor) -> int:
    """Return how much host memory this rank frees when the parameter moves into a chunk."""
    if isinstance(parameter, ShardedTensor):
        backing = parameter.zero3_source.backing
        return backing.shard.nbytes if isinstance(backing, InitShard) else 0
    return parameter.nbytes if type(parameter) is nn.Parameter and parameter.is_cpu and not parameter.is_sparse else 0
