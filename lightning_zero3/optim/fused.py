"""The fused step of a known optimizer: one pass over each shard, behind the next forward.

`optimizer.state` keeps the optimizer's own keys and meaning. Its tensors are sharded ones over planes in the weights'
own layout, so each rank has the state of exactly the weights that it owns.
"""

import hashlib
import math
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_zero3.ops.master import REST_DTYPE, master_dtype
from lightning_zero3.ops.rules import Hyperparameters, Step
from lightning_zero3.optim.known import Recipe
from lightning_zero3.optim.routes import Piece, Routes, Update
from lightning_zero3.partition.cache import Pass
from lightning_zero3.partition.chunk import Chunk, Slot
from lightning_zero3.partition.layout import Span, only_padding_between
from lightning_zero3.partition.parameter import BoundParameter
from lightning_zero3.partition.partitioner import bindings_of
from lightning_zero3.partition.plane import Bundle, Plane
from lightning_zero3.partition.source import InPlane, Source
from lightning_zero3.partition.tensor import shows_source, wrap
from lightning_zero3.partition.view import blank_like, flat_in_order_of
from lightning_zero3.planning.planner import FixedPlanner
from lightning_zero3.storage.tiers import Role, Tier

_TELL_RATES_AT_STEP = 4


class Group(NamedTuple):
    hyperparameters: Hyperparameters
    maximize: bool


class Member(NamedTuple):
    group: int
    bound: BoundParameter


class FusedStep:
    def __init__(self, optimizer: torch.optim.Optimizer, recipe: Recipe, planner: FixedPlanner) -> None:
        self._optimizer, self._recipe = optimizer, recipe
        self._planner, self._partitioner = planner, planner.partitioner
        self._routes, self._steps = Routes(planner.partitioner), 0
        self._planes: weakref.WeakKeyDictionary[Chunk, dict[str, Plane]] = weakref.WeakKeyDictionary()
        self._sources: weakref.WeakKeyDictionary[Slot, dict[str, weakref.ref[Source]]] = weakref.WeakKeyDictionary()
        self._warned_of_differing_options = False

    def missing_keys(self) -> dict[Chunk, set[str]]:
        """The state for which the chunks of the trainable parameters have no plane yet."""
        groups = self._groups()
        return self._missing(
            groups, (member for member in self._members(groups) if member.bound.parameter.requires_grad)
        )

    def step(self) -> list[Slot]:
        """Start the update of every member that has a gradient, and return those. Collective."""
        partitioner, sums, groups = self._partitioner, self._partitioner.accumulators.sums, self._groups()
        members = [member for member in self._members(groups) if member.bound.slot in sums]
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
        groups, position = self._agree(groups, slots)
        by_chunk: dict[Chunk, list[Member]] = {}
        for member in members:
            by_chunk.setdefault(member.bound.slot.chunk, []).append(member)
        with self._planner.step(self._promises(groups, members)):
            for chunk in self._in_order(by_chunk, position):
                self._update(chunk, groups, by_chunk[chunk])
        # Backward through a graph from before the step must fail, as it does in torch.
        torch.autograd.graph.increment_version([bound.parameter for _, bound in members])
        self._steps += 1
        if self._steps == _TELL_RATES_AT_STEP and self._routes.cpu.numel and self._routes.streamed.numel:
            self._planner.tell(_describe(self._routes))
        return slots

    def take_over_state(self) -> None:
        """Move state that was loaded, or made by the optimizer, into our planes. Collective."""
        groups = self._groups()
        for number, bound in self._members(groups):
            state = self._optimizer.state.get(bound.parameter, {})
            for key in filter(None, groups[number].hyperparameters.keys):
                if isinstance(value := state.get(key), Tensor) and not value.is_sparse:
                    self._own(bound, state, key)

    def _groups(self) -> dict[int, Group]:
        """Those that a kernel covers, by their numbers."""
        return {
            number: Group(hyperparameters, bool(group.get("maximize")))
            for number, group in enumerate(self._optimizer.param_groups)
            if not group.get("differentiable") and (hyperparameters := self._recipe.read(self._optimizer, group))
        }

    def _members(self, groups: Iterable[int]) -> Iterator[Member]:
        for number in groups:
            bound = bindings_of(self._optimizer.param_groups[number]["params"])
            yield from (Member(number, item) for item in bound if item.slot.chunk.dtype.is_floating_point)

    def _missing(self, groups: dict[int, Group], members: Iterable[Member]) -> dict[Chunk, set[str]]:
        missing: dict[Chunk, set[str]] = {}
        for number, chunk in {(number, bound.slot.chunk) for number, bound in members}:
            keys = {key for key in groups[number].hyperparameters.keys if key} - self._planes.get(chunk, {}).keys()
            if keys or chunk.lacks_master:
                missing.setdefault(chunk, set()).update(keys)
        return missing

    def _promises(self, groups: dict[int, Group], members: Iterable[Member]) -> dict[Bundle, int]:
        """The bytes that this step will add to each bundle's shards."""
        return {
            chunk.bundle: chunk.layout.shard_numel
            * (
                len(keys) * master_dtype(chunk.dtype).itemsize
                + (REST_DTYPE[chunk.dtype].itemsize if chunk.lacks_master else 0)
            )
            for chunk, keys in self._missing(groups, members).items()
        }

    def _agree(self, groups: dict[int, Group], slots: list[Slot]) -> tuple[dict[int, Group], dict[int, int]]:
        """Every rank must queue the same jobs in the same order: that of rank 0's forward pass."""
        partitioner = self._partitioner
        chunks = {slot.chunk.weight: slot.chunk.index for slot in slots}
        order = [chunks[plane] for plane in partitioner.cache.order(Pass.FORWARD) if plane in chunks]
        own = (hashlib.sha256(repr([slot.number for slot in slots]).encode()).digest(), groups, order)
        digests, everyones, orders = zip(*partitioner.store.begin_change("the optimizer step", own), strict=True)
        if len(set(digests)) > 1:
            raise RuntimeError(
                "The ranks disagree about which parameters have a gradient to step with. Every rank must call "
                "`zero_grad`, or set `grad` to None, for the same parameters at the same point."
            )
        if any(theirs != everyones[0] for theirs in everyones) and not self._warned_of_differing_options:
            self._warned_of_differing_options = True
            warnings.warn(
                "The ranks' learning rates or other hyperparameters differ, so rank 0's are used. If a scheduler "
                "follows a metric, log that metric with `sync_dist=True`.",
                stacklevel=1,
            )
        return everyones[0], {index: position for position, index in enumerate(orders[0])}

    def _in_order(self, chunks: Iterable[Chunk], position: dict[int, int]) -> list[Chunk]:
        """That of forward. A lone rank starts with the offloaded chunks, whose routes are the slow ones."""
        alone, planes = self._partitioner.team.size == 1, self._partitioner.accumulators.planes

        def turn(chunk: Chunk) -> tuple[bool, int, int]:
            is_quick = alone and chunk.weight.tier is planes[chunk].tier is Tier.DEVICE
            return is_quick, position.get(chunk.index, len(position)), chunk.index

        return sorted(chunks, key=turn)

    def _update(self, chunk: Chunk, groups: dict[int, Group], members: Sequence[Member]) -> None:
        accumulators = self._partitioner.accumulators
        chunk.keep_master()
        runs: list[tuple[Span, tuple[str | None, ...], Step]] = []  # Of neighbours that take the same step.
        for number, bound in sorted(members, key=lambda member: member.bound.slot.span):
            (hyperparameters, maximize), total, span = groups[number], accumulators.sums[bound.slot], bound.slot.span
            rule, constants, l2, shrink, *_ = hyperparameters.step(self._advance(bound, keys := hyperparameters.keys))
            step = Step(rule, constants, l2, shrink, -total.scale if maximize else total.scale, total.bound)
            if runs and runs[-1][1:] == (keys, step) and only_padding_between(runs[-1][0], span):
                span = Span(runs.pop()[0].start, span.stop)
            runs.append((span, keys, step))
        planes, gradient = self._planes.get(chunk, {}), accumulators.planes[chunk]
        pieces = deque(
            Piece(own, tuple(planes[key] if key else None for key in keys), step)
            for span, keys, step in runs
            if (own := gradient.piece(span)[0]).numel
        )
        self._routes.submit(Update(chunk, gradient, list(planes.values()), pieces))

    def _advance(self, bound: BoundParameter, keys: tuple[str | None, ...]) -> float:
        """Make a parameter's state ready, and return the number of the step that it is about to take."""
        if not any(keys):
            return 1
        state = self._optimizer.state[bound.parameter]
        is_first = state.get(keys[0]) is None
        for key in filter(None, keys):
            self._own(bound, state, key)
        if not self._recipe.counts_steps:
            return 1 if is_first else 2
        if not isinstance(step := state.get("step", 0), Tensor) or not step.is_cpu:
            state["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
        return state["step"].add_(1).item()

    def _own(self, bound: BoundParameter, state: dict[str, Any], key: str) -> None:
        """Make `state[key]` a tensor over our plane, with the values that it has or should start with."""
        slot, chunk, partitioner = bound.slot, bound.slot.chunk, self._partitioner
        sources, value = self._sources.setdefault(slot, {}), state.get(key)
        earlier = sources[key]() if key in sources else None
        if earlier is not None and value is not None and shows_source(value, earlier, bound.parameter):
            return
        dtype, name, planes = master_dtype(chunk.dtype), f"{key} of {slot.name}", self._planes.setdefault(chunk, {})
        if value is not None and value.shape != bound.parameter.shape:
            raise ValueError(
                f"The optimizer's {name} has shape {tuple(value.shape)}, but the parameter has "
                f"{tuple(bound.parameter.shape)}. Delete a parameter's state when its shape changes."
            )
        if key not in planes:
            planes[key] = partitioner.store.allocate(name, chunk.layout, dtype, Role.STATE, chunk.bundle)
        if earlier is not None:
            earlier.move_out()
        initial = self._optimizer.defaults.get("initial_accumulator_value", 0)
        if value is None and (initial or key in sources):  # Otherwise the plane has zeros in this place.
            value = torch.full(bound.parameter.shape, initial, dtype=dtype, device="cpu")
        source = Source(name, slot.span.numel, InPlane(name, planes[key], slot.span))
        sources[key] = weakref.ref(source)
        if value is not None:
            source.write(flat_in_order_of(bound.parameter, value.to_dense() if value.is_sparse else value, dtype))
        state[key] = wrap(source, blank_like(bound.parameter, dtype), partitioner.device)


def _describe(routes: Routes) -> str:
    cpu, streamed = routes.cpu, routes.streamed
    return (
        f"lightning-zero3 updates offloaded state at {cpu.per_second / 1e9:.1f} G parameters a second on the CPU, and "
        f"at {streamed.per_second / 1e9:.1f} streamed through the device, which does "
        f"{streamed.numel / (cpu.numel + streamed.numel):.0%} of it."
    )
