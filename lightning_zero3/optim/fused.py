"""The fused step of a known optimizer: one pass over each shard, behind the next forward."""

import hashlib
import warnings
from collections.abc import Iterable, Iterator, Sequence

import torch

from lightning_zero3.gradients.accumulators import Accumulators
from lightning_zero3.model.parameter import BoundParameter, bindings_of
from lightning_zero3.ops.master import REST_DTYPE
from lightning_zero3.ops.rules import Hyperparameters, Muon
from lightning_zero3.optim.known import Recipe
from lightning_zero3.optim.lamb import with_trust
from lightning_zero3.optim.late import LateState
from lightning_zero3.optim.muon import MuonStep
from lightning_zero3.optim.routes import Routes
from lightning_zero3.optim.state import FusedState
from lightning_zero3.optim.update import Group, Piece, Update
from lightning_zero3.planning.planner import FixedPlanner
from lightning_zero3.shards.cache import DeviceCache, Pass
from lightning_zero3.shards.chunk import Chunk, Slot
from lightning_zero3.shards.flat_buffer import PlacementGroup
from lightning_zero3.storage.tiers import Tier
from lightning_zero3.tensor.layout import runs_of

Order = dict[int, int]  # The position of each chunk's index.
Member = tuple[int, BoundParameter]  # With the number of its group.

_HEAD_START_CHUNKS = 3  # They keep the CPU busy while the device's updates are launched.


class FusedStep:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        recipe: Recipe,
        accumulators: Accumulators,
        cache: DeviceCache,
        routes: Routes,
        planner: FixedPlanner,
        stores_state_late: bool,
        state_dtype: torch.dtype | None,
    ) -> None:
        self.optimizer, self._recipe, self._accumulators = optimizer, recipe, accumulators
        self._store, self._cache, self._routes, self._planner = accumulators.store, cache, routes, planner
        self._state = FusedState(optimizer, recipe.counts_steps, state_dtype)
        self._late, self._stores_state_late = LateState(self._store, accumulators, routes), stores_state_late
        self._muon, self._warned_of_differing_options = MuonStep(accumulators, routes.kernels, self._state), False
        self.torch_step, self.is_overridden = recipe.torch_step, recipe.is_overridden

    def covers(self) -> set[int]:
        """Return the numbers of the groups that it takes."""
        return set(self._groups())

    def missing_itemsizes(self) -> dict[Chunk, int]:
        """Return the bytes an element of the state for which trainable parameters' chunks have no buffer yet."""
        groups = self._groups()
        trainable = ((number, bound) for number, bound in self._members(groups) if bound.parameter.requires_grad)
        return self._missing(groups, trainable)

    def step(self) -> list[Slot]:
        """Start the update of every member that has a gradient, and return those. Collective."""
        sums, groups = self._accumulators.sums, self._groups()
        members = [(number, bound) for number, bound in self._members(groups) if bound.slot in sums]
        slots = [bound.slot for _, bound in members]
        # `GradScaler` leaves these two to an optimizer that was built with `fused=True`.
        if float(getattr(self.optimizer, "found_inf", 0)):
            return slots
        if (loss_scale := getattr(self.optimizer, "grad_scale", None)) is not None:
            for slot in slots:
                sums[slot].multiply(1 / float(loss_scale))

        for _, bound in members:  # Before the ranks agree: after that, a faster one is already overwriting.
            bound.parameter.zero3_source.release_copies()
        if not self._accumulators.are_finite(slots):  # This also waits for the last gradient.
            warnings.warn("A gradient is not finite. As under DDP, the step is taken all the same.", stacklevel=1)
        groups, position, late = self._agree(groups, slots)
        with self._planner.step(promises := self._promises(groups, members)):
            if promises:
                self._state.list_in_order((bound, groups[number].hyperparameters.keys) for number, bound in members)
            rules = {number: group.hyperparameters for number, group in groups.items()}
            if muons := {number: rule for number, rule in rules.items() if isinstance(rule, Muon)}:  # Then all are.
                self._muon.run([(muons[number], bound) for number, bound in members])
            else:
                self._submit_updates(groups, members, position, late, makes_buffers=bool(promises))
        # Backward through a graph from before the step must fail, as it does in torch.
        torch.autograd.graph.increment_version([bound.parameter for _, bound in members])
        return slots

    def take_over_state(self) -> None:
        """Collective."""
        groups = self._groups()
        for number, bound in self._members(groups):
            self._state.take_over(bound, groups[number].hyperparameters.keys)

    def close(self) -> None:
        self._late.close()

    def _submit_updates(
        self, groups: dict[int, Group], members: Sequence[Member], position: Order, late: Order, makes_buffers: bool
    ) -> None:
        by_chunk: dict[Chunk, list[Member]] = {}
        for number, bound in sorted(members, key=lambda member: member[1].slot.span):
            by_chunk.setdefault(bound.slot.chunk, []).append((number, bound))
        grouped = [(groups[number], bound) for number, bound in members]
        own_rules = with_trust(self._accumulators, self._routes.kernels, self._state, grouped)
        try:
            for chunk in self._in_order(by_chunk, position):
                update = self._plan_update(chunk, by_chunk[chunk], groups, own_rules)
                if self._store.world.size == 1:  # A mirror must not take the room of buffers yet to be made.
                    self._use_mirrors(update, wanted=not makes_buffers and self._routes.runs_on_cpu(update))
                if chunk.index in late:
                    self._late.split(update)
                self._routes.submit(update)
        finally:
            self._routes.flush()
        self._late.submit(list(late))

    def _groups(self) -> dict[int, Group]:
        """Return the groups that a kernel covers, by their numbers."""
        groups = {
            number: Group(hyperparameters, bool(group.get("maximize")))
            for number, group in enumerate(self.optimizer.param_groups)
            if not _lists_twice(group["params"])
            if not group.get("differentiable")
            if (hyperparameters := self._recipe.read(self.optimizer, group))
        }
        for group in groups.values() if self._state.compact_dtype else ():
            _check_for_compact_state(group.hyperparameters)
        return groups

    def _members(self, groups: Iterable[int]) -> Iterator[Member]:
        for number in groups:
            bound = bindings_of(self.optimizer.param_groups[number]["params"])
            yield from [(number, item) for item in bound if item.slot.chunk.dtype.is_floating_point]

    def _missing(self, groups: dict[int, Group], members: Iterable[Member]) -> dict[Chunk, int]:
        missing: dict[Chunk, set[str]] = {}
        for number, chunk in {(number, bound.slot.chunk) for number, bound in members}:
            keys = {key for key in groups[number].hyperparameters.keys if key} - self._state.buffers(chunk).keys()
            if keys or chunk.lacks_master:
                missing.setdefault(chunk, set()).update(keys)
        return {chunk: len(keys) * self._state.stored_dtype(chunk).itemsize for chunk, keys in missing.items()}

    def _promises(self, groups: dict[int, Group], members: Iterable[Member]) -> dict[PlacementGroup, int]:
        """Return the bytes that this step will add to each placement group."""
        return {
            chunk.placement_group: chunk.layout.shard_numel
            * (itemsize + (REST_DTYPE[chunk.dtype].itemsize if chunk.lacks_master else 0))
            for chunk, itemsize in self._missing(groups, members).items()
        }

    def _agree(self, groups: dict[int, Group], slots: list[Slot]) -> tuple[dict[int, Group], Order, Order]:
        """Take rank 0's hyperparameters and order of chunks, since every rank must queue the same jobs."""
        chunks = {slot.chunk.weight: slot.chunk.index for slot in slots}
        order = [chunks[buffer] for buffer in self._cache.order(Pass.FORWARD) if buffer in chunks]
        late = self._late.choose() if self._stores_state_late else []
        own = (hashlib.sha256(repr([slot.number for slot in slots]).encode()).digest(), groups, order, late)
        digests, everyones, orders, lates = zip(*self._store.begin_change("the optimizer step", own), strict=True)
        if len(set(digests)) > 1:
            raise RuntimeError(
                "The ranks disagree about which parameters have a gradient to step with. Every rank must call "
                "`zero_grad`, or set `grad` to None, for the same parameters at the same point. An optimizer that "
                "divides them among the ranks, as `ZeroRedundancyOptimizer` does, is not needed: use the plain one."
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
        """Sort chunks as forward uses them. A lone rank starts the CPU first, so that it does not wait for Python."""
        ordered = sorted(chunks, key=lambda chunk: (position.get(chunk.index, len(position)), chunk.index))
        if self._store.world.size > 1:
            return ordered
        resident = dict.fromkeys(filter(self._is_on_device, ordered))
        offloaded = [chunk for chunk in ordered if chunk not in resident]
        return [*offloaded[:_HEAD_START_CHUNKS], *resident, *offloaded[_HEAD_START_CHUNKS:]]

    def _is_on_device(self, chunk: Chunk) -> bool:
        buffers = chunk.weight, self._accumulators.buffers[chunk], *self._state.buffers(chunk).values()
        return all(buffer.tier is Tier.DEVICE for buffer in buffers)

    def _use_mirrors(self, update: Update, wanted: bool) -> None:
        """Have an update find its gradient and weight in the host's memory, if they are on the device."""
        update.gradient = self._accumulators.mirrors.for_update(update.chunk, update.gradient, wanted)
        update.master[0] = self._store.mirror(update.chunk.weight, wanted) or update.chunk.weight

    def _plan_update(
        self, chunk: Chunk, members: Sequence[Member], groups: dict[int, Group], own_rules: dict[Slot, Group]
    ) -> Update:
        """Advance the members' state. Neighbours that take the same step become one piece."""
        chunk.keep_master()
        ruled = [(own_rules.get(bound.slot) or groups[number], bound) for number, bound in members]
        counts = list(self._state.advance((bound, group.hyperparameters.keys) for group, bound in ruled))
        sums, gradient = self._accumulators.sums, self._accumulators.buffers[chunk]
        kinds = [
            (group, count, (total := sums[bound.slot]).scale, total.bound)
            for (group, bound), count in zip(ruled, counts, strict=True)
        ]
        buffers, pieces = self._state.buffers(chunk), []
        for run, span in runs_of([bound.slot.span for _, bound in members], kinds):
            group, *numbers = kinds[run.start]
            if (owned := gradient.piece(self._state.span_to_update(span))[0]).numel:
                state = tuple(buffers[key] if key else None for key in group.hyperparameters.keys)
                pieces.append(Piece(owned, state, group.step(*numbers)))
        return Update(chunk, gradient, chunk.buffers, list(buffers.values()), pieces)


def _check_for_compact_state(rule: Hyperparameters) -> None:
    if "grad_avg" in rule.keys:
        raise ValueError(
            "Centered RMSprop takes the root of a difference of two averages, which rounding can make negative. "
            'Use `state_dtype="auto"`, or `centered=False`.'
        )
    if getattr(rule, "eps", None) == 0:
        raise ValueError(
            "With `eps=0`, an element that has had no gradient becomes NaN, and in compact state so may its "
            'neighbours. Use `state_dtype="auto"`, or a positive `eps`.'
        )


def _lists_twice(parameters: Sequence[torch.Tensor]) -> bool:
    """torch only warns of that, and then takes two steps."""
    return len(set(map(id, parameters))) < len(parameters)


def _positions(indices: Iterable[int]) -> Order:
    return {index: position for position, index in enumerate(indices)}
