"""Uses backward's time: updates an offloaded chunk on the CPU as soon as its gradient seems final.

That is a guess. Clipping may yet fire, a hook may edit a weight, and a gradient may come again. So the result goes
to spare memory, and the step takes it only if it is the very update that the step would have made. A wrong guess
costs time that the CPU had no other use for, and nothing is ever undone.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.optim.update import CPU_TURN_NUMEL, Rate, Update
from lightning_zero3.partition.chunk import Chunk
from lightning_zero3.partition.partitioner import Partitioner
from lightning_zero3.partition.plane import HOST, Plane
from lightning_zero3.storage.tiers import Tier
from lightning_zero3.storage.worker import Worker

Factors = tuple[float, float]  # A gradient's pending scale and bound.

_STEPS_REMEMBERED, _STEPS_TO_KEEP_SPARES = 4, 20
_FIRST_RATE_SHARE = 0.6  # Of an update in place: memory that is only written is read all the same.
_POLL_S = 1e-3


@dataclass(eq=False)
class _Attempt:
    update: Update
    basis: dict[Plane, tuple[Tensor, int]]  # Each plane's shard and ticket. Any move or write changes one of them.
    results: dict[Plane, Tensor]
    is_wanted: bool = True
    is_done: bool = False

    def equals(self, update: Update) -> bool:
        return (
            update.pieces == self.update.pieces
            and update.planes == list(self.basis)
            and all(plane.shard is shard and plane.ticket == ticket for plane, (shard, ticket) in self.basis.items())
            and all(plane.spare and plane.spare.memory is result for plane, result in self.results.items())
        )


class EarlyUpdates:
    def __init__(
        self, partitioner: Partitioner, foresee: Callable[[Chunk, Factors], Update | None], in_place: Rate
    ) -> None:
        """`foresee` gives the update that a step would now make, if that covers the whole chunk."""
        self._partitioner, self._store, self._foresee = partitioner, partitioner.store, foresee
        self._worker = Worker("early", HOST, partitioner.placement.cpus)
        self._rate, self._in_place = Rate(), in_place
        self._last_job: Future[None] | None = None
        self._attempts: dict[Chunk, _Attempt] = {}
        self._arrivals: Counter[Chunk] = Counter()  # Of gradients, since the last step.
        self._arrived_at: dict[Chunk, float] = {}
        self._expected: Counter[Chunk] = Counter()
        self._history: deque[Factors] = deque(maxlen=_STEPS_REMEMBERED)
        self._guess: Factors | None = None
        self._stopped_at, self._steps_without_guess = 0.0, 0
        partitioner.accumulators.listeners.append(self._on_gradient)

    def expected_seconds(self, chunk: Chunk) -> float:
        """Zero unless the chunk is expected to be updated early."""
        return self._seconds_for(chunk) if self._guess is not None and chunk.weight.spare is not None else 0.0

    def stop(self) -> None:
        """Give up what has not been finished. It blocks for at most one turn of the kernel."""
        self._stopped_at = time.perf_counter()
        for attempt in self._attempts.values():
            attempt.is_wanted = False
        if self._last_job is not None:
            self._store.team.watch.result(self._last_job, "the early updates to stop")

    def take(self, update: Update) -> bool:
        """Make the step's `update` from a finished attempt, if there is an equal one. Collective if so."""
        attempt = self._attempts.pop(update.chunk, None)
        if attempt is None or not attempt.is_done or not attempt.equals(update):
            return False
        self._store.adopt_spares(update.written)
        return True

    def end_step(self, chunks: Sequence[Chunk], factors: Factors, spare_bytes: int) -> None:
        """Expect the next step to be as this one, if its `factors` have recurred. Clipping by norm never recurs."""
        self._guess = factors if factors in self._history else None
        self._history.append(factors)
        self._steps_without_guess = 0 if self._guess else self._steps_without_guess + 1
        if self._steps_without_guess == _STEPS_TO_KEEP_SPARES:
            self._store.drop_spares()
        if self._guess is not None and self._arrived_at:
            self._provide_spares(chunks, spare_bytes)
        self._expected, self._arrivals, self._arrived_at, self._attempts = self._arrivals, Counter(), {}, {}

    def close(self) -> None:
        self._partitioner.accumulators.listeners.remove(self._on_gradient)
        for attempt in self._attempts.values():
            attempt.is_wanted = False
        self._attempts = {}
        self._store.drop_spares()
        self._worker.close(wait=self._last_job is None or self._last_job.done())

    def _provide_spares(self, chunks: Sequence[Chunk], spare_bytes: int) -> None:
        """For as many chunks as there was time for, between their gradients and this step."""
        assert self._guess is not None
        busy_until = 0.0
        for chunk in sorted(self._arrived_at.keys() & chunks, key=self._arrived_at.__getitem__):
            if chunk.weight.tier is not Tier.HOST or spare_bytes <= 0:
                continue
            busy_until = max(busy_until, self._arrived_at[chunk]) + self._seconds_for(chunk)
            if busy_until > self._stopped_at:
                return
            if chunk.weight.spare is None and (update := self._possible_update(chunk, self._guess)):
                if (spare_bytes := spare_bytes - sum(plane.shard.nbytes for plane in update.written)) < 0:
                    return
                for plane in update.written:
                    self._store.give_spare(plane, self)

    def _seconds_for(self, chunk: Chunk) -> float:
        return chunk.layout.shard_numel / (self._rate.per_second or _FIRST_RATE_SHARE * self._in_place.per_second)

    def _possible_update(self, chunk: Chunk, factors: Factors) -> Update | None:
        update = self._foresee(chunk, factors)
        on_host = update is not None and update.is_all_in(Tier.HOST)
        return update if on_host and self._partitioner.kernels.native(chunk.dtype) else None

    def _on_gradient(self, chunk: Chunk) -> None:
        self._arrivals[chunk] += 1
        self._arrived_at[chunk] = time.perf_counter()
        if (outdated := self._attempts.pop(chunk, None)) is not None:
            outdated.is_wanted = False
        if self._guess is None or chunk.weight.spare is None or self._arrivals[chunk] != self._expected[chunk]:
            return
        if (update := self._possible_update(chunk, self._guess)) is None:
            return
        planes = update.planes
        results = {plane: plane.spare.memory for plane in update.written if plane.spare and plane.spare.owner is self}
        if len(results) == len(update.written) and all(self._store.pipeline.reached(p.ticket) for p in planes):
            attempt = self._attempts[chunk] = _Attempt(update, {p: (p.memory, p.ticket) for p in planes}, results)
            self._last_job = self._worker.submit(partial(self._run, attempt, self._partitioner.accumulators.mark()))

    def _run(self, attempt: _Attempt, arrival: Callable[[], object]) -> None:
        update, kernels = attempt.update, self._partitioner.kernels.native(attempt.update.chunk.dtype)
        arrival()
        with torch_private.profiler_range(f"zero3::update early {update.chunk.name}"):
            for piece in update.pieces:
                planes = update.planes_of(piece)
                for turn in piece.span.tiles(CPU_TURN_NUMEL):
                    while attempt.is_wanted and not self._store.pipeline.is_idle:  # Backward waits for those jobs.
                        time.sleep(_POLL_S)
                    if not attempt.is_wanted or kernels is None:
                        return
                    gradient, *old = (attempt.basis[plane][0][turn.slice] for plane in planes)
                    master, state = update.arrange(piece, old)
                    into = update.arrange(piece, [attempt.results[plane][turn.slice] for plane in planes[1:]])
                    with self._rate.timing(turn.numel):
                        kernels.update(master, gradient, state, piece.step, into)
        attempt.is_done = True
