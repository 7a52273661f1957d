"""The planner behind "auto": keeps on the device all that fits, and gives it back when the program needs the room.

The first batch runs with everything offloaded, and shows what the program needs. From the first step on, the rest of
the device is ours. Three things keep that from costing the program a batch that it could have run:

1. Before a batch, room is made for what batches of its size needed, or for a guess if it is the largest yet.
2. Memory is read as weights are, and given back as soon as the program outgrows its room.
3. The `OomRetryMode` retries an operator that has run out: in hooks, in any batch unlike those measured, and on a
   crowded card in the first batches after the plan has changed.

A batch that does not fit even then has some of its activations sent to the host, as activations.py decides.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from lightning_zero3 import torch_private
from lightning_zero3.activations.offload import ActivationOffload
from lightning_zero3.model.sharded_model import ShardedModel
from lightning_zero3.planning.activations import ActivationPlan
from lightning_zero3.planning.demand import Demand, Size
from lightning_zero3.planning.mover import Mover
from lightning_zero3.planning.oom_retry import OomRetryMode
from lightning_zero3.planning.report import describe_plan, describe_shortage
from lightning_zero3.planning.working_memory import WorkingMemory
from lightning_zero3.shards.flat_buffer import PlacementGroup
from lightning_zero3.shards.placement import Options
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage import machine
from lightning_zero3.storage.memory_probe import MemoryProbe
from lightning_zero3.storage.tiers import Role, Tier

HEADROOM_SHARE = 0.2  # Of the activations, for the gaps between the allocator's blocks.
# Shares of the device.
FIRST_SLACK, _MORE_SLACK, _MOST_SLACK = 0.02, 0.01, 0.1  # Left free besides. It grows while the allocator stalls.
_WORTH_A_MOVE = 0.01
_CROWDED = 0.25  # With less than this to spare, memory is watched in every pass.
_WORTH_RETRYING = 0.001  # Smaller weights, with all their state, fit into the slack.

WINDOW_BYTES = 3 << 29  # Room to prefetch, to recompute a layer without a second fetch, and for gradients in transit.
_WARY_BATCHES = 2
# Resident weights spare each batch our Python, but an update on the host then cannot run behind the next forward.
# From this many batches a step, that forward is at most a twelfth of the step.
_BATCHES_WORTH_A_WAIT = 4
_TRAINING_BYTES_PER_WEIGHT_BYTE = 7  # With AdamW, in 16 bits.
_LOOK_EVERY_S = 0.003  # A reading builds a dictionary of all the statistics, too slow for each fetch.


class FixedPlanner:
    """For when the user has named every tier, and for the CPU accelerator."""

    def __init__(self, model: ShardedModel, store: ShardStore, fitting: bool) -> None:
        self._model, self._store, self._residency, self._fitting = model, store, model.residency, fitting
        self._has_seen_a_batch, self._room_for_casts = False, True
        self._batches = self._most_batches = 0  # Since the last step, and in any step.

    def notice_weights(self) -> None:
        """Call once a module has been sharded."""
        if self._store.device.type == "cuda":  # State comes later, and takes six times what the casts do.
            self._room_for_casts = 8 * self._cast_bytes() < machine.free_device_bytes(self._store.device) / 2

    @contextmanager
    def batch(self, size: Size, training: bool) -> Iterator[None]:
        """Around one of the module's steps. The first runs sharded, and shows which parameters are compiled."""
        if self._has_seen_a_batch:
            self._residency.expose(self._store.allocator.offloads_weights, self._room_for_casts, self._step_may_wait)
        self._has_seen_a_batch |= training == self._fitting
        self._batches += training == self._fitting
        yield

    def backward(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def step(self, promised: Mapping[PlacementGroup, int]) -> Iterator[None]:
        """Around our part of an optimizer's step, which will add the `promised` bytes to each group. Collective."""
        self._residency.check()
        self._batches, self._most_batches = 0, max(self._most_batches, self._batches)
        yield
        self._residency.await_updates()

    def own_step(self) -> AbstractContextManager[None]:
        """Around the operators of an optimizer's own step."""
        return nullcontext()

    def spare_bytes(self) -> int:
        """Return how much working memory the present batch leaves on this rank."""
        return 0

    def keep_within(self, nbytes: int) -> None:
        """Take no more working memory than the rank with the least `spare_bytes`, until the ranks agree again."""

    def close(self) -> None:
        pass

    @property
    def _step_may_wait(self) -> bool:
        return self._most_batches >= _BATCHES_WORTH_A_WAIT

    def _cast_bytes(self) -> int:
        """Return what autocast's 16-bit copies of all the weights would take."""
        return sum(2 * bound.slot.span.numel for bound in self._model.bound if bound.slot.chunk.is_cast)


class Planner(FixedPlanner):
    def __init__(
        self,
        model: ShardedModel,
        store: ShardStore,
        working: WorkingMemory,
        activations: ActivationOffload,
        probe: MemoryProbe,
        options: Options,
        tell: Callable[[str], None],
        fitting: bool,
    ) -> None:
        """`tell` gets what the user should read."""
        super().__init__(model, store, fitting)
        self._allocator, self._working = store.allocator, working
        self._probe, self._limit_bytes, self._tell = probe, options.device_bytes, tell
        self._mover, self._demand = Mover(store, working.cache, working.accumulators, model.residency, probe), Demand()
        self._activations = ActivationPlan(activations, self._demand, model.module, options.activations is None)
        self._offloaded_then = 0
        self._retry_mode = OomRetryMode(store.device, self._rescue, self._look, self._has_room_in_hook)
        self._capacity, self._slack = probe.capacity_bytes(), FIRST_SLACK
        self._most_working_bytes: float = working.limit_bytes  # Until the program has been measured.
        self._agreed_bytes: float = math.inf
        self._reading, self._held_bytes_then, self._next_look = probe.read(), self._held_bytes(), 0.0
        self._retries = self._reading.retries
        self._familiar, self._depth = True, 0  # Of the present batch, and of the passes that are running.
        self._is_wary, self._wary_batches, self._proven, self._steps = False, 0, (0, 0), 0
        self._planned_for: tuple[int, bool] | None = None
        self._planned_room = self._told_bytes = -1
        self._took_more, self._window_bytes, self._casts_bytes, self._room_for_casts = False, 0, 0, False
        working.cache.on_read, activations.rescue = self._look, self._rescue
        activations.fit_window(self._capacity)

    def notice_weights(self) -> None:
        weights = [bound.slot.chunk.weight for bound in self._model.bound]
        weight_bytes = sum(buffer.nbytes for buffer in set(weights))
        largest_bytes = max((buffer.nbytes for buffer in weights), default=0)
        self._window_bytes = min(WINDOW_BYTES + 3 * largest_bytes, weight_bytes, self._capacity // 8)
        self._casts_bytes = self._cast_bytes()
        if self._store.world.size == 1 and _TRAINING_BYTES_PER_WEIGHT_BYTE * weight_bytes > self._capacity / 2:
            self._probe.avoid_gaps()
        self._retry_mode.disarm()
        if weight_bytes > _WORTH_RETRYING * self._capacity:
            self._retry_mode.arm()

    @contextmanager
    def batch(self, size: Size, training: bool) -> Iterator[None]:
        self._retry_mode.resume()
        self._measure()
        self._steps += training and not self._batches
        if not self._fitting and self._batches and not self._allocator.gathers_weights:
            self._most_working_bytes = math.inf
            if self._store.world.size == 1 and self._familiar and not self._depth:  # No step will come to do it.
                with self._retry_mode.suspended(), self._store.steady:
                    self._replan({})
                self._planned_for = self._allocator.changes, self._mover.accumulating
        self._batches += training == self._fitting
        stage = training, sum(bound.parameter.requires_grad for bound in self._model.bound)
        self._capacity = self._probe.capacity_bytes()
        level = self._reading.allocated_bytes - self._held_bytes() + self._offloaded_then
        self._familiar = self._demand.begin(stage, size, level)
        if not self._familiar:
            self._residency.withdraw()
        self._make_room()
        if self._familiar and self._mover.device_bytes:
            self._expose()
        self._is_wary = self._check_wariness()
        with self._passing():
            yield
        if not training:
            self._demand.complete()

    @contextmanager
    def backward(self) -> Iterator[None]:
        with self._passing():
            yield
        self._demand.complete()

    @contextmanager
    def step(self, promised: Mapping[PlacementGroup, int]) -> Iterator[None]:
        with self._retry_mode.suspended(), self._store.steady, super().step(promised):
            self._measure()
            self._demand.end_step()
            self._activations.end_step()
            self._mover.accumulating = self._most_batches > 1
            if self._familiar and self._reading.retries > self._retries:
                self._slack = min(self._slack + _MORE_SLACK, _MOST_SLACK)
            self._replan(promised)
            self._most_working_bytes = math.inf
            tier = self._allocator.tiers[Role.STATE]
            spare_bytes = self._working_bytes(sum(n for b, n in promised.items() if (tier or b.tier) is Tier.DEVICE))
            self._share_out(spare_bytes)
            yield
            for group in promised:
                group.tier = Tier.HOST  # No room is kept for a buffer that comes later, such as a wider gradient.
            self._planned_for = self._allocator.changes, self._mover.accumulating
            self._measure()
            self._retries = self._reading.retries
            if self._told_bytes != self._mover.device_bytes and self._is_worth_telling():
                self._told_bytes = self._mover.device_bytes
                sizes = spare_bytes, self._demand.nbytes, self._mover.host_room_bytes
                self._tell(describe_plan(self._allocator, self._store.world.size, *sizes))

    def own_step(self) -> AbstractContextManager[None]:
        """Retrying takes longer than such a step itself, so it is kept for the first steps, and for a crowded card."""
        is_safe = self._steps > _WARY_BATCHES and self._familiar and not self._is_crowded()
        return self._retry_mode.suspended() if is_safe else nullcontext()

    def spare_bytes(self) -> int:
        return self._working_bytes()

    def keep_within(self, nbytes: int) -> None:
        self._agreed_bytes = nbytes
        self._share_out(nbytes)

    def close(self) -> None:
        self._retry_mode.disarm()
        self._working.cache.on_read = lambda: None
        self._activations.close()
        self._probe.close()

    @contextmanager
    def _passing(self) -> Iterator[None]:
        self._depth += 1
        try:
            with self._retry_mode.suspended() if self._familiar and not self._is_wary else nullcontext():
                yield
            self._measure()
        except torch.OutOfMemoryError as error:
            held_bytes = self._held_bytes()
            if self._rescue() and self._held_bytes() < held_bytes:
                error.args = (f"{error} {describe_shortage(held_bytes)}",)
            raise
        finally:
            self._depth -= 1
            self._retry_mode.resume()

    def _expose(self) -> None:
        spare_bytes, offloads = self._room_bytes() - self._mover.device_bytes, self._allocator.offloads_weights
        # Once the casts are made they count as the program's own, so they need no room a second time.
        self._room_for_casts = not offloads and (self._room_for_casts or spare_bytes > 2 * self._casts_bytes)
        with self._retry_mode.suspended(), self._store.steady:
            self._residency.expose(offloads or self._is_crowded(), self._room_for_casts, self._step_may_wait)

    def _is_crowded(self) -> bool:
        cached_bytes = self._working.limit_bytes if self._allocator.offloads_weights else 0
        return self._demand.nbytes + self._mover.device_bytes + cached_bytes > (1 - _CROWDED) * self._capacity

    def _check_wariness(self) -> bool:
        """Say whether a familiar batch could still run out, because gaps between blocks waste an unknown amount.

        That is so on a crowded card, until a few batches have run beside the present plan without a stall.
        """
        changes, retries = self._allocator.changes, self._reading.retries
        if (changes, retries) != self._proven or not self._familiar:
            self._proven, self._wary_batches = (changes, retries), _WARY_BATCHES + (not self._familiar)
        self._wary_batches -= 1
        return self._wary_batches >= 0 and self._is_crowded()

    def _has_room_in_hook(self) -> bool:
        return not self._depth and 2 * self._probe.read().allocated_bytes < self._capacity

    def _is_worth_telling(self) -> bool:
        return self._told_bytes < 0 or abs(self._told_bytes - self._mover.device_bytes) > _WORTH_A_MOVE * self._capacity

    def _replan(self, promised: Mapping[PlacementGroup, int]) -> None:
        room = self._room_bytes()
        # Less room is normally made before a batch. With accumulation it would come out of the cached weights.
        change = abs(room - self._planned_room) if self._mover.accumulating else room - self._planned_room
        is_worth_it = change > 2 * _WORTH_A_MOVE * self._capacity
        if promised or is_worth_it or self._planned_for != (self._allocator.changes, self._mover.accumulating):
            limits, before = self._allocator.ledger.limits, self._mover.device_bytes
            limits[Tier.DEVICE] = max(limits[Tier.DEVICE], room)  # Something else has left the device since set-up.
            if not self._mover.arrange(room, self._window_bytes, promised):
                self._slack = min(self._slack + _MORE_SLACK, _MOST_SLACK)
            self._took_more |= self._planned_for is not None and self._mover.device_bytes > before
            self._planned_room = room

    def _held_bytes(self) -> int:
        return self._mover.device_bytes + self._working.nbytes

    def _room_bytes(self, with_headroom: bool = True) -> int:
        """Return how much of the device we may hold."""
        headroom = HEADROOM_SHARE * self._demand.transient_bytes + self._slack * self._capacity
        room = self._capacity - self._demand.nbytes - int(headroom) * with_headroom
        return room if self._limit_bytes is None else min(room, self._limit_bytes)

    def _working_bytes(self, promised_bytes: int = 0) -> int:
        """Return what the flat buffers leave. If that is nothing, prefetching is worth half of the headroom."""
        taken, bare_room = self._mover.device_bytes + promised_bytes, self._room_bytes(with_headroom=False)
        if self._activations.is_in_use:  # Then the demand of recent batches is more than the device has.
            bare_room = self._capacity - self._demand.batch_bytes + self._activations.relief_bytes
            bare_room = bare_room if self._limit_bytes is None else min(bare_room, self._limit_bytes)
        least = min(self._window_bytes, (bare_room - taken) // 2)
        return int(min(max(self._room_bytes() - taken, least, 0), self._most_working_bytes))

    def _share_out(self, nbytes: int) -> None:
        self._working.share_out(int(min(nbytes, self._agreed_bytes)))

    def _measure(self) -> None:
        reading, held_bytes = self._probe.read(), self._held_bytes()
        offloaded_bytes = self._activations.host_bytes()
        in_use = reading.allocated_bytes - held_bytes + offloaded_bytes
        if reading.peak_bytes > self._reading.peak_bytes:  # A new record, at some moment since the last reading.
            at_peak = reading.peak_bytes - max(held_bytes, self._held_bytes_then)
            in_use = max(in_use, at_peak + max(offloaded_bytes, self._offloaded_then))
        self._reading, self._held_bytes_then, self._offloaded_then = reading, held_bytes, offloaded_bytes
        self._demand.observe(in_use, by_batch=self._depth > 0)

    def _look(self) -> None:
        if self._store.is_steady or ((self._familiar or not self._depth) and time.monotonic() < self._next_look):
            return
        self._next_look, before = time.monotonic() + _LOOK_EVERY_S, (self._demand.nbytes, self._demand.batch_bytes)
        self._measure()
        if (self._demand.nbytes, self._demand.batch_bytes) != before:
            self._make_room()

    def _make_room(self, tolerance: float = _WORTH_A_MOVE / 2) -> None:
        excess = self._mover.device_bytes + self._window_bytes * self._mover.needs_window - self._room_bytes()
        if excess > tolerance * self._capacity and self._mover.device_bytes and self._may_move():
            with self._retry_mode.suspended(), self._store.steady:
                if self._mover.give_back(excess) and self._took_more:
                    self._took_more = False
                    self._demand.grow_patient()
        if self._may_move():
            slack_bytes = int(self._slack * self._capacity)
            headroom = int(HEADROOM_SHARE * min(self._demand.transient_bytes, self._capacity))
            spares = slack_bytes + self._window_bytes // 4, slack_bytes + self._window_bytes + headroom
            with self._retry_mode.suspended():
                self._activations.adjust(self._familiar, self._capacity, *spares)
        self._share_out(self._working_bytes())

    def _may_move(self) -> bool:
        return not self._store.is_steady and not torch_private.is_recording()

    def _rescue(self) -> bool:
        """Free memory after an operator has run out, and say whether any was freed. Each attempt frees more."""
        self._measure()
        self._capacity, before = self._probe.capacity_bytes(), self._held_bytes()
        self._demand.observe(self._capacity - before + self._offloaded_then, by_batch=self._depth > 0)
        self._make_room(tolerance=0)
        if self._held_bytes() >= before:
            if self._activations.rescue(self._capacity):
                return True
            self._working.release()
            if self._store.world.size == 1 and not self._store.is_steady:
                self._working.accumulators.drain()
        return self._held_bytes() < before
