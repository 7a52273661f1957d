"""The fused route for `torch.optim.Adam` and `AdamW`: one pass over each shard, behind the next forward.

`optimizer.state` keeps torch's keys and meaning. Its moments are sharded tensors over planes in the weights' own
layout, so each rank has the moments of exactly the weights that it owns.
"""

import hashlib
import math
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_zero3.ops import reference
from lightning_zero3.ops.kernels import KernelSet
from lightning_zero3.ops.master import Master, master_dtype
from lightning_zero3.ops.reference import AdamOptions, AdamStep
from lightning_zero3.partition.cache import Pass
from lightning_zero3.partition.chunk import Chunk, Slot
from lightning_zero3.partition.layout import Span, only_padding_between
from lightning_zero3.partition.parameter import BoundParameter
from lightning_zero3.partition.partitioner import Partitioner, bindings_of
from lightning_zero3.partition.plane import Plane
from lightning_zero3.partition.source import InPlane, Source
from lightning_zero3.partition.tensor import shows_source, wrap
from lightning_zero3.partition.view import blank_like, flat_in_order_of
from lightning_zero3.storage.streams import staged
from lightning_zero3.storage.tiers import TILE_NUMEL, Role

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Run:
    """Neighbouring parameters that take the same step."""

    span: Span
    step: AdamStep


class FusedAdam:
    def __init__(self, optimizer: torch.optim.Optimizer, partitioner: Partitioner) -> None:
        self._optimizer, self._partitioner = optimizer, partitioner
        self._planes: weakref.WeakKeyDictionary[Chunk, dict[str, Plane]] = weakref.WeakKeyDictionary()
        self._sources: weakref.WeakKeyDictionary[Slot, dict[str, weakref.ref[Source]]] = weakref.WeakKeyDictionary()
        self._warned_of_differing_options = False

    @staticmethod
    def knows(optimizer: torch.optim.Optimizer) -> bool:
        """A subclass may do anything in its step, so only the classes themselves count."""
        return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)

    def members(self) -> Iterator[tuple[int, BoundParameter]]:
        """The parameters that this route can update, each with the number of its group."""
        for number, group in enumerate(self._optimizer.param_groups):
            if not group["amsgrad"] and not group["differentiable"]:
                bound = bindings_of(group["params"])
                yield from ((number, item) for item in bound if item.parameter.is_floating_point())

    def step(self) -> list[Slot]:
        """Queue the update of every member that has a gradient, and return those. Collective."""
        partitioner, sums = self._partitioner, self._partitioner.accumulators.sums
        members = [(number, bound) for number, bound in self.members() if bound.slot in sums]
        slots = [bound.slot for _, bound in members]
        # `GradScaler` leaves these two to an optimizer that was built with `fused=True`.
        if float(getattr(self._optimizer, "found_inf", 0)):
            return slots
        if (loss_scale := getattr(self._optimizer, "grad_scale", None)) is not None:
            for slot in slots:
                sums[slot].multiply(1 / float(loss_scale))

        for _, bound in members:  # Before the ranks meet: after that, a faster one is already overwriting.
            bound.parameter.zero3_source.release_copies()
        if not math.isfinite(partitioner.accumulators.own_norm(slots)):  # This also waits for the last gradient.
            warnings.warn("A gradient is not finite. As under DDP, the step is taken all the same.", stacklevel=1)
        options, position = self._agree(slots)
        by_chunk: dict[Chunk, list[tuple[AdamOptions, BoundParameter]]] = {}
        for number, bound in members:
            by_chunk.setdefault(bound.slot.chunk, []).append((options[number], bound))
        for chunk in sorted(by_chunk, key=lambda chunk: (position.get(chunk.index, len(position)), chunk.index)):
            self._update(chunk, by_chunk[chunk])
        # Backward through a graph from before the step must fail, as it does in torch.
        torch.autograd.graph.increment_version([bound.parameter for _, bound in members])
        return slots

    def take_over_state(self) -> None:
        """Move moments that were loaded into our planes. Collective."""
        for _, bound in self.members():
            if self._optimizer.state.get(bound.parameter):
                self._prepare_state(bound)

    def _agree(self, slots: list[Slot]) -> tuple[list[AdamOptions], dict[int, int]]:
        """Every rank must queue the same jobs in the same order: that of rank 0's forward pass."""
        partitioner = self._partitioner
        chunks = {slot.chunk.weight: slot.chunk.index for slot in slots}
        order = [chunks[plane] for plane in partitioner.cache.order(Pass.FORWARD) if plane in chunks]
        digest = hashlib.sha256(repr([slot.number for slot in slots]).encode()).digest()
        own = (digest, [_options(group) for group in self._optimizer.param_groups], order)
        digests, options, orders = zip(*partitioner.store.begin_change("the optimizer step", own), strict=True)
        if len(set(digests)) > 1:
            raise RuntimeError(
                "The ranks disagree about which parameters have a gradient to step with. Every rank must call "
                "`zero_grad`, or set `grad` to None, for the same parameters at the same point."
            )
        if any(theirs != options[0] for theirs in options) and not self._warned_of_differing_options:
            self._warned_of_differing_options = True
            warnings.warn(
                "The ranks' learning rates or other hyperparameters differ, so rank 0's are used. If a scheduler "
                "follows a metric, log that metric with `sync_dist=True`.",
                stacklevel=1,
            )
        return options[0], {index: position for position, index in enumerate(orders[0])}

    def _update(self, chunk: Chunk, members: list[tuple[AdamOptions, BoundParameter]]) -> None:
        partitioner = self._partitioner
        chunk.keep_master(partitioner.options.state)
        runs: list[Run] = []
        for options, bound in sorted(members, key=lambda member: member[1].slot.span):
            state, total, span = self._prepare_state(bound), partitioner.accumulators.sums[bound.slot], bound.slot.span
            step = options.step(float(state["step"].add_(1)), total.scale, total.bound)
            if runs and runs[-1].step == step and only_padding_between(runs[-1].span, span):
                span = Span(runs.pop().span.start, span.stop)
            runs.append(Run(span, step))
        gradient, moments = partitioner.accumulators.planes[chunk], [self._planes[chunk][key] for key in MOMENTS]
        kernels = partitioner.kernels.for_state(master_dtype(chunk.dtype))
        job = partial(_run_kernel, kernels, partitioner.state_device, chunk.planes, gradient, moments, runs)
        partitioner.store.submit(job, [*chunk.planes, *moments], chunk.layout.whole, read=[gradient])

    def _prepare_state(self, bound: BoundParameter) -> dict[str, Any]:
        state = self._optimizer.state[bound.parameter]
        if not isinstance(step := state.get("step", 0), Tensor) or not step.is_cpu:
            state["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
        sources = self._sources.setdefault(bound.slot, {})
        for key in MOMENTS:
            source, value = sources[key]() if key in sources else None, state.get(key)
            if source is None or value is None or not shows_source(value, source, bound.parameter):
                state[key] = self._new_moment(bound, key, value)
        return state

    def _new_moment(self, bound: BoundParameter, key: str, value: Tensor | None) -> Tensor:
        """A moment in our plane that starts as `value`, or as zero."""
        slot, chunk, partitioner = bound.slot, bound.slot.chunk, self._partitioner
        dtype, name = master_dtype(chunk.dtype), f"{key} of {slot.name}"
        planes, sources = self._planes.setdefault(chunk, {}), self._sources[slot]
        if key not in planes:
            planes[key] = partitioner.store.allocate(name, chunk.layout, dtype, partitioner.options.state, Role.STATE)
        if key in sources:  # The plane has an earlier moment in this place.
            if (earlier := sources[key]()) is not None:
                earlier.move_out()
            value = torch.zeros(bound.parameter.shape, dtype=dtype, device="cpu") if value is None else value
        source = Source(name, slot.span.numel, InPlane(name, planes[key], slot.span))
        sources[key] = weakref.ref(source)
        if value is not None:
            if value.shape != bound.parameter.shape:
                raise ValueError(
                    f"The optimizer's {name} has shape {tuple(value.shape)}, but the parameter has "
                    f"{tuple(bound.parameter.shape)}. Delete a parameter's state when its shape changes."
                )
            source.write(flat_in_order_of(bound.parameter, value, dtype))
        return wrap(source, blank_like(bound.parameter, dtype), partitioner.device)


def _options(group: dict[str, Any]) -> AdamOptions:
    numbers = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
    lr, beta1, beta2, eps, weight_decay = map(float, numbers)
    return AdamOptions(lr, beta1, beta2, eps, weight_decay, group["decoupled_weight_decay"], group["maximize"])


def _run_kernel(
    kernels: KernelSet,
    device: torch.device,
    weights: list[Plane],
    gradient: Plane,
    moments: list[Plane],
    runs: list[Run],
) -> None:
    for run in runs:
        piece = gradient.piece(run.span)[0]
        # Tiles bound the size of staged copies, and of the reference's temporaries.
        in_place = all(plane.shard.device == device for plane in weights) and kernels is not reference
        for tile in [piece] if in_place else piece.tiles(TILE_NUMEL):
            with staged([plane.shard[tile.slice] for plane in weights], device, write_back=True) as master:
                exp_avg, exp_avg_sq = (plane.shard[tile.slice] for plane in moments)
                kernels.adam(Master(*master), gradient.shard[tile.slice], exp_avg, exp_avg_sq, run.step)
