"""Stores an offloaded chunk's new state during the next backward, instead of while forward waits for its weights.

The update is bound by the host's memory, and a third of its traffic is state that nothing reads before the next
step. So the first pass computes that state but stores only the master. A second pass computes it again, to the same
bits, and stores it. It is a job in the update queue, so whatever reads the state or overwrites the gradient waits.
"""

import time
from collections.abc import Sequence
from functools import partial

from lightning_zero3 import torch_private
from lightning_zero3.gradients.accumulators import Accumulators
from lightning_zero3.optim.routes import Routes
from lightning_zero3.optim.update import Piece, Rate, Update
from lightning_zero3.shards.chunk import Chunk
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage.tiers import Tier

CAUTION = 1.15  # A pass that is late holds up backward, so each is planned to take this much longer than measured.


class LateState:
    def __init__(self, store: ShardStore, accumulators: Accumulators, routes: Routes) -> None:
        self._store, self._accumulators, self._routes = store, accumulators, routes
        self._needed_at: dict[Chunk, float] = {}  # When each gradient buffer was first written since the last step.
        self._passes: dict[int, tuple[Update, tuple[Piece, ...]]] = {}
        self._last_sequence_number: int | None = None
        self.rate = Rate()
        accumulators.listeners.append(self._on_gradient)

    def choose(self) -> list[int]:
        """Return the chunks for which the last step had time, between its first passes and their next gradients."""
        needed_at, self._needed_at, cpu = self._needed_at, {}, self._routes.cpu_rate
        is_busy, self._accumulators.has_added_on_host = self._accumulators.has_added_on_host, False
        # Other jobs, such as a second optimizer's, would have to queue behind ours.
        if is_busy or not cpu.numel or self._store.updates.last_sequence_number != self._last_sequence_number:
            return []
        chosen, busy_until, rate = [], self._routes.finished_at, self.rate if self.rate.numel else cpu
        for chunk, deadline in needed_at.items():
            if (chunk.weight.mirror or chunk.weight).tier is Tier.HOST:
                done_at = busy_until + CAUTION * chunk.layout.shard_numel / rate.per_second
                if done_at <= deadline:
                    chosen.append(chunk.index)
                    busy_until = done_at
        return chosen

    def split(self, update: Update) -> None:
        """Have a chosen chunk's `update` leave its state to a second pass, if it can. Call before it starts."""
        update.leaves_state = (
            bool(update.state)
            and update.is_all_in(Tier.HOST)
            and not any(piece.step.l2 for piece in update.pieces)  # That makes the state depend on the old weight.
            and self._routes.kernels.native(update.chunk.dtype) is not None
        )
        self._passes[update.chunk.index] = update, tuple(update.pieces) if update.leaves_state else ()

    def submit(self, chosen: Sequence[int]) -> None:
        """Queue the second passes. Collective: a rank that has nothing to do for a chunk queues an empty job."""
        passes, self._passes = self._passes, {}
        for update, pieces in (passes[index] for index in chosen if index in passes):
            job = partial(self._store_state, update, pieces)
            self._store.submit(job, update.state, update.chunk.layout.whole, [update.gradient])
        self._last_sequence_number = self._store.updates.last_sequence_number

    def close(self) -> None:
        self._accumulators.listeners.remove(self._on_gradient)
        self._needed_at = {}

    def _on_gradient(self, chunk: Chunk) -> None:
        self._needed_at.setdefault(chunk, time.perf_counter())

    def _store_state(self, update: Update, pieces: Sequence[Piece]) -> None:
        if (kernels := self._routes.kernels.native(update.chunk.dtype)) is None:
            assert not pieces
            return
        with torch_private.profiler_range(f"zero3::update late {update.chunk.name}"):
            for span, buffers, step in pieces:
                with self.rate.timing(span.numel):
                    state = [buffer.memory[span.slice] if buffer else None for buffer in buffers]
                    kernels.update_state(update.gradient.memory[span.slice], state, step)
