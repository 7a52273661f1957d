"""Shards a module's parameters for the length of one run, and gives them back."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

import torch
from torch import Tensor, nn

from lightning_zero3.ops.kernels import Kernels
from lightning_zero3.ops.master import REST_DTYPE
from lightning_zero3.partition.admission import check_parameters, check_untied
from lightning_zero3.partition.cache import DeviceCache, Pass
from lightning_zero3.partition.chunk import Chunk, InSlot, Slot, weight_dtype
from lightning_zero3.partition.construction import Draft, make_drafts_whole
from lightning_zero3.partition.gradients import Accumulators
from lightning_zero3.partition.intake import Intake
from lightning_zero3.partition.layout import Layout, pack
from lightning_zero3.partition.parameter import BoundParameter
from lightning_zero3.partition.placement import Options, Route, place
from lightning_zero3.partition.plane import HOST
from lightning_zero3.partition.store import Store
from lightning_zero3.partition.team import Team
from lightning_zero3.partition.tensor import LOANS_KEPT, ShardedTensor, become, set_plain_gradient, wrap
from lightning_zero3.partition.view import blank_like, shown_in, values_of
from lightning_zero3.storage import host, machine
from lightning_zero3.storage.conveyor import Conveyor
from lightning_zero3.storage.tiers import Role, Tier
from lightning_zero3.torch_private import compiler

MOST_TRANSIT_BYTES = 2 * 10**9
_SMALL_COPIES_BYTES = 2 * 10**9  # Several ranks get whole copies back only if that is no strain on any machine.


class Partitioner:
    def __init__(
        self, module: nn.Module, options: Options, team: Team, device: torch.device, autocast: torch.dtype | None
    ) -> None:
        self.module, self.options, self.team, self.device, self._autocast = module, options, team, device, autocast
        self.placement = place(options, team, device, sum(map(_own_host_bytes, module.parameters())))
        self.store = Store(team, device, self.placement, options.folders)
        self.cache, self.conveyor = DeviceCache(self.store), Conveyor(device)
        with machine.running_on(self.placement.cpus):
            self.kernels = Kernels(_updating_devices(options, device), self.placement.threads)
        self.accumulators = Accumulators(self.store, self.kernels, self.placement.cpus)
        self.working_bytes, self.conveyor_bytes = self.placement.working_bytes, 0
        self.intake = Intake(self.store, self.accumulators)
        self.bound: list[BoundParameter] = []
        self._chunk_numbers, self._slot_numbers = count(), count()
        self._loans: deque[Tensor] = deque()

    def adopt(self, everywhere: bool = False) -> None:
        """Shard the parameters that are new, with rank 0's values, and let go of those that have left the module.

        Collective if there are any. Only if asked to take them from `everywhere` does it move any to our device.
        """
        local = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())  # Each rank has its own, as under DDP.
        parameters = {name: parameter for name, parameter in self.module.named_parameters() if name not in local}
        check_untied(parameters)
        self._release_all_but(parameters.values())
        new = {
            name: parameter
            for name, parameter in parameters.items()
            if binding_of(parameter) is None and (everywhere or parameter.device == self.device)
        }
        if not new and not everywhere:
            return
        check_parameters(self.module, new, self.team, self.device)
        plans = self._plan(new)
        self.store.require(Role.WEIGHTS, sum((self._cost(*plan) for plan in plans), Counter()))
        self.cache.expect([self._adopt_chunk(*plan).weight for plan in plans])
        compiler.recheck_parameters(self.module)
        if everywhere:
            make_drafts_whole(self.team)
        host.return_freed_memory()
        self.share_out(self.working_bytes)

    @contextmanager
    def running(self, kind: Pass) -> Iterator[None]:
        """Around a forward or backward pass, so that weights are prefetched."""
        self.share_out(self.working_bytes)
        outer_loans, self._loans = self._loans, deque(maxlen=LOANS_KEPT)
        outer_loans.clear()
        try:
            with self.cache.following(kind):
                yield
        finally:
            self._loans = outer_loans

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Around backward. On leaving, the gradients are averaged over the ranks. Collective."""
        with self.running(Pass.BACKWARD), self.intake.backward(self._still_bound()):
            yield

    @property
    def working_bytes_in_use(self) -> int:
        return self.cache.nbytes + self.accumulators.transit_bytes + self.conveyor.nbytes

    def share_out(self, working_bytes: int) -> None:
        """Divide the device memory that planes do not take among the cache and the data in transit."""
        self.working_bytes = working_bytes
        working_bytes = max(0, min(working_bytes, self.store.ledger.free(Tier.DEVICE)))
        streams = self.device.type == "cuda" and self.options.route is not Route.CPU
        self.conveyor_bytes = Conveyor.share_of(working_bytes) if streams else 0
        self.accumulators.transit_limit_bytes = min(working_bytes // 4, MOST_TRANSIT_BYTES)
        self.cache.limit_bytes = working_bytes - self.accumulators.transit_limit_bytes - self.conveyor_bytes
        self.cache.shrink(self.cache.limit_bytes)

    def collect_gradients(self) -> None:
        """Call before gradients are used together. Collective."""
        self.intake.collect(self._still_bound())

    def close(self, together: bool) -> None:
        """Leave the module usable on the host. Unless the ranks close `together`, nothing is exchanged or awaited."""
        bound, self.bound = self._still_bound(), []
        self.accumulators.close(together)
        self.cache.forget([item.slot.chunk.weight for item in bound])
        self._loans.clear()
        for item in bound:
            item.unbind()
        self.conveyor.close(wait=together)
        self.store.close(together)
        if together:
            self.kernels.close()
        parameters = [item.parameter for item in bound]
        whole = together and self._has_room_for(sum(parameter.nbytes for parameter in parameters))
        del bound  # So that each chunk is freed as its last parameter is copied.
        for parameter in parameters:
            set_plain_gradient(parameter, None)
            become(parameter, values_of(parameter, HOST) if whole else wrap(parameter.zero3_source, parameter, HOST))

    def _has_room_for(self, copy_bytes: int) -> bool:
        ranks = len(self.team.node)
        small = ranks == 1 or ranks * copy_bytes <= _SMALL_COPIES_BYTES
        room = min(machine.free_host_bytes(), self.store.ledger.free(Tier.HOST))
        return all(self.team.meet("teardown", small and ranks * copy_bytes < room))

    def _still_bound(self) -> list[BoundParameter]:
        return [item for item in self.bound if item.is_bound]

    def _release_all_but(self, parameters: Iterable[Tensor]) -> None:
        present = {id(parameter) for parameter in parameters}
        gone = [item for item in self.bound if id(item.parameter) not in present or not item.is_bound]
        if gone:
            for item in gone:
                self.accumulators.clear(item.slot)
                item.unbind()
            self.bound = self._still_bound()
            emptied = {item.slot.chunk for item in gone} - {item.slot.chunk for item in self.bound}
            self.cache.forget(chunk.weight for chunk in emptied)
            for chunk in emptied:
                self.accumulators.planes.pop(chunk, None)

    def _plan(self, parameters: dict[str, nn.Parameter]) -> list[tuple[dict[str, nn.Parameter], Layout, torch.dtype]]:
        """Chunks, in the module's order. Frozen parameters are packed apart, so that they cost their weight alone."""
        kinds: dict[tuple[torch.dtype, bool], list[str]] = {}
        for name, parameter in parameters.items():
            kinds.setdefault((parameter.dtype, parameter.requires_grad), []).append(name)
        chunks = []
        for (dtype, trainable), names in kinds.items():
            numels = [parameters[name].numel() for name in names]
            for members in pack(numels, self.options.chunk_bytes // dtype.itemsize):
                layout = Layout.of((numels[index] for index in members), self.team.size)
                chosen = {names[index]: parameters[names[index]] for index in members}
                chunks.append((chosen, layout, weight_dtype(dtype, trainable, self._autocast)))
        position = {name: index for index, name in enumerate(parameters)}
        return sorted(chunks, key=lambda chunk: position[next(iter(chunk[0]))])

    def _cost(self, members: dict[str, nn.Parameter], layout: Layout, read_as: torch.dtype) -> Counter[Role]:
        dtype = next(iter(members.values())).dtype
        itemsize = read_as.itemsize + (REST_DTYPE[read_as].itemsize if read_as != dtype else 0)
        return Counter({Role.WEIGHTS: self.store.footprint(layout, itemsize, Role.WEIGHTS)})

    def _adopt_chunk(self, members: dict[str, nn.Parameter], layout: Layout, read_as: torch.dtype) -> Chunk:
        name, first = next(iter(members.items()))
        chunk = Chunk(self.store, next(self._chunk_numbers), name, layout, first.dtype, read_as)
        packed = host.empty(layout.whole.numel, chunk.dtype).zero_()
        for parameter, span in zip(members.values(), layout.spans, strict=True):
            values = values_of(parameter, HOST) if isinstance(parameter, ShardedTensor) else parameter.detach()
            shown_in(packed[span.slice], blank_like(parameter)).copy_(values)
        with self.team.attending:
            self.team.meet(what := f"the first values of {name}")
            own = self.team.scatter(packed, what)
        chunk.fill(own)
        for (name, parameter), span in zip(members.items(), layout.spans, strict=True):
            home = InSlot(Slot(next(self._slot_numbers), name, chunk, span), self.cache)
            self.bound.append(BoundParameter(parameter, home, self.intake, self._hold))
        host.trim_heap(chunk.weight.nbytes)  # Or the model would be in memory twice until the last chunk.
        return chunk

    def _hold(self, loan: Tensor) -> None:
        self._loans.append(loan)


def binding_of(parameter: Tensor) -> BoundParameter | None:
    binding = getattr(parameter, "zero3_binding", None)
    return binding if isinstance(binding, BoundParameter) else None


def bindings_of(parameters: Iterable[Tensor]) -> Sequence[BoundParameter]:
    return [bound for parameter in parameters if (bound := binding_of(parameter)) is not None]


def masters_of(module: nn.Module) -> dict[str, ShardedTensor]:
    """By name, the fp32 values behind the 16-bit parameters that have any."""
    return {
        name: wrap(bound.parameter.zero3_source, blank_like(parameter, torch.float32), HOST)
        for name, parameter in module.named_parameters()
        if (bound := binding_of(parameter)) and parameter.dtype in REST_DTYPE and not bound.slot.chunk.lacks_master
    }


def _updating_devices(options: Options, device: torch.device) -> set[torch.device]:
    if options.state is Tier.DEVICE:
        return {device}
    return {HOST} if options.state is Tier.HOST and options.route is Route.CPU else {HOST, device}


def _own_host_bytes(parameter: Tensor) -> int:
    """What this rank frees when the parameter moves into a chunk."""
    if isinstance(parameter, ShardedTensor):
        home = parameter.zero3_source.home
        return home.shard.nbytes if isinstance(home, Draft) else 0
    return parameter.nbytes if type(parameter) is nn.Parameter and parameter.is_cpu and not parameter.is_sparse else 0
