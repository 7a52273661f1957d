"""Shards parameters while a model is being built, so that no rank ever holds all of it.

A parameter's values go into an `InitShard`, cut among the ranks' host memories, until `ShardedModel` packs them into
a chunk. As under DDP, rank 0's values are the ones that count. So a write by rank 0 is stored whether or not the
others make it too, and a write by another rank is not.
"""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lightning_zero3 import torch_private
from lightning_zero3.distributed.channel import Request
from lightning_zero3.distributed.world import World
from lightning_zero3.model.validation import why_not_shardable
from lightning_zero3.storage import host, machine
from lightning_zero3.storage.sizes import format_bytes
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor import pointers
from lightning_zero3.tensor.layout import Layout
from lightning_zero3.tensor.sharded import (
    ShardedTensor,
    become,
    has_same_type,
    note_twin,
    plain_gradient,
    replace_values,
    set_plain_gradient,
    wrap,
)
from lightning_zero3.tensor.source import Backing, Source
from lightning_zero3.tensor.view import blank_like, flat_in_order_of

_NEWEST_LEFT_ALONE = 2  # A layer registers its weight and its bias, and only then initialises them.
_building: list[Callable[[], World]] = []


class InitShard(Backing):
    copies_lazily = True

    def __init__(self, world: World, name: str, numel: int, dtype: torch.dtype) -> None:
        self._world, self._name, self._numel, self.dtype = world, name, numel, dtype
        self._layout, self._address = Layout.of([numel], world.size), world.channel.register(self)
        self.is_whole = False  # Then `shard` is all of it, and the ranks have nothing more to do with each other.
        self._outgoing = self.shard = torch.empty(0, dtype=dtype, device=HOST)

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        whole = (
            self.shard
            if self.is_whole
            else self._world.channel.ask(f"a read of {self._name}", Request(self._address, ("read",)))[0]
        )
        return whole[: self._numel].to(device).to(dtype)

    def write(self, values: Tensor) -> bool:
        if self.is_whole:
            return False
        if self._world.rank == 0:
            self._outgoing = values
        self._world.channel.ask(
            f"a write to {self._name}", Request(self._address if self._world.rank == 0 else None, ("write",))
        )
        return True

    def serve(self, askers: Mapping[str, Sequence[int]], in_step: bool) -> dict[str, Tensor]:
        return {
            action: self._gather(ranks) if action == "read" else self._scatter() for action, ranks in askers.items()
        }

    def _gather(self, readers: Sequence[int]) -> Tensor:
        channel, what = self._world.channel, f"a read of {self._name}"
        if len(readers) == self._world.size:
            return channel.gather(self.shard, what)
        return channel.gather_to(readers, self.shard, [len(self.shard)] * self._world.size, what)

    def _scatter(self) -> Tensor:
        with torch.inference_mode(False):
            whole = host.empty(self._layout.whole.numel, self.dtype)  # Untouched on other ranks.
            whole[: len(self._outgoing)].copy_(self._outgoing)
            self.shard = self._world.channel.scatter(whole, f"a write to {self._name}")
        self._outgoing = self.shard[:0]
        return self.shard


def gather_init_shards(world: World) -> None:
    """Gather the parameters that were sharded while built but are not in the module. Collective."""
    handlers = world.channel.handlers.items()
    left = {address: each for address, each in handlers if isinstance(each, InitShard) and not each.is_whole}
    for address in sorted(set.intersection(*world.exchange("the end of building", set(left)))):
        left[address].shard, left[address].is_whole = left[address].read(left[address].dtype, HOST), True


class _InitBinding:
    """Keeps a parameter sharded through `p.data = x` and `deepcopy`. Its gradient is an ordinary tensor."""

    def __init__(self, parameter: ShardedTensor, sharder: "_InitSharder") -> None:
        self._reference, self._sharder = weakref.ref(parameter), sharder  # A replaced parameter must be freed at once.

    @property
    def _parameter(self) -> ShardedTensor:
        parameter = self._reference()
        assert parameter is not None
        return parameter

    def gradient(self) -> Tensor | None:
        return plain_gradient(self._parameter)

    def set_gradient(self, value: Tensor | None) -> None:
        set_plain_gradient(self._parameter, value)

    def assign(self, value: Tensor) -> None:
        parameter = self._parameter
        backing = parameter.zero3_source.backing
        if not isinstance(backing, InitShard) or backing.is_whole:
            parameter.zero3_binding = None
            become(parameter, value)
        elif has_same_type(parameter, value):
            replace_values(parameter, value)
        else:
            self._sharder.assign(parameter, parameter.zero3_source.name, value)

    def keep_hook_last(self) -> None:
        pass

    def take_copy(self, copy: Tensor) -> None:
        self._sharder.shard(copy, self._parameter.zero3_source.name, copy)


class _InitSharder:
    def __init__(self, join_world: Callable[[], World], whole_bytes: int) -> None:
        self._join_world, self._whole_bytes = join_world, whole_bytes
        self._waiting: dict[int, tuple[str, weakref.ref[nn.Parameter]]] = {}
        self._count = self._new_bytes = 0

    def on_registration(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is None or isinstance(parameter, ShardedTensor) or why_not_shardable(parameter):
            return
        self._count += 1
        self._waiting[self._count] = f"{type(module).__name__}.{name}", weakref.ref(parameter)
        self._new_bytes += parameter.nbytes
        if self._new_bytes > self._whole_bytes:
            self._new_bytes = 0
            pointers.release_copies()
            self._shard_waiting()

    def shard(self, parameter: Tensor, name: str, value: Tensor) -> None:
        """Put `value` into a new `InitShard` behind `parameter`. Collective."""
        world, geometry = self._join_world(), blank_like(value)
        values = flat_in_order_of(geometry, value)
        world.exchange(f"the sharding of {name} ({value.dtype}, {tuple(value.shape)}) while the model is built")
        source = Source(name, len(values), InitShard(world, name, len(values), value.dtype))
        source.write(values)
        world.exchange(f"the sharding of {name}")
        become(parameter, wrap(source, geometry, value.device))
        assert isinstance(parameter, ShardedTensor)
        parameter.zero3_binding = _InitBinding(parameter, self)

    def assign(self, parameter: Tensor, name: str, value: Tensor) -> None:
        """`parameter.data = value`. Collective."""
        self.shard(parameter, name, value)
        if isinstance(parameter, ShardedTensor) and isinstance(value, ShardedTensor):
            note_twin(parameter, value)

    def _shard_waiting(self) -> None:
        alive = {number: (name, reference()) for number, (name, reference) in self._waiting.items()}
        plain = {n: (name, p) for n, (name, p) in alive.items() if p is not None and not isinstance(p, ShardedTensor)}
        self._waiting = {number: self._waiting[number] for number in plain}
        # While another tensor shares a parameter's memory, a write through that one would miss the shards.
        ready = {
            number
            for number, (_, parameter) in plain.items()
            if number <= self._count - _NEWEST_LEFT_ALONE and torch_private.has_memory_to_itself(parameter)
        }
        world = self._join_world()
        everyones = world.exchange(
            "the sharding of parameters while the model is built", (ready, machine.free_host_bytes())
        )
        agreed = [plain[number] for number in sorted(set.intersection(*(theirs for theirs, _ in everyones)))]
        needed, free = sum(parameter.nbytes for _, parameter in agreed), min(free for _, free in everyones)
        if 2 * needed > free:
            raise MemoryError(
                f"Host memory ran out while the model was being built: {format_bytes(free)} is free at "
                f"{agreed[0][0]}. Use a 16-bit precision, a smaller model or more memory."
            )
        for name, parameter in agreed:
            if not isinstance(parameter, ShardedTensor):  # A tied one is registered twice.
                self.shard(parameter, name, parameter)
        host.return_freed_memory()


@contextmanager
def sharding_as_built(join_world: Callable[[], World], whole_bytes: int) -> Iterator[None]:
    """Shard parameters in batches of `whole_bytes`. A model smaller than that is left whole until the run starts."""
    sharder = _InitSharder(join_world, whole_bytes)
    # transformers would otherwise load ahead on threads, and pile up whole weights behind us.
    with (
        nn.modules.module.register_module_parameter_registration_hook(sharder.on_registration),
        _environment_default("HF_DEACTIVATE_ASYNC_LOAD", "1"),
        _taking_sharded_data(sharder),
    ):
        _building.append(join_world)
        try:
            yield
        finally:
            _building.pop()


def building_world() -> World | None:
    """Return the ranks among which parameters are being sharded as they are built, or None."""
    return _building[-1]() if _building else None


@contextmanager
def _taking_sharded_data(sharder: _InitSharder) -> Iterator[None]:
    """Let a new, still ordinary parameter take over a sharded one's `.data`, which torch itself cannot do."""

    def assign(parameter: nn.Parameter, value: Tensor) -> None:
        if isinstance(value, ShardedTensor):
            sharder.assign(parameter, value.zero3_source.name, value)
        else:
            torch_private.set_data(parameter, value)

    with patch.object(nn.Parameter, "data", property(Tensor.data.__get__, assign)):  # type: ignore[attr-defined]
        yield


@contextmanager
def _environment_default(name: str, value: str) -> Iterator[None]:
    was_set = name in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(name, None)
