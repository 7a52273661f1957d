"""Shards a module's parameters for the length of one run, and gives them back."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import count

import torch
from torch import Tensor, nn

from lightning_zero3.gradients.hooks import GradientHooks
from lightning_zero3.model import bnb
from lightning_zero3.model.aliases import find_aliases
from lightning_zero3.model.init_shard import gather_init_shards
from lightning_zero3.model.packing import ChunkPlan, first_values, plan_chunks
from lightning_zero3.model.parameter import BoundParameter, binding_of
from lightning_zero3.model.progress import progress_bar
from lightning_zero3.model.residency import Residency
from lightning_zero3.model.validation import check_parameters, check_untied, have_own_sources
from lightning_zero3.model.weights import ids_of_weights, ignored_by_ddp, is_quantized_part, layer_of, named_weights
from lightning_zero3.shards.cache import DeviceCache
from lightning_zero3.shards.chunk import Chunk, InSlot, Slot
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage import host, machine
from lightning_zero3.storage.tiers import HOST, Role, Tier
from lightning_zero3.tensor import foreign, pointers
from lightning_zero3.tensor.sharded import ShardedTensor, become, set_plain_gradient, wrap
from lightning_zero3.tensor.source import Source
from lightning_zero3.tensor.view import shown_in
from lightning_zero3.torch_private import compiler

_SMALL_COPIES_BYTES = 2 * 10**9  # Several ranks get whole copies back only if that is no strain on any machine.


class ShardedModel:
    def __init__(
        self,
        module: nn.Module,
        store: ShardStore,
        cache: DeviceCache,
        hooks: GradientHooks,
        chunk_bytes: int,
        autocast: torch.dtype | None,
        optimized: Callable[[], Iterable[Tensor]],
    ) -> None:
        """`optimized` lists the optimizers' parameters, which go on training even if they leave the module."""
        self._optimized = optimized
        self.module, self._store, self._cache, self._hooks = module, store, cache, hooks
        self._world, self._chunk_bytes, self._autocast = store.world, chunk_bytes, autocast
        self.bound: list[BoundParameter] = []
        self.residency = Residency(module, store)
        self._aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._chunk_numbers, self._slot_numbers = count(), count()

    def shard(self, everywhere: bool = False) -> None:
        """Shard the parameters that are new, with rank 0's values, and let go of those that have left the module.

        Collective if there are any. Parameters on another device are left alone, unless `everywhere` is set.
        """
        local = ignored_by_ddp(self.module)
        if not everywhere and not local and self._is_as_sharded():
            return
        parameters = {
            name: weight
            for name, weight in named_weights(self.module).items()
            if not local or not (name in local or (is_quantized_part(weight) and name.rpartition(".")[0] in local))
        }
        check_untied(parameters)
        self._release_all_but([*parameters.values(), *self._optimized()])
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
        plain = {name: weight for name, weight in new.items() if not is_quantized_part(weight)}
        aliases, buffers = find_aliases(self.module, plain, self._store.device), []
        with progress_bar("Sharding the weights", self._world.rank, sum(p.nbytes for p in new.values())) as progress:
            for plan in plans:
                buffers.append(self._shard_chunk(plan).weight)
                progress.update(sum(weight.nbytes for weight in plan.parameters.values()))
        self._cache.expect(buffers)
        for alias in aliases:
            self._aliases[id(alias.tensor)] = alias.follow()
        for name in (name for name, weight in new.items() if bnb.is_packed(weight)):
            self._aliases.update({id(alias): alias for alias in bnb.relink(layer_of(self.module, name), new[name])})
        bnb.serve()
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

    def _is_as_sharded(self) -> bool:
        parameters = [item.parameter for item in self._still_bound()]
        is_same = len(parameters) == len(self.bound) and ids_of_weights(self.module) == set(map(id, parameters))
        return is_same and have_own_sources(parameters)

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
        chunk.fill(first_values(plan, self._world))
        for (name, parameter), span in zip(members.items(), layout.spans, strict=True):
            backing = InSlot(Slot(next(self._slot_numbers), name, chunk, span), self._cache)
            self.bound.append(BoundParameter(parameter, backing, self._hooks, self.residency.leave_views_behind))
        host.trim_heap(chunk.weight.nbytes)  # Or the model would be in memory twice until the last chunk.
        return chunk
