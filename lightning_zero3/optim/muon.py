"""Muon's step. Momentum and weights change shard by shard, and one rank orthogonalises each matrix, on its device.

So only the direction crosses between the ranks, there and back, in the 16 bits that Newton-Schulz works in. Both
elementwise passes are SGD's kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.gradients.accumulators import Accumulators
from lightning_zero3.model.parameter import BoundParameter
from lightning_zero3.ops.kernels import Kernels
from lightning_zero3.ops.master import Master, master_dtype
from lightning_zero3.ops.rules import Muon
from lightning_zero3.optim.state import FusedState
from lightning_zero3.optim.update import Group
from lightning_zero3.shards.chunk import Chunk
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.storage.staging import pieces_for_gpu, staged
from lightning_zero3.storage.tiers import Tier
from lightning_zero3.storage.waits import Cause, waiting_for
from lightning_zero3.tensor.view import flat_in_order_of, shown_in


class _Matrix(NamedTuple):
    rule: Muon
    bound: BoundParameter
    step_number: float


class MuonStep:
    def __init__(self, accumulators: Accumulators, kernels: Kernels, state: FusedState) -> None:
        self._accumulators, self._store, self._kernels, self._state = accumulators, accumulators.store, kernels, state

    def run(self, members: Sequence[tuple[Muon, BoundParameter]]) -> None:
        """Update the members. Collective, and only after `ShardStore.begin_change`, while no buffer can be moved."""
        store, chunks = self._store, dict.fromkeys(bound.slot.chunk for _, bound in members)
        for chunk in chunks:
            chunk.keep_master()
        counts = self._state.advance((bound, rule.keys) for rule, bound in members)
        # Matrices of one size take as long, so no rank waits for another. The largest go first, because the device
        # then has work while the small ones, which take longer to launch than to run, are launched.
        matrices = [_Matrix(*member, count) for member, count in zip(members, counts, strict=True)]
        matrices.sort(key=lambda matrix: matrix.bound.slot.span.numel, reverse=True)
        for chunk in chunks:
            for buffer in (self._accumulators.buffers[chunk], *self._written(chunk)):
                store.reader.wait(buffer)
        with torch_private.profiler_range("zero3::update by Muon"), waiting_for(Cause.OPTIMIZER):
            for first in range(0, len(matrices), store.world.size):
                batch = matrices[first : first + store.world.size]
                for matrix, direction in zip(batch, self._orthogonalise(batch), strict=True):
                    self._descend(matrix, direction)
        for chunk in chunks:
            if all(buffer.tier is Tier.DEVICE for buffer in self._written(chunk)):
                store.change_now(lambda: None, self._written(chunk))
            else:
                store.submit(store.streams.mark(), self._written(chunk), chunk.layout.whole, cause=Cause.PCIE)

    def _written(self, chunk: Chunk) -> list[FlatBuffer]:
        return [*chunk.buffers, *self._state.buffers(chunk).values()]

    def _orthogonalise(self, batch: Sequence[_Matrix]) -> Sequence[Tensor]:
        """Return this rank's part of each matrix's direction. Rank `i` computes all of the one of `batch[i]`."""
        world, transport = self._store.world, self._store.transport
        parts = [self._advance_momentum(matrix) for matrix in batch]
        own_lengths = [len(part) for part in parts] + [0] * (world.size - len(batch))
        owned = batch[world.rank] if world.rank < len(batch) else None
        their_lengths = [0] * world.size
        if owned is not None:
            slot = owned.bound.slot
            their_lengths = [slot.chunk.layout.piece(slot.span, rank)[0].numel for rank in range(world.size)]
        flat = transport.all_to_all(parts[0] if len(parts) == 1 else torch.cat(parts), own_lengths, their_lengths)
        if owned is not None:
            rule, parameter = owned.rule, owned.bound.parameter
            whole = shown_in(flat, parameter)
            result = torch_private.orthogonalise(whole, rule.coefficients, rule.iterations, rule.eps)
            flat = flat_in_order_of(parameter, result)
        return transport.all_to_all(flat, their_lengths, own_lengths).split(own_lengths[: len(batch)])

    def _advance_momentum(self, matrix: _Matrix) -> Tensor:
        """Return this rank's part of what is to be orthogonalised."""
        (rule, bound, count), device = matrix, self._store.device
        slot, dtype = bound.slot, master_dtype(bound.slot.chunk.dtype)
        total, share = self._accumulators.sums[slot], 1 - rule.momentum
        step = Group(rule, maximize=False).step(count, share * total.scale, share * total.bound)
        gradient, momentum = self._accumulators.buffers[slot.chunk], self._state.buffer_with(bound, rule.keys[0])
        assert momentum is not None
        own = gradient.piece(self._state.span_to_update(slot.span))[0]
        direction = torch.zeros(own.numel, dtype=dtype, device=device)
        for tiles in pieces_for_gpu([direction, momentum.shard[own.slice], gradient.shard[own.slice]]):
            with staged(tiles[:2], device, write_back=True) as written, staged(tiles[2:], device, False) as (grad,):
                self._kernels.on(device, dtype).update(Master(written[0]), grad, written[1:], step)
        return direction[: gradient.piece(slot.span)[0].numel].bfloat16()

    def _descend(self, matrix: _Matrix, direction: Tensor) -> None:
        (rule, bound, _), device = matrix, self._store.device
        chunk, dtype = bound.slot.chunk, master_dtype(bound.slot.chunk.dtype)
        step = rule.descent(torch_private.muon_rate(rule.lr, rule.adjustment, bound.parameter.shape))
        own = chunk.weight.piece(bound.slot.span)[0]
        for tiles in pieces_for_gpu([direction, *(buffer.shard[own.slice] for buffer in chunk.buffers)]):
            with staged(tiles, device, write_back=True) as (grad, *master):
                self._kernels.on(device, dtype).update(Master(*master), grad, [None], step)
