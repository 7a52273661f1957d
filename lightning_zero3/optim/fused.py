"""The fused step of a known optimizer: one pass over each shard, behind backward or the next forward."""

import hashlib
import math
import warnings
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from lightning_zero3.ops.master import REST_DTYPE, master_dtype
from lightning_zero3.ops.rules import Hyperparameters, Lamb, Step
from lightning_zero3.optim.early import EarlyUpdates, Factors
from lightning_zero3.optim.known import Recipe
from lightning_zero3.optim.late import LateState
from lightning_zero3.optim.routes import Routes
from lightning_zero3.optim.state import FusedState
from lightning_zero3.optim.trust import with_trust
from lightning_zero3.optim.update import Piece, Update
from lightning_zero3.partition.cache import Pass
from lightning_zero3.partition.chunk import Chunk, Slot
from lightning_zero3.partition.gradients import Sum
from lightning_zero3.partition.layout import Span, only_padding_between
from lightning_zero3.partition.parameter import BoundParameter
from lightning_zero3.partition.partitioner import bindings_of
from lightning_zero3.partition.placement import Route
from lightning_zero3.partition.plane import Bundle
from lightning_zero3.planning.planner import FixedPlanner
from lightning_zero3.storage.tiers import Tier

Order = dict[int, int]  # The position of each chunk's index.

_TELL_RATES_AT_STEP = 5  # After the first trial of streaming.
_HEAD_START_CHUNKS = 3  # They keep the CPU busy while the device's updates are launched.


class Group(NamedTuple):
    hyperparameters: Hyperparameters
    maximize: bool

    def step(self, count: float, grad_scale: float, grad_bound: float) -> Step:
        rule, constants, l2, shrink, *_ = self.hyperparameters.step(count)
        return Step(rule, constants, l2, shrink, -grad_scale if self.maximize else grad_scale, grad_bound)


class Member(NamedTuple):
    group: int
    bound: BoundParameter


class FusedStep:
    def __init__(self, optimizer: torch.optim.Optimizer, recipe: Recipe, planner: FixedPlanner) -> None:
        self._optimizer, self._recipe = optimizer, recipe
        self._planner, self._partitioner = planner, planner.partitioner
        self._state = FusedState(optimizer, recipe.counts_steps)
        self._routes = Routes(planner.partitioner)
        self._early = EarlyUpdates(planner.partitioner, self._foresee, self._routes.cpu)
        self._late = LateState(planner.partitioner)
        self._by_chunk: dict[Chunk, list[Member]] = {}  # Of the latest step, in the order of their spans.
        self._steps = 0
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
        groups, position, late = self._agree(groups, slots)
        self._by_chunk = {}
        for member in sorted(members, key=lambda member: member.bound.slot.span):
            self._by_chunk.setdefault(member.bound.slot.chunk, []).append(member)
        self._early.stop()
        with self._planner.step(self._promises(groups, members)):
            self._routes.begin_step()
            own_rules = with_trust(partitioner, self._state, [(groups[number], bound) for number, bound in members])
            for chunk in self._in_order(self._by_chunk, position):
                self._update(chunk, groups, own_rules, chunk.index in late)
            self._late.submit(list(late))
            if slots:
                self._end_step(sums[slots[0]])
        # Backward through a graph from before the step must fail, as it does in torch.
        torch.autograd.graph.increment_version([bound.parameter for _, bound in members])
        return slots

    def take_over_state(self) -> None:
        """Collective."""
        groups = self._groups()
        for number, bound in self._members(groups):
            self._state.take_over(bound, groups[number].hyperparameters.keys)

    def close(self) -> None:
        self._early.close()
        self._late.close()
        self._by_chunk = {}

    def _groups(self, only: Container[int] | None = None) -> dict[int, Group]:
        """Those that a kernel covers, by their numbers: of all, or `only` of some that it covered before."""
        return {
            number: Group(hyperparameters, bool(group.get("maximize")))
            for number, group in enumerate(self._optimizer.param_groups)
            if (not _lists_twice(group["params"]) if only is None else number in only)
            if not group.get("differentiable")
            if (hyperparameters := self._recipe.read(self._optimizer, group))
        }

    def _members(self, groups: Iterable[int]) -> Iterator[Member]:
        for number in groups:
            bound = bindings_of(self._optimizer.param_groups[number]["params"])
            yield from (Member(number, item) for item in bound if item.slot.chunk.dtype.is_floating_point)

    def _missing(self, groups: dict[int, Group], members: Iterable[Member]) -> dict[Chunk, set[str]]:
        missing: dict[Chunk, set[str]] = {}
        for number, chunk in {(number, bound.slot.chunk) for number, bound in members}:
            keys = {key for key in groups[number].hyperparameters.keys if key} - self._state.planes(chunk).keys()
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

    def _agree(self, groups: dict[int, Group], slots: list[Slot]) -> tuple[dict[int, Group], Order, Order]:
        """Every rank must queue the same jobs in the same order: that of rank 0's forward, then its backward."""
        partitioner = self._partitioner
        chunks = {slot.chunk.weight: slot.chunk.index for slot in slots}
        order = [chunks[plane] for plane in partitioner.cache.order(Pass.FORWARD) if plane in chunks]
        late = []
        if self._planner.has_device and partitioner.options.route is Route.AUTO:
            late = self._late.choose(self._routes.finished_at, self._routes.cpu, self._early.expected_seconds)
        own = (hashlib.sha256(repr([slot.number for slot in slots]).encode()).digest(), groups, order, late)
        digests, everyones, orders, lates = zip(*partitioner.store.begin_change("the optimizer step", own), strict=True)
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
        return everyones[0], _positions(orders[0]), _positions(lates[0])

    def _in_order(self, chunks: Iterable[Chunk], position: Order) -> list[Chunk]:
        """That of forward. A lone rank feeds the CPU first and then the device, so that neither waits for Python."""
        ordered = sorted(chunks, key=lambda chunk: (position.get(chunk.index, len(position)), chunk.index))
        if self._partitioner.team.size > 1:
            return ordered
        planes = self._partitioner.accumulators.planes
        resident = dict.fromkeys(chunk for chunk in ordered if chunk.weight.tier is planes[chunk].tier is Tier.DEVICE)
        offloaded = [chunk for chunk in ordered if chunk not in resident]
        return [*offloaded[:_HEAD_START_CHUNKS], *resident, *offloaded[_HEAD_START_CHUNKS:]]

    def _update(self, chunk: Chunk, groups: dict[int, Group], own_rules: dict[Slot, Group], is_late: bool) -> None:
        chunk.keep_master()
        sums, steps = self._partitioner.accumulators.sums, []
        for number, bound in self._by_chunk[chunk]:
            group, total = own_rules.get(bound.slot, groups[number]), sums[bound.slot]
            steps.append(group.step(self._state.advance(bound, group.hyperparameters.keys), total.scale, total.bound))
        update = self._plan_update(chunk, groups, steps)
        is_pending = not self._early.take(update)
        if is_late:
            self._late.split(update, is_pending)
        if is_pending:
            self._routes.submit(update)

    def _foresee(self, chunk: Chunk, factors: Factors) -> Update | None:
        """The update of a whole chunk, if the next step is taken by the members of the last."""
        members, planes = self._by_chunk.get(chunk, ()), self._state.planes(chunk)
        groups = self._groups({number for number, _ in members})
        if len(members) < len(chunk.layout.spans) or chunk not in self._partitioner.accumulators.planes:
            return None
        steps = []
        for number, bound in members:
            if number not in groups or set(filter(None, keys := groups[number].hyperparameters.keys)) != set(planes):
                return None
            if isinstance(groups[number].hyperparameters, Lamb):  # Its step depends on the other ranks' shards.
                return None
            steps.append(groups[number].step(self._state.next_count(bound, keys), *factors))
        return self._plan_update(chunk, groups, steps)

    def _plan_update(self, chunk: Chunk, groups: dict[int, Group], steps: Sequence[Step]) -> Update:
        """Neighbours that take the same step become one piece."""
        planes, gradient = self._state.planes(chunk), self._partitioner.accumulators.planes[chunk]
        runs: list[Piece] = []
        for (number, bound), step in zip(self._by_chunk[chunk], steps, strict=True):
            span, state = bound.slot.span, tuple(planes[k] if k else None for k in groups[number].hyperparameters.keys)
            if runs and runs[-1][1:] == (state, step) and only_padding_between(runs[-1].span, span):
                span = Span(runs.pop().span.start, span.stop)
            runs.append(Piece(span, state, step))
        pieces = (Piece(gradient.piece(span)[0], state, step) for span, state, step in runs)
        return Update(chunk, gradient, list(planes.values()), deque(piece for piece in pieces if piece.span.numel))

    def _end_step(self, total: Sum) -> None:
        cpu, streamed = self._routes.cpu, self._routes.streamed
        spare_bytes = self._planner.spare_host_bytes() if cpu.numel else 0
        self._early.end_step(list(self._by_chunk), (total.scale, total.bound), spare_bytes)
        self._steps += 1
        if self._steps == _TELL_RATES_AT_STEP and cpu.numel and streamed.numel:
            more = f"at {streamed.per_second / 1e9:.1f} more" if self._routes.trial.pays else "no faster if some is"
            self._planner.tell(
                f"lightning-zero3 updates offloaded state at {cpu.per_second / 1e9:.1f} G parameters a second on the "
                f"CPU, and {more} streamed through the device."
            )


def _lists_twice(parameters: Sequence[torch.Tensor]) -> bool:
    """torch only warns of that, and then takes two steps."""
    return len(set(map(id, parameters))) < len(parameters)


def _positions(indices: Iterable[int]) -> Order:
    return {index: position for position, index in enumerate(indices)}
