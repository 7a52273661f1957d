"""The route for any optimizer: its own step, on sharded tensors.

Every rank runs the whole step, and each write goes through to the shards. 16-bit parameters show their fp32
masters meanwhile, since `p.copy_(p - small)` in 16 bits would lose the update.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from lightning_zero3.model.parameter import BoundParameter, as_sharded
from lightning_zero3.ops.master import master_dtype
from lightning_zero3.shards.flat_buffer import PlacementGroup
from lightning_zero3.shards.store import InBuffer, ShardStore
from lightning_zero3.storage.tiers import Role
from lightning_zero3.tensor.dispatch import making_state
from lightning_zero3.tensor.layout import Layout
from lightning_zero3.tensor.sharded import ShardedTensor, plain_gradient, wrap
from lightning_zero3.tensor.source import Source
from lightning_zero3.tensor.view import blank_like, flat_in_order_of


def shard(store: ShardStore, tensor: Tensor, name: str) -> ShardedTensor:
    """Copy `tensor` into the optimizer's tier. Collective."""
    layout, geometry = Layout.of([tensor.numel()], store.world.size), blank_like(tensor)
    buffer = store.allocate(name, layout, tensor.dtype, Role.STATE, PlacementGroup())
    source = Source(name, tensor.numel(), InBuffer(name, store, buffer, layout.spans[0]))
    source.write(flat_in_order_of(geometry, tensor))
    return wrap(source, geometry, store.device)


@contextmanager
def sharding_new_state(store: ShardStore) -> Iterator[None]:
    """State that is made as `zeros_like(p)` or `p.grad.clone()` is sharded at once."""
    with making_state(partial(shard, store)):
        yield


def shard_state(store: ShardStore, optimizer: torch.optim.Optimizer, bound: Iterable[BoundParameter]) -> None:
    """Shard, in full precision, whatever state has its parameter's shape and was made in some other way."""
    for item in bound:
        state = optimizer.state.get(item.parameter)
        for key, value in state.items() if isinstance(state, dict) else ():
            if is_per_element(value, item.parameter) and value.device == store.device:
                dtype = master_dtype(value.dtype) if value.dtype == item.slot.chunk.dtype else value.dtype
                if dtype != value.dtype or not _is_in_buffers_of(store, value):
                    state[key] = shard(store, value.to(dtype), f"{key} of {item.slot.name}")  # type: ignore[index]


def is_per_element(value: object, parameter: Tensor) -> bool:
    """A scalar parameter's state cannot be told from counters, which must stay ordinary tensors."""
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape == parameter.shape and not value.is_sparse


@contextmanager
def showing_masters(bound: Sequence[BoundParameter]) -> Iterator[None]:
    with ExitStack() as stack:
        for item in bound:
            stack.enter_context(as_sharded(item.parameter))
        stack.callback(_show_masters, bound, False)
        _show_masters(bound, True)
        yield


def _show_masters(bound: Iterable[BoundParameter], shown: bool) -> None:
    for item in bound:
        # A gradient that is part of a graph is an ordinary 16-bit tensor, which its parameter has to match.
        wanted = shown and plain_gradient(item.parameter) is None
        dtype = master_dtype(item.slot.chunk.dtype) if wanted else item.slot.chunk.dtype
        if item.is_bound and item.parameter.dtype != dtype:
            item.show_as(dtype)


def _is_in_buffers_of(store: ShardStore, tensor: Tensor) -> bool:
    backing = tensor.zero3_source.backing if isinstance(tensor, ShardedTensor) else None
    return isinstance(backing, InBuffer) and backing.store is store
