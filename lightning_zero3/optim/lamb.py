"""LAMB's first pass: each parameter's trust ratio, from norms that are summed over the ranks' shards.

It works on copies of tiles and changes nothing. With the ratio in its rate, the step itself is Adam's kernel, and takes
any route.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_zero3.gradients.accumulators import Accumulators
from lightning_zero3.model.parameter import BoundParameter
from lightning_zero3.ops.kernels import Kernels
from lightning_zero3.ops.master import Master, master_dtype
from lightning_zero3.ops.reference import sum_of_squares
from lightning_zero3.ops.rules import Lamb
from lightning_zero3.optim.state import FusedState
from lightning_zero3.optim.update import Group
from lightning_zero3.shards.chunk import Slot
from lightning_zero3.storage.staging import Shard, copy, tiles_of
from lightning_zero3.storage.tiers import HOST, Tier


def with_trust(
    accumulators: Accumulators, kernels: Kernels, state: FusedState, members: Sequence[tuple[Group, BoundParameter]]
) -> dict[Slot, Group]:
    """Return the group of each member that LAMB updates, with its ratio applied. Collective, and it blocks.

    Call it while no buffer can be moved.
    """
    lambs = [(group, rule, bound) for group, bound in members if isinstance(rule := group.hyperparameters, Lamb)]
    if not lambs:
        return {}
    for _, rule, bound in lambs:
        state.take_over(bound, rule.keys)
    own = [_own_squares(accumulators, kernels, state, rule, bound) for _, rule, bound in lambs]
    everyones = accumulators.store.world.exchange("LAMB's norms", [squares.tolist() for squares in own])
    totals = torch.tensor(everyones, dtype=torch.float64, device=HOST).sum(0).tolist()
    return {
        bound.slot: group._replace(hyperparameters=rule.trusting(*map(math.sqrt, squares)))
        for (group, rule, bound), squares in zip(lambs, totals, strict=True)
    }


def _own_squares(
    accumulators: Accumulators, kernels: Kernels, state: FusedState, rule: Lamb, bound: BoundParameter
) -> Tensor:
    """Sum the squares of this rank's part of the weight, and of the direction."""
    slot, chunk, store = bound.slot, bound.slot.chunk, accumulators.store
    gradient, total, dtype = accumulators.buffers[chunk], accumulators.sums[slot], master_dtype(chunk.dtype)
    moments = [state.buffer_with(bound, key) for key in rule.keys]
    buffers = [gradient, *chunk.buffers, *filter(None, moments)]
    for buffer in buffers:
        store.reader.wait(buffer)
    device = store.device if gradient.tier is Tier.DEVICE else HOST
    update = kernels.on(device, dtype).update
    step = rule.direction._replace(grad_scale=total.scale, grad_bound=total.bound)
    squares = torch.zeros(2, dtype=torch.float64, device=device)
    span = state.span_to_update(slot.span)
    for tiles in tiles_of([buffer.shard[buffer.piece(span)[0].slice] for buffer in buffers]):
        copies = (_copied(tile, device) for tile in tiles)
        grad, weight = next(copies), Master(*(next(copies) for _ in chunk.buffers)).value().to(dtype)
        squares[0] += sum_of_squares(weight)
        update(Master(weight), grad, [next(copies) if buffer else None for buffer in moments], step)
        squares[1] += sum_of_squares(weight)
    return squares


def _copied(tile: Shard, device: torch.device) -> Tensor:
    copy(values := torch.empty(len(tile), dtype=tile.dtype, device=device), tile)
    return values
