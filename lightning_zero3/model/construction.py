"""Shards parameters while a model is being built, so that no rank ever holds all of it.

A parameter's values go into an `InitShard`, until `ShardedModel` packs them into a chunk.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from tqdm import tqdm

from lightning_zero3 import torch_private
from lightning_zero3.distributed.world import World
from lightning_zero3.model import bnb
from lightning_zero3.model.init_shard import InitMemory, InitShard
from lightning_zero3.model.pretrained import loading_one_at_a_time
from lightning_zero3.model.progress import progress_bar
from lightning_zero3.model.validation import why_not_shardable
from lightning_zero3.model.weights import is_made, is_quantized_part, weights_of
from lightning_zero3.storage import host, machine, mappings
from lightning_zero3.storage.sizes import format_bytes
from lightning_zero3.tensor import pointers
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
from lightning_zero3.tensor.source import Source
from lightning_zero3.tensor.view import blank_like, flat_in_order_of

_NEWEST_LEFT_ALONE = 2  # A layer registers its weight and its bias, and only then initialises them.
_building: list[Callable[[], World]] = []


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
        if not isinstance(backing, InitShard) or backing.has_left:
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


class _Waiting(NamedTuple):
    name: str
    place: tuple[int, str]  # The layer's number and the attribute. Ranks may fill the same layers in different orders.
    layer: weakref.ref[nn.Module]
    parameter: weakref.ref[nn.Parameter]


class _InitSharder:
    def __init__(self, join_world: Callable[[], World], memory: InitMemory, whole_bytes: int) -> None:
        self._join_world, self._memory, self._whole_bytes = join_world, memory, whole_bytes
        self._waiting: dict[int, _Waiting] = {}
        self._layer_numbers, self._numbers = WeakIdKeyDictionary(), count()
        self._count = self._new_bytes = 0
        self._progress: tqdm | None = None

    def on_registration(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        bnb.serve()
        if module not in self._layer_numbers:
            self._layer_numbers[module] = next(self._numbers)
        if parameter is None or isinstance(parameter, ShardedTensor) or not is_made(parameter):
            return
        self._count += 1
        name, place = f"{type(module).__name__}.{name}", (self._layer_numbers[module], name)
        self._waiting[self._count] = _Waiting(name, place, weakref.ref(module), weakref.ref(parameter))
        self._new_bytes += parameter.numel() * parameter.itemsize
        if self._new_bytes > self._whole_bytes:
            self._new_bytes = 0
            pointers.release_copies()
            self._shard_waiting()

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()

    def shard(self, parameter: Tensor, name: str, value: Tensor) -> None:
        """Put `value` into a new `InitShard` behind `parameter`. Collective."""
        world, geometry = self._join_world(), blank_like(value)
        values = flat_in_order_of(geometry, value)
        what = f"the sharding of {name} ({value.dtype}, {tuple(value.shape)}) while the model is built"
        is_in_file = all(world.exchange(what, mappings.is_in_file(values)))
        shard = InitShard(world, name, len(values), value.dtype, values if is_in_file else None)
        self._memory.admit(shard, len(world.node))
        source = Source(name, len(values), shard)
        if not is_in_file:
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
        ready = {number: weights for number in list(self._waiting) if (weights := self._ready_weights(number))}
        own, world = {(number, self._waiting[number].place) for number in ready}, self._join_world()
        everyones = world.exchange(
            "the sharding of parameters while the model is built", (own, machine.free_host_bytes())
        )
        agreed = sorted(number for number, _ in set.intersection(*(theirs for theirs, _ in everyones)))
        needed = sum(weight.nbytes for number in agreed for weight in ready[number].values())
        if 2 * needed > (free := min(free for _, free in everyones)):
            raise MemoryError(
                f"Host memory ran out while the model was being built: {format_bytes(free)} is free at "
                f"{self._waiting[agreed[0]].name}. Use a 16-bit precision, a smaller model or more memory"
                f"{'' if self._memory.can_spill else ', or give an `nvme_path`'}."
            )
        for number in agreed:
            name, _, layer, parameter = self._waiting.pop(number)
            for suffix, weight in ready[number].items():
                if not isinstance(weight, ShardedTensor):  # A tied one is registered twice.
                    self.shard(weight, name + suffix, weight)
            bnb.relink(layer(), parameter())
        host.return_freed_memory()
        if self._progress is None:
            self._progress = progress_bar("Building the model", world.rank)
        self._progress.update(needed)

    def _ready_weights(self, number: int) -> dict[str, Tensor]:
        """Return a waiting parameter's weights if they can be sharded now. Forget it if they never will be."""
        layer, parameter = self._waiting[number].layer(), self._waiting[number].parameter()
        if parameter is None or isinstance(parameter, ShardedTensor):
            del self._waiting[number]
            return {}
        if number > self._count - _NEWEST_LEFT_ALONE:
            return {}
        weights = weights_of(layer, parameter)
        return weights if all(map(_is_ready, weights.values())) else {}


def _is_ready(weight: Tensor) -> bool:
    """While another tensor shares a parameter's memory, a write through that one would miss the shards."""
    return not why_not_shardable(weight) and (is_quantized_part(weight) or torch_private.has_memory_to_itself(weight))


@contextmanager
def sharding_as_built(join_world: Callable[[], World], memory: InitMemory, whole_bytes: int) -> Iterator[None]:
    """Shard parameters in batches of `whole_bytes`. A model smaller than that is left whole until the run starts."""
    with (
        closing(_InitSharder(join_world, memory, whole_bytes)) as sharder,
        nn.modules.module.register_module_parameter_registration_hook(sharder.on_registration),
        loading_one_at_a_time(),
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
