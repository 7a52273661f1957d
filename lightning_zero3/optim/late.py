"""Stores an offloaded chunk's new state during the next backward, instead of while forward waits for its weights.

The update is bound by the host's memory, and a third of its traffic is state that nothing reads before the next
step. So the first pass computes that state but stores only the master. A second pass computes it again, to the same
bits, and stores it. It is a job in the update queue, so whatever reads the state or overwrites the gradient waits.

Where a step has many batches, the second pass has time to spare. It then runs on fewer threads, since a full team
saturates the host's memory, and the first batch is launched that much slower.
"""

import time
from collections.abc import Mapping, Sequence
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
        self.rate, self._unhurried_rate, self._is_unhurried = Rate(), Rate(), False
        accumulators.listeners.append(self._on_gradient)

    def choose(self) -> list[int]:
        """Return the chunks for which the last step had time, between its first passes and their next gradients."""
        needed_at, self._needed_at, cpu = self._needed_at, {}, self._routes.cpu_rate
        is_busy, self._accumulators.has_added_on_host = self._accumulators.has_added_on_host, False
        # Other jobs, such as a second optimizer's, would have to queue behind ours.
        if is_busy or not cpu.numel or self._store.updates.last_sequence_number != self._last_sequence_number:
            return []
        due = {chunk: at for chunk, at in needed_at.items() if (chunk.weight.mirror or chunk.weight).tier is Tier.HOST}
        fast = (self.rate if self.rate.numel else cpu).per_second
        slow = self._unhurried_rate.per_second or fast / 2
        self._is_unhurried = self._routes.kernels.unhurried is not None and self._in_time(due, slow) == list(due)
        return [chunk.index for chunk in (due if self._is_unhurried else self._in_time(due, fast))]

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
            job = partial(self._store_state, update, pieces, self._is_unhurried)
            self._store.submit(job, update.state, update.chunk.layout.whole, [update.gradient])
        self._last_sequence_number = self._store.updates.last_sequence_number

    def close(self) -> None:
        self._accumulators.listeners.remove(self._on_gradient)
        self._needed_at = {}

    def _in_time(self, deadlines: Mapping[Chunk, float], per_second: float) -> list[Chunk]:
        chosen, busy_until = [], self._routes.finished_at
        for chunk, deadline in deadlines.items():
            if (done_at := busy_until + CAUTION * chunk.layout.shard_numel / per_second) <= deadline:
                chosen.append(chunk)
                busy_until = done_at
        return chosen

    def _on_gradient(self, chunk: Chunk) -> None:
        self._needed_at.setdefault(chunk, time.perf_counter())

    def _store_state(self, update: Update, pieces: Sequence[Piece], is_unhurried: bool) -> None:
        if (kernels := self._routes.kernels.native(update.chunk.dtype)) is None:
            assert not pieces
            return
        rate = self.rate
        if is_unhurried and self._routes.kernels.unhurried is not None:
            kernels, rate = self._routes.kernels.unhurried, self._unhurried_rate
        with torch_private.profiler_range(f"zero3::update late {update.chunk.name}"):
            for span, buffers, step in pieces:
                with rate.timing(span.numel):
                    state = [buffer.memory[span.slice] if buffer else None for buffer in buffers]
                    kernels.update_state(update.gradient.memory[span.slice], state, step)
