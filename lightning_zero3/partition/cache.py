"""The device cache: copies of recently used and soon needed weight planes.

A fetch is always on demand. The order seen in the last pass of the same kind only decides what is prefetched, so a
wrong guess costs time and nothing else. A copy is never refilled: what was read from it stays valid.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto

from torch import Tensor

from lightning_zero3.partition.layout import Span
from lightning_zero3.partition.plane import Plane
from lightning_zero3.partition.store import Store
from lightning_zero3.storage.streams import Transfer

# 6 ms of copying at 40 GB/s: enough to keep the link busy through an operator that reads no weight.
_PREFETCH_BYTES = 256 << 20
_PREFETCH_PLANES = 16


class Pass(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    EVALUATION = auto()


class DeviceCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._copies: OrderedDict[Plane, Transfer] = OrderedDict()  # Least recently used first.
        self._orders: dict[Pass, list[Plane]] = {kind: [] for kind in Pass}
        self._expected: list[Plane] = []
        self._positions: dict[Plane, int] = {}
        self._seen: dict[Plane, None] = {}
        self._last: Plane | None = None
        self.limit_bytes = 0
        self.nbytes = 0
        self.hits = self.misses = 0  # Whether a chunk that has to be fetched was here, or on its way, at its turn.
        self.on_read: Callable[[], None] = lambda: None
        store.on_change = self.drop

    def expect(self, planes: list[Plane]) -> None:
        """Until a pass shows better, guess that new planes are used in this order, and in reverse by backward."""
        for kind, order in self._orders.items():
            order.extend(reversed(planes) if kind is Pass.BACKWARD else planes)

    def order(self, kind: Pass) -> list[Plane]:
        return self._orders[kind]

    @contextmanager
    def following(self, kind: Pass) -> Iterator[None]:
        """Prefetch for a pass, and learn its order. Passes nest: manual optimization runs backward within forward."""
        outer = self._expected, self._positions, self._seen
        self._expected, self._seen, self._last = self._orders[kind], {}, None
        self._positions = {plane: position for position, plane in enumerate(self._expected)}
        try:
            yield
            self._orders[kind] = list(self._seen) or self._expected
        finally:
            self._expected, self._positions, self._seen = outer

    def read(self, plane: Plane, span: Span) -> Tensor:
        """`span` of a plane, on the device. It must not be written."""
        self._seen[plane] = None
        self.on_read()
        if plane is not self._last and not plane.is_resident:
            self.hits, self.misses = self.hits + (plane in self._copies), self.misses + (plane not in self._copies)
        if plane.is_resident or plane.nbytes > self.limit_bytes:
            values = plane.fetch(span, self._store.device).wait()
        else:
            values = self._bring(plane).wait()[span.slice]
        if plane is not self._last:
            self._last = plane
            self._prefetch_after(plane)
        return values

    def drop(self, plane: Plane) -> None:
        if self._copies.pop(plane, None) is not None:
            self.nbytes -= plane.nbytes

    def shrink(self, nbytes: int) -> None:
        while self._copies and self.nbytes > nbytes:
            self.drop(next(iter(self._copies)))

    def forget(self, planes: Iterable[Plane]) -> None:
        """Hold no reference to planes that nothing will read again."""
        gone = set(planes)
        for plane in gone:
            self.drop(plane)
        self._orders = {kind: [plane for plane in order if plane not in gone] for kind, order in self._orders.items()}
        self._seen, self._last = {}, None

    def _bring(self, plane: Plane) -> Transfer:
        if plane in self._copies:
            self._copies.move_to_end(plane)
        else:
            self.shrink(self.limit_bytes - plane.nbytes)
            self._copies[plane] = plane.fetch(plane.layout.whole, self._store.device)
            self.nbytes += plane.nbytes
        return self._copies[plane]

    def _prefetch_after(self, current: Plane) -> None:
        if current not in self._positions or not self._store.offloads_weights:
            return
        # Half of the cache stays for what was used last: recomputation comes back to it.
        room, window_bytes, missing = (self.limit_bytes - current.nbytes) // 2, 0, []
        first = self._positions[current] + 1
        for plane in self._expected[first : first + _PREFETCH_PLANES]:
            if plane.is_resident:
                continue
            if window_bytes >= _PREFETCH_BYTES or (window_bytes := window_bytes + plane.nbytes) > room:
                break
            if plane in self._copies:
                self._copies.move_to_end(plane)
            else:
                missing.append(plane)
        for plane in missing:
            # A gather is cheapest when all ranks ask for it at once, so it waits rather than depend on timing.
            if plane.whole is not None and not self._store.pipeline.reached(plane.ticket):
                return
            self._bring(plane)
