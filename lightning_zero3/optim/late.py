"""Uses backward's time: stores an offloaded chunk's new state then, instead of while forward waits for its weights.

The update is bound by the host's memory, and a third of its traffic is state that nothing reads before the next
step. So the first pass computes that state but stores only the master. A second pass computes it again, to the same
bits, and stores it. Like any job it has a ticket, so whatever reads the state or overwrites the gradient waits for it.
Unlike an early update this is no guess, and works when clipping fires.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

from lightning_zero3 import torch_private
from lightning_zero3.optim.update import Piece, Rate, Update
from lightning_zero3.partition.chunk import Chunk
from lightning_zero3.partition.partitioner import Partitioner
from lightning_zero3.storage.tiers import Tier

CAUTION = 1.15  # A pass that is late holds up backward, so each is planned to take this much longer than measured.


class LateState:
    def __init__(self, partitioner: Partitioner) -> None:
        self._partitioner, self._store = partitioner, partitioner.store
        self._needed_at: dict[Chunk, float] = {}  # When each gradient plane was first written since the last step.
        self._passes: dict[int, tuple[Update, tuple[Piece, ...]]] = {}
        self._last_ticket: int | None = None
        self.rate = Rate()
        partitioner.accumulators.listeners.append(self._on_gradient)

    def choose(self, idle_from: float, cpu: Rate, early_seconds: Callable[[Chunk], float]) -> list[int]:
        """The chunks for which the last step had time, between its first passes and their next gradients."""
        needed_at, self._needed_at = self._needed_at, {}
        # Other jobs, such as a second optimizer's, would have to queue behind ours.
        if not cpu.numel or self._store.pipeline.last_ticket != self._last_ticket:
            return []
        chosen, busy_until, rate = [], idle_from, self.rate if self.rate.numel else cpu
        for chunk, deadline in needed_at.items():
            if seconds := early_seconds(chunk):  # That saves more, so it keeps its time.
                busy_until += seconds
            elif chunk.weight.tier is Tier.HOST:
                done_at = busy_until + CAUTION * chunk.layout.shard_numel / rate.per_second
                if done_at <= deadline:
                    chosen.append(chunk.index)
                    busy_until = done_at
        return chosen

    def split(self, update: Update, is_pending: bool) -> None:
        """Have a chosen chunk's `update` leave its state to a second pass, if it can. Call before it starts."""
        update.leaves_state = (
            is_pending
            and bool(update.state)
            and update.is_all_in(Tier.HOST)
            and not any(piece.step.l2 for piece in update.pieces)  # That makes the state depend on the old weight.
            and self._partitioner.kernels.native(update.chunk.dtype) is not None
        )
        self._passes[update.chunk.index] = update, tuple(update.pieces) if update.leaves_state else ()

    def submit(self, chosen: Sequence[int]) -> None:
        """Queue the second passes. Collective: a rank that has nothing to do for a chunk still takes its ticket."""
        passes, self._passes = self._passes, {}
        for update, pieces in (passes[index] for index in chosen if index in passes):
            job = partial(self._store_state, update, pieces)
            self._store.submit(job, update.state, update.chunk.layout.whole, [update.gradient])
        self._last_ticket = self._store.pipeline.last_ticket

    def close(self) -> None:
        self._partitioner.accumulators.listeners.remove(self._on_gradient)
        self._needed_at = {}

    def _on_gradient(self, chunk: Chunk) -> None:
        self._needed_at.setdefault(chunk, time.perf_counter())

    def _store_state(self, update: Update, pieces: Sequence[Piece]) -> None:
        if (kernels := self._partitioner.kernels.native(update.chunk.dtype)) is None:
            assert not pieces
            return
        with torch_private.profiler_range(f"zero3::update late {update.chunk.name}"):
            for span, planes, step in pieces:
                with self.rate.timing(span.numel):
                    state = [plane.memory[span.slice] if plane else None for plane in planes]
                    kernels.update_state(update.gradient.memory[span.slice], state, step)
