"""LAMB's first pass: each parameter's trust ratio, from norms that are summed over the ranks' shards.

It works on copies of tiles and changes nothing. With the ratio in its rate, the step itself is Adam's kernel, and takes
any route.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_zero3.ops.master import Master, master_dtype
from lightning_zero3.ops.reference import sum_of_squares
from lightning_zero3.ops.rules import Lamb
from lightning_zero3.optim.state import FusedState
from lightning_zero3.partition.chunk import Slot
from lightning_zero3.partition.parameter import BoundParameter
from lightning_zero3.partition.partitioner import Partitioner
from lightning_zero3.partition.plane import HOST
from lightning_zero3.storage.staging import Shard, copy, tiles_of
from lightning_zero3.storage.tiers import Tier

if TYPE_CHECKING:
    from lightning_zero3.optim.fused import Group


def with_trust(
    partitioner: Partitioner, state: FusedState, members: Sequence[tuple["Group", BoundParameter]]
) -> dict[Slot, "Group"]:
    """For each member that LAMB updates, its group with the ratio applied. Collective, and it blocks.

    Call it while no plane can be moved.
    """
    lambs = [(group, rule, bound) for group, bound in members if isinstance(rule := group.hyperparameters, Lamb)]
    if not lambs:
        return {}
    for _, rule, bound in lambs:
        state.take_over(bound, rule.keys)
    own = [_own_squares(partitioner, state, rule, bound) for _, rule, bound in lambs]
    everyones = partitioner.team.meet("LAMB's norms", [squares.tolist() for squares in own])
    totals = torch.tensor(everyones, dtype=torch.float64, device=HOST).sum(0).tolist()
    return {
        bound.slot: group._replace(hyperparameters=rule.trusting(*map(math.sqrt, squares)))
        for (group, rule, bound), squares in zip(lambs, totals, strict=True)
    }


def _own_squares(partitioner: Partitioner, state: FusedState, rule: Lamb, bound: BoundParameter) -> Tensor:
    """Of this rank's part of the weight, and of the direction."""
    slot, chunk, accumulators = bound.slot, bound.slot.chunk, partitioner.accumulators
    gradient, total, dtype = accumulators.planes[chunk], accumulators.sums[slot], master_dtype(chunk.dtype)
    moments = [state.plane_with(bound, key) for key in rule.keys]
    planes = [gradient, *chunk.planes, *filter(None, moments)]
    for plane in planes:
        plane.wait()
    device = partitioner.device if gradient.tier is Tier.DEVICE else HOST
    kernels = partitioner.kernels.on(device, dtype)
    step = rule.direction._replace(grad_scale=total.scale, grad_bound=total.bound)
    squares = torch.zeros(2, dtype=torch.float64, device=device)
    for tiles in tiles_of([plane.shard[plane.piece(slot.span)[0].slice] for plane in planes]):
        copies = (_copied(tile, device) for tile in tiles)
        grad, weight = next(copies), Master(*(next(copies) for _ in chunk.planes)).value().to(dtype)
        squares[0] += sum_of_squares(weight)
        kernels.update(Master(weight), grad, [next(copies) if plane else None for plane in moments], step)
        squares[1] += sum_of_squares(weight)
    return squares


def _copied(tile: Shard, device: torch.device) -> Tensor:
    copy(values := torch.empty(len(tile), dtype=tile.dtype, device=device), tile)
    return values
