"""How the ranks agree on what to do together, on a gloo group of our own.

Note [Meetings]
Whatever all ranks must do together starts with `meet`: one fixed-size exchange in which each rank says what it is
about to do. Ranks that have drifted apart get an error that names both sides, instead of mixing up two collectives.

A rank that needs the others' shards comes to the next meeting with a `Request` instead. Whatever they came for, they
serve it and then meet again, so ranks may read different weights. A rank that is stuck elsewhere, in a collective of
the user's for instance, has a deputy: a thread that attends for it when a waiting reader rings.
"""

import pickle
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.partition.watch import LOCKSTEP, Watch, has_ended

T = TypeVar("T")

_HEADER_BYTES = 1024  # Most messages fit, and then a meeting is one collective.
_DEPUTY = "a deputy's errand"
_RING_AFTER_S, _LOOK_EVERY_S = 0.005, 0.1  # A deputy looks more often while it is needed.
# How long a deputy leaves its rank to come by itself. Once it has stood in, the ranks' reads are out of step, and slow.
_PATIENCE_S = 1.0


class Server(Protocol):
    def serve(self, detail: Any, unanimous: bool) -> Any:
        """Runs on every rank at once. Unless all made this request, it may run on a deputy and must avoid NCCL."""


class Request(NamedTuple):
    server: int | None  # The number from `enlist`. None asks for nothing, and only keeps the ranks in step.
    detail: Hashable = None


class Meetings:
    def __init__(self, rank: int, size: int, group: Any, watch: Watch) -> None:
        self.rank, self.size, self.watch, self._group = rank, size, watch, group
        self.bell_key = ""  # In the rendezvous store: the number of the last meeting that someone rang for.
        self.servers: weakref.WeakValueDictionary[int, Server] = weakref.WeakValueDictionary()
        self._server_numbers = count()
        self.attending = threading.RLock()  # Held from a meeting to the end of the transfers that go with it.
        self._meetings = 0
        self._rung: tuple[int, float] = 0, 0.0  # The meeting last rung for, and when the deputy first heard it.
        self._away = False  # Whether this rank missed the last meeting, or is known to be waiting elsewhere.
        self._dismissal: threading.Event | None = None

    def meet(self, what: str, value: T = None) -> list[T]:  # type: ignore[assignment]
        """Wait until every rank has come to `what`, and return each one's `value`. See Note [Meetings]."""
        if self.size == 1:
            return [value]
        with self.attending:
            while True:
                whats, values = self._tell_all(what, value)
                if not any(isinstance(theirs, Request) for theirs in values):
                    break
                self._serve(whats, values)
        for rank, theirs in enumerate(whats):
            if theirs != what:
                error = RuntimeError(f"Rank {self.rank} came to {what}, but rank {rank} to {theirs}. {LOCKSTEP}")
                self.watch.post_failure(error)  # Inside a callback's `on_exception`, nobody else would.
                raise error
        return list(values)

    def enlist(self, server: Server) -> int:
        """The number by which requests name `server`. Every rank must enlist its servers in the same order."""
        self.servers[number := next(self._server_numbers)] = server
        return number

    def ask(self, what: str, request: Request, ring: bool = False) -> Any:
        """Have `request` served, and return this rank's result. With `ring`, deputies may stand in for the others."""
        with self.attending:
            told = self._tell_all(what, request, ring) if self.size > 1 else ([what], [request])
            return self._serve(*told).get(request)

    def broadcast(self, tensor: Tensor, what: str, source: int = 0) -> None:
        """Give a host tensor the values that it has on rank `source`. Only while `attending`."""
        if self.size > 1:
            self.watch.finish(dist.broadcast(tensor.view(torch.uint8), source, self._group, async_op=True), what)

    def scatter(self, whole: Tensor, what: str) -> Tensor:
        """This rank's even share of rank 0's host tensor. Only while `attending`."""
        if self.size == 1:
            return whole
        shards = list(whole.view(torch.uint8).chunk(self.size))
        own = torch.empty_like(shards[0])
        self.watch.finish(dist.scatter(own, shards if self.rank == 0 else None, 0, self._group, async_op=True), what)
        return own.view(whole.dtype)

    def gather(self, shard: Tensor, what: str, if_slow: Callable[[], object] | None = None) -> Tensor:
        """Every rank's host tensor, end to end. Only while `attending`."""
        if self.size == 1:
            return shard
        whole = shard.new_empty(self.size * len(shard))
        parts = list(whole.view(torch.uint8).chunk(self.size))
        work = dist.all_gather(parts, shard.view(torch.uint8), self._group, async_op=True)
        if if_slow is not None and not has_ended(work, _RING_AFTER_S):
            if_slow()
        self.watch.finish(work, what)
        return whole

    @property
    def has_deputy(self) -> bool:
        return self._dismissal is not None

    def appoint_deputy(self, prepare_thread: Callable[[], None]) -> None:
        """It stays until it is dismissed, or nothing refers to the team any more."""
        if self._dismissal is None:
            dismissal = self._dismissal = threading.Event()
            arguments = weakref.ref(self), dismissal, prepare_thread
            thread = threading.Thread(target=Meetings._deputize, args=arguments, name="zero3-deputy", daemon=True)
            thread.start()
            weakref.finalize(self, _dismiss, thread, dismissal)  # At exit too: a daemon must not die inside C++.

    def step_away(self) -> None:
        """Call before a wait that a reader may be holding up, so that the deputy stands in at once."""
        self._away = True

    def dismiss_deputy(self) -> None:
        if self._dismissal is not None:
            self._dismissal.set()
            self._dismissal = None

    @staticmethod
    def _deputize(reference: "weakref.ref[Meetings]", dismissal: threading.Event, prepare: Callable[[], None]) -> None:
        prepare()
        pause_s = _LOOK_EVERY_S
        with suppress(RuntimeError, TimeoutError, ValueError):  # The run has failed, and the main threads will say why.
            while not dismissal.wait(pause_s) and (meetings := reference()) is not None:
                pause_s = _RING_AFTER_S if meetings._answer_bell() else min(_LOOK_EVERY_S, 1.1 * pause_s)
                del meetings

    def _answer_bell(self) -> bool:
        store = torch_private.rendezvous_store()
        if not store.check([self.bell_key]):
            return False
        wanted = int(store.get(self.bell_key))
        if wanted != self._rung[0]:
            self._rung = wanted, time.monotonic()
        if not (self._away or time.monotonic() - self._rung[1] > _PATIENCE_S) or not self.attending.acquire(False):
            return False
        try:
            if due := wanted > self._meetings:
                with torch.no_grad():
                    self._serve(*self._tell_all(_DEPUTY, None))
            return due
        finally:
            self.attending.release()

    def _serve(self, whats: Sequence[str], values: Sequence[Any]) -> dict[Request, Any]:
        results = {}
        for rank, (what, request) in enumerate(zip(whats, values, strict=True)):
            if isinstance(request, Request) and request.server is not None and request not in results:
                if (server := self.servers.get(request.server)) is None:
                    raise RuntimeError(
                        f"Rank {rank} came to {what}, but rank {self.rank} no longer has its part of that tensor. "
                        "Keep it on every rank, or keep a `.clone()`."
                    )
                unanimous = all(isinstance(theirs, Request) and theirs == request for theirs in values)
                results[request] = server.serve(request.detail, unanimous)
        return results

    def _tell_all(self, what: str, value: object, ring: bool = False) -> tuple[Sequence[str], Sequence[Any]]:
        self._meetings += 1
        if self.watch.board:
            self.watch.board.count_meeting()
        message = pickle.dumps((what, value))
        message = len(message).to_bytes(8, "little") + message
        messages = self._exchange(message, _HEADER_BYTES, what, self._ring if ring else None)
        if (longest := 8 + max(int.from_bytes(theirs[:8], "little") for theirs in messages)) > _HEADER_BYTES:
            messages = self._exchange(message, longest, what, None)
        whats, values = zip(*(pickle.loads(theirs[8:]) for theirs in messages), strict=True)
        self._away = what == _DEPUTY
        return whats, values

    def _exchange(self, message: bytes, nbytes: int, what: str, if_slow: Callable[[], None] | None) -> list[bytes]:
        own = torch.frombuffer(bytearray(message[:nbytes].ljust(nbytes, b"\0")), dtype=torch.uint8)
        return [theirs.tobytes() for theirs in self.gather(own, what, if_slow).view(self.size, -1).numpy()]

    def _ring(self) -> None:
        torch_private.rendezvous_store().set(self.bell_key, str(self._meetings))


def _dismiss(thread: threading.Thread, dismissal: threading.Event) -> None:
    dismissal.set()
    if thread is not threading.current_thread():
        thread.join(_PATIENCE_S)
