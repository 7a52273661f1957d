"""The route for any optimizer: its own step, on sharded tensors.

Every rank runs the whole step, on the copies in shards/workspace.py. 16-bit parameters show their fp32
masters meanwhile, since `p.copy_(p - small)` in 16 bits would lose the update.

State that was not made from a sharded tensor is replaced by a sharded copy, but only where its optimizer cannot tell.
"""

import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.model.parameter import BoundParameter, as_sharded
from lightning_zero3.ops.master import master_dtype
from lightning_zero3.shards.backings import InBuffer
from lightning_zero3.shards.chunk import InSlot, Slot
from lightning_zero3.shards.flat_buffer import PlacementGroup
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage.tiers import Role
from lightning_zero3.tensor.dispatch import making_state
from lightning_zero3.tensor.layout import Layout
from lightning_zero3.tensor.sharded import ShardedTensor, become, plain_gradient, wrap
from lightning_zero3.tensor.source import Source
from lightning_zero3.tensor.view import blank_like, flat_in_order_of


def shard(store: ShardStore, tensor: Tensor, name: str) -> ShardedTensor:
    """Copy `tensor` into the optimizer's tier. Collective."""
    layout, geometry = Layout.of([tensor.numel()], store.world.size), blank_like(tensor)
    buffer = store.allocate(name, layout, tensor.dtype, Role.STATE, PlacementGroup())
    backing = InBuffer(name, store, buffer, layout.spans[0])
    source, backing.is_apart = Source(name, tensor.numel(), backing), True
    source.write(flat_in_order_of(geometry, tensor))
    return wrap(source, geometry, store.device)


@contextmanager
def sharding_new_state(store: ShardStore) -> Iterator[None]:
    """State that is made as `zeros_like(p)` or `p.grad.clone()` is sharded at once."""
    with making_state(partial(shard, store)):
        yield


def shard_state(
    store: ShardStore,
    optimizer: torch.optim.Optimizer,
    bound: Iterable[BoundParameter],
    after_step: bool = False,
    after_load: bool = False,
) -> None:
    """Shard whatever state has its parameter's shape and was made in some other way. Collective.

    16-bit state is widened, unless after a step or a load: they see fp32 parameters, so they chose it on purpose.
    """
    found = [
        (item.slot, state, key)
        for item in bound
        if isinstance(state := optimizer.state.get(item.parameter), dict)
        for key in state
        if not _is_in(store, state[key]) and is_per_element(state[key], item.parameter)
        if state[key].device == store.device
    ]
    if not found:
        return
    own = [isinstance(state[key], ShardedTensor) or _has_one_owner(state, key) for _, state, key in found]
    for (slot, state, key), *free in zip(found, *store.world.exchange("the sharding of state", own), strict=True):
        if all(free):
            dtype = state[key].dtype
            dtype = master_dtype(dtype) if dtype == slot.chunk.dtype and not (after_step or after_load) else dtype
            state[key] = shard(store, state[key].to(dtype), f"{key} of {slot.name}")
        elif after_step:  # Until then, the step's own variables may be the other owners.
            warnings.warn(
                f"{type(optimizer).__name__}'s state {key!r} is a view, or is referred to from elsewhere, so it is "
                "neither sharded nor offloaded. To save that memory, make it with `torch.zeros_like(p)` in `step`.",
                stacklevel=1,
            )


def widen_first_state(store: ShardStore, optimizer: torch.optim.Optimizer, bound: Iterable[BoundParameter]) -> None:
    """Give state that a constructor has made from 16-bit parameters the dtype that the step will show. Collective."""
    for item in bound:
        state, dtype = optimizer.state.get(item.parameter), item.slot.chunk.dtype
        for key, value in state.items() if isinstance(state, dict) and dtype != master_dtype(dtype) else ():
            backing = value.zero3_source.backing if isinstance(value, ShardedTensor) else None
            if isinstance(backing, InBuffer) and backing.is_apart and value.dtype == dtype:
                become(value, shard(store, value.to(master_dtype(dtype)), f"{key} of {item.slot.name}"))


def is_per_element(value: object, parameter: Tensor) -> bool:
    """Whether state can be sharded. A subclass cannot, and a scalar parameter's state cannot be told from counters."""
    if not isinstance(value, Tensor) or not (type(value) is Tensor or isinstance(value, ShardedTensor)):
        return False
    return value.ndim > 0 and value.shape == parameter.shape and not value.is_sparse


@contextmanager
def showing_masters(bound: Sequence[BoundParameter]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_show_masters, bound, False)
        for item in bound:  # A resident parameter changes form and dtype at once, which halves the cost.
            stack.enter_context(as_sharded(item.parameter, _shown_dtype(item, True)))
        _show_masters(bound, True)
        yield


def without_views(bound: Iterable[BoundParameter]) -> set[Slot]:
    """Return the resident parameters that nothing else shows. Call it while they show their masters."""
    return {item.slot for item in bound if item.contents and torch_private.has_memory_to_itself(item.contents.plain)}


def _show_masters(bound: Iterable[BoundParameter], shown: bool) -> None:
    for item in bound:
        if item.is_bound and item.parameter.dtype != (dtype := _shown_dtype(item, shown)):
            item.show_as(dtype)


def _shown_dtype(item: BoundParameter, as_master: bool) -> torch.dtype:
    """A gradient that is part of a graph is an ordinary 16-bit tensor, which its parameter has to match."""
    dtype = item.slot.chunk.dtype
    return master_dtype(dtype) if as_master and plain_gradient(item.parameter) is None else dtype


def _is_in(store: ShardStore, value: object) -> bool:
    """Whether it is the run's state already, or a view of one of its weights."""
    backing = value.zero3_source.backing if isinstance(value, ShardedTensor) else None
    return isinstance(backing, (InBuffer, InSlot)) and backing.store is store


def _has_one_owner(state: dict[str, Tensor], key: str) -> bool:
    """Whether the only way to an ordinary tensor's memory is `state[key]`."""
    original, state[key] = weakref.ref(state[key]), state[key].data
    if (kept := original()) is not None:
        state[key] = kept
    return kept is None and torch_private.has_memory_to_itself(state[key])
