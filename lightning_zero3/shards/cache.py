"""The device cache: copies of recently used and soon needed weight buffers.

A fetch is always on demand. The order seen in the last pass of the same kind only decides what is prefetched, so a
wrong guess costs time and nothing else. A copy is never refilled: what was read from it stays valid.

Weights that are gathered come a window at a time, because the ranks must meet before each request. A model that fits
is one window.
"""

import threading
from bisect import bisect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from itertools import accumulate

from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage.streams import Transfer
from lightning_zero3.storage.tiers import Role, Tier
from lightning_zero3.tensor.layout import Span

# 6 ms of copying at 40 GB/s: enough to keep the link busy through an operator that reads no weight.
_PREFETCH_BYTES = 256 << 20
_PREFETCH_BUFFERS = 16


class Pass(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    EVALUATION = auto()


class DeviceCache:
    def __init__(self, store: ShardStore) -> None:
        self._store = store
        self._copies: OrderedDict[FlatBuffer, Transfer] = OrderedDict()  # Least recently used first.
        self._orders: dict[Pass, list[FlatBuffer]] = {kind: [] for kind in Pass}
        self._expected: list[FlatBuffer] = []
        self._positions: dict[FlatBuffer, int] = {}
        self._seen: dict[FlatBuffer, None] = {}
        self._last: FlatBuffer | None = None
        self._next_window = 0  # The position at which the next window is gathered.
        self._thread = threading.get_ident()  # The one that runs the passes.
        self.limit_bytes = 0
        self.nbytes = 0
        self.updates_lag = store.allocator.tiers[Role.STATE] is not Tier.DEVICE  # On any rank, behind the next forward.
        self.hits = self.misses = 0  # Whether a chunk that has to be fetched was here, or on its way, at its turn.
        self.on_read: Callable[[], None] = lambda: None
        store.on_change = self.drop

    def expect(self, buffers: list[FlatBuffer]) -> None:
        """Until a pass shows better, guess that new buffers are used in this order, and in reverse by backward."""
        for kind, order in self._orders.items():
            order.extend(reversed(buffers) if kind is Pass.BACKWARD else buffers)

    def order(self, kind: Pass) -> list[FlatBuffer]:
        return self._orders[kind]

    @contextmanager
    def following(self, kind: Pass) -> Iterator[None]:
        """Prefetch for a pass, and learn its order. Passes nest: manual optimization runs backward within forward."""
        outer, self._thread = (self._expected, self._positions, self._seen), threading.get_ident()
        self._expected, self._seen, self._last, self._next_window = self._orders[kind], {}, None, 0
        self._positions = {buffer: position for position, buffer in enumerate(self._expected)}
        try:
            yield
            self._orders[kind] = _merged(self._expected, self._seen) if self._seen else self._expected
        finally:
            self._expected, self._positions, self._seen = outer

    def read(self, buffer: FlatBuffer, span: Span) -> Tensor:
        """Return `span` of a buffer, on the device. It must not be written."""
        if threading.get_ident() != self._thread and not torch_private.in_backward():
            self._store.has_other_readers = True
            # It may read in the middle of an update, as it would under DDP, so what it gets must not be kept.
            return self._store.reader.fetch(buffer, span, self._store.device).wait()
        self._seen[buffer] = None
        self.on_read()
        if buffer is not self._last and not buffer.is_resident:
            self.hits, self.misses = self.hits + (buffer in self._copies), self.misses + (buffer not in self._copies)
        if buffer.is_resident or buffer.nbytes > self.limit_bytes:
            values = self._store.reader.fetch(buffer, span, self._store.device).wait()
        elif buffer.whole is None:
            self._last = buffer
            return self._gather(buffer).wait()[span.slice]
        else:
            values = self._bring(buffer).wait()[span.slice]
        if buffer is not self._last:
            self._last = buffer
            self._prefetch_after(buffer)
        return values

    def fingerprint(self) -> int:
        """Equal on ranks that hold the same copies, and will evict them in the same order."""
        return hash(tuple(buffer.number for buffer in self._copies))

    def drop(self, buffer: FlatBuffer) -> None:
        if self._copies.pop(buffer, None) is not None:
            self.nbytes -= buffer.nbytes

    def shrink(self, nbytes: int) -> None:
        while self._copies and self.nbytes > nbytes:
            self.drop(next(iter(self._copies)))

    def forget(self, buffers: Iterable[FlatBuffer]) -> None:
        """Hold no reference to buffers that nothing will read again."""
        gone = set(buffers)
        for buffer in gone:
            self.drop(buffer)
        self._orders = {
            kind: [buffer for buffer in order if buffer not in gone] for kind, order in self._orders.items()
        }
        self._seen, self._last = {}, None

    def _bring(self, buffer: FlatBuffer) -> Transfer:
        if buffer in self._copies:
            self._copies.move_to_end(buffer)
        else:
            self.shrink(self.limit_bytes - buffer.nbytes)
            self._copies[buffer] = self._store.reader.fetch(buffer, buffer.layout.whole, self._store.device)
            self.nbytes += buffer.nbytes
        return self._copies[buffer]

    def _gather(self, current: FlatBuffer) -> Transfer:
        """Return a buffer's copy. What is asked for never depends on timing, so like ranks ask for the same."""
        position, window = self._positions.get(current), [current]
        if position is not None and (current not in self._copies or position >= self._next_window):
            window += self._window_after(position)
            is_last = position + len(window) == len(self._expected)
            self._next_window = position + (len(window) if is_last else max(1, len(window) // 2))
        copies = {buffer: self._bring(buffer) for buffer in window if buffer in self._copies}
        if missing := [buffer for buffer in window if buffer not in copies]:
            nbytes = sum(buffer.nbytes for buffer in missing)
            self.shrink(self.limit_bytes - nbytes)
            gathered = dict(zip(missing, self._store.reader.gather(missing), strict=True))
            self._copies.update(gathered)
            self.nbytes += nbytes
            copies |= gathered
        return copies[current]

    def _window_after(self, position: int) -> list[FlatBuffer]:
        upcoming, room = self._expected[position + 1 :], (self.limit_bytes - self._expected[position].nbytes) // 2
        if self.updates_lag and self._expected is not self._orders[Pass.BACKWARD]:  # A request awaits its updates.
            room = min(room, _PREFETCH_BYTES)
        elif sum(buffer.nbytes for buffer in self._expected) <= self.limit_bytes:
            return upcoming
        return upcoming[: bisect(list(accumulate(buffer.nbytes for buffer in upcoming)), room)]

    def _prefetch_after(self, current: FlatBuffer) -> None:
        allocator = self._store.allocator
        has_all = self.nbytes >= allocator.offloaded_weight_bytes
        if has_all or allocator.gathers_weights or current not in self._positions:
            return
        # Half of the cache stays for what was used last: recomputation comes back to it.
        room, window_bytes, missing = (self.limit_bytes - current.nbytes) // 2, 0, []
        first = self._positions[current] + 1
        for buffer in self._expected[first : first + _PREFETCH_BUFFERS]:
            if buffer.is_resident:
                continue
            if window_bytes >= _PREFETCH_BYTES or (window_bytes := window_bytes + buffer.nbytes) > room:
                break
            if buffer in self._copies:
                self._copies.move_to_end(buffer)
            else:
                missing.append(buffer)
        for buffer in missing:
            if not self._store.updates.reached(buffer.sequence_number):
                return
            self._bring(buffer)


def _merged(expected: list[FlatBuffer], seen: Iterable[FlatBuffer]) -> list[FlatBuffer]:
    """Return the order that was seen. Exposed buffers are read unseen, so they keep their places."""
    others = (buffer for buffer in seen if not buffer.is_exposed)
    kept = [buffer if buffer.is_exposed else next(others, None) for buffer in expected]
    return [*filter(None, kept), *others]
