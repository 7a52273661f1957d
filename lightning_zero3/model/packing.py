"""Groups weights into chunks, and gives each chunk its first values."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_zero3.distributed.world import World
from lightning_zero3.model.init_shard import InitShard
from lightning_zero3.model.validation import why_not_shardable
from lightning_zero3.model.weights import is_made, is_quantized_part, named_weights
from lightning_zero3.ops.master import REST_DTYPE
from lightning_zero3.shards.chunk import weight_dtype
from lightning_zero3.shards.placement import ModelBytes
from lightning_zero3.storage import host, mappings
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.layout import Layout, Span, pack
from lightning_zero3.tensor.sharded import Bindable, ShardedTensor
from lightning_zero3.tensor.view import blank_like, flat_in_order_of, values_of


class ChunkPlan(NamedTuple):
    parameters: dict[str, Tensor]
    layout: Layout
    dtype: torch.dtype
    read_as: torch.dtype  # Under autocast, the 16-bit dtype that operators read.

    @property
    def itemsize(self) -> int:
        return self.read_as.itemsize + (REST_DTYPE[self.read_as].itemsize if self.read_as != self.dtype else 0)


def plan_chunks(
    parameters: dict[str, Tensor], chunk_bytes: int, ranks: int, autocast: torch.dtype | None
) -> list[ChunkPlan]:
    """Pack parameters into chunks, in the module's order. Frozen ones go apart, so that they cost no state."""
    kinds: dict[tuple[torch.dtype, torch.dtype, bool], list[str]] = {}
    for name, parameter in parameters.items():
        dtype, trainable = parameter.dtype, parameter.requires_grad
        read_as = weight_dtype(dtype, trainable, None if is_quantized_part(parameter) else autocast)
        kinds.setdefault((dtype, read_as, trainable), []).append(name)
    plans = []
    for (dtype, read_as, _), names in kinds.items():
        numels = [parameters[name].numel() for name in names]
        for members in pack(numels, chunk_bytes // dtype.itemsize):
            layout = Layout.of((numels[index] for index in members), ranks)
            chosen = {names[index]: parameters[names[index]] for index in members}
            plans.append(ChunkPlan(chosen, layout, dtype, read_as))
    position = {name: index for index, name in enumerate(parameters)}
    return sorted(plans, key=lambda plan: position[next(iter(plan.parameters))])


def first_values(plan: ChunkPlan, world: World) -> list[tuple[Span, Tensor]]:
    """Return rank 0's values for spans of this rank's shard. Collective."""
    if world.size == 1:
        return list(_flat_values(plan))
    packed = host.empty(plan.layout.whole.numel, plan.dtype)  # Untouched on other ranks.
    if world.rank == 0:
        packed.zero_()
        for span, values in _flat_values(plan):
            packed[span.slice].copy_(values)
    with world.channel.lock:
        world.exchange(what := f"the first values of {next(iter(plan.parameters))}")
        return [(plan.layout.shard(0), world.channel.scatter(packed, what))]


def model_bytes(module: nn.Module) -> ModelBytes:
    weights = list(filter(is_made, named_weights(module).values()))
    return ModelBytes(sum(weight.numel() * weight.itemsize for weight in weights), sum(map(_own_host_bytes, weights)))


def _own_host_bytes(weight: Tensor) -> int:
    """Return how much host memory this rank frees when the weight moves into a chunk."""
    if isinstance(weight, ShardedTensor):
        backing = weight.zero3_source.backing
        return backing.host_bytes if isinstance(backing, InitShard) else 0
    is_ordinary = not why_not_shardable(weight) and not isinstance(weight, Bindable)
    return weight.nbytes if is_ordinary and weight.is_cpu and not mappings.is_in_file(weight) else 0


def _flat_values(plan: ChunkPlan) -> Iterator[tuple[Span, Tensor]]:
    for weight, span in zip(plan.parameters.values(), plan.layout.spans, strict=True):
        values = values_of(weight, HOST) if isinstance(weight, ShardedTensor) else weight.detach().to(HOST)
        yield span, flat_in_order_of(blank_like(weight), values).resolve_conj()
