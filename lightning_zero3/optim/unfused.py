"""The route for any optimizer: its own step, on sharded tensors.

Every rank runs the whole step, and each write goes through to the shards. 16-bit parameters show their fp32
masters meanwhile, since `p.copy_(p - small)` in 16 bits would lose the update.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from lightning_zero3.ops.master import master_dtype
from lightning_zero3.partition.dispatch import making_state
from lightning_zero3.partition.layout import Layout
from lightning_zero3.partition.parameter import BoundParameter
from lightning_zero3.partition.partitioner import Partitioner
from lightning_zero3.partition.plane import Bundle
from lightning_zero3.partition.source import InPlane, Source
from lightning_zero3.partition.tensor import ShardedTensor, plain_gradient, wrap
from lightning_zero3.partition.view import blank_like, flat_in_order_of
from lightning_zero3.storage.tiers import Role


def shard(partitioner: Partitioner, tensor: Tensor, name: str) -> ShardedTensor:
    """A copy of `tensor` in the optimizer's tier. Collective."""
    layout, geometry = Layout.of([tensor.numel()], partitioner.team.size), blank_like(tensor)
    plane = partitioner.store.allocate(name, layout, tensor.dtype, Role.STATE, Bundle())
    source = Source(name, tensor.numel(), InPlane(name, plane, layout.spans[0]))
    source.write(flat_in_order_of(geometry, tensor))
    return wrap(source, geometry, partitioner.device)


@contextmanager
def sharding_new_state(partitioner: Partitioner) -> Iterator[None]:
    """State that is made as `zeros_like(p)` or `p.grad.clone()` is sharded at once."""
    with making_state(partial(shard, partitioner)):
        yield


def shard_state(partitioner: Partitioner, optimizer: torch.optim.Optimizer, bound: Iterable[BoundParameter]) -> None:
    """Shard, in full precision, whatever state has its parameter's shape and was made in some other way."""
    for item in bound:
        state = optimizer.state.get(item.parameter)
        for key, value in state.items() if isinstance(state, dict) else ():
            if is_per_element(value, item.parameter) and value.device == partitioner.device:
                dtype = master_dtype(value.dtype) if value.dtype == item.slot.chunk.dtype else value.dtype
                if dtype != value.dtype or not _is_in_planes_of(partitioner, value):
                    state[key] = shard(partitioner, value.to(dtype), f"{key} of {item.slot.name}")  # type: ignore[index]


def is_per_element(value: object, parameter: Tensor) -> bool:
    """A scalar parameter's state cannot be told from counters, which must stay ordinary tensors."""
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape == parameter.shape and not value.is_sparse


@contextmanager
def showing_masters(bound: Sequence[BoundParameter]) -> Iterator[None]:
    _show_masters(bound, True)
    try:
        yield
    finally:
        _show_masters(bound, False)


def _show_masters(bound: Iterable[BoundParameter], shown: bool) -> None:
    for item in bound:
        # A gradient that is part of a graph is an ordinary 16-bit tensor, which its parameter has to match.
        wanted = shown and plain_gradient(item.parameter) is None
        dtype = master_dtype(item.slot.chunk.dtype) if wanted else item.slot.chunk.dtype
        if item.is_bound and item.parameter.dtype != dtype:
            item.show_as(dtype)


def _is_in_planes_of(partitioner: Partitioner, tensor: Tensor) -> bool:
    home = tensor.zero3_source.home if isinstance(tensor, ShardedTensor) else None
    return isinstance(home, InPlane) and home.plane.store is partitioner.store
