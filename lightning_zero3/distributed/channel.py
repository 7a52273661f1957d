"""The control channel: small messages between the ranks, on a gloo group of our own.

Note [Exchanges]
Whatever all ranks must do together starts with `exchange`: one fixed-size all-gather in which each rank says what it
is about to do. Ranks that have drifted apart get an error that names both sides, instead of mixing up two collectives.

A rank that needs the others' shards sends a `Request` in its next exchange. The others serve it and then repeat their
own message, so ranks may read different weights. A rank that is blocked elsewhere, in a collective of the user's for
instance, cannot answer. Its read server, a thread, answers for it when the waiting reader wakes it.
An `offer` works the same way, and so finds out whether the others have come to the same point.

Each Trainer has a channel, and a process's channels share their group. So a request for one Trainer's tensor can meet
another Trainer's exchange, which passes it to the handler that it names.
"""

import json
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero3.distributed.launches import Launches, Position, are_in_step
from lightning_zero3.distributed.watchdog import LOCKSTEP, Watchdog, has_ended
from lightning_zero3.torch_private import collectives

T = TypeVar("T")
Address = tuple[str, int]  # The name of a channel, and the number of a handler in it.

# An exchange is one collective if each message fits its header. A request for 70 chunks takes 3.5 kB.
_LEAST_HEADER_BYTES, _MOST_HEADER_BYTES, _ALL_HEADERS_BYTES = 1 << 10, 8 << 10, 64 << 10
_READ_SERVER = "the serving of another rank's read"
_WAKE_AFTER_S, _POLL_EVERY_S = 0.005, 0.1  # The read server polls more often while it is needed.
# How long the read server leaves its rank to answer by itself, unless that has launched a collective which the reader
# has not. After it has answered, the ranks' reads are out of step.
_PATIENCE_S = 1.0


class Handler(Protocol):
    def serve(self, askers: Mapping[Any, Sequence[int]], in_step: bool) -> Mapping[Any, Any]:
        """Serve some details, on all ranks at once. Use NCCL only if `in_step`: see Note [Launch order]."""


class Request(NamedTuple):
    handler: Address | None  # From `register`. None asks for nothing, and only keeps the ranks in step.
    details: tuple[Hashable, ...]  # Each is served once, for all the ranks that ask for it.


class _Offer(Request):
    """To the other ranks, a request for nothing."""


class _Messages(NamedTuple):
    """Of all ranks, in one exchange."""

    whats: Sequence[str]
    values: Sequence[Any]
    positions: Sequence[Position | None]


@dataclass
class _Shared:
    """What the channels on one group have in common."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    handlers: weakref.WeakValueDictionary[Address, Handler] = field(default_factory=weakref.WeakValueDictionary)


_shared_by_group: weakref.WeakKeyDictionary[Any, _Shared] = weakref.WeakKeyDictionary()


class ControlChannel:
    def __init__(self, rank: int, size: int, group: Any, watchdog: Watchdog) -> None:
        self._rank, self._size, self._watchdog, self._group = rank, size, watchdog, group
        self._header_bytes = max(_LEAST_HEADER_BYTES, min(_MOST_HEADER_BYTES, _ALL_HEADERS_BYTES // size))
        self._shared = _shared_by_group.setdefault(group, _Shared()) if size > 1 else _Shared()
        # Unique, and the same on every rank. Under it, the rendezvous store numbers the last exchange that was slow.
        self.name = ""
        self.handlers: weakref.WeakValueDictionary[Address, Handler] = weakref.WeakValueDictionary()
        self._handler_numbers = count()
        self.lock = self._shared.lock  # Held from an exchange to the end of the transfers that go with it.
        self._woken: tuple[int, float] = 0, 0.0  # For which exchange, and when the read server first saw that.
        self._is_blocked = False  # Whether this rank's main thread missed the last exchange.
        self._stop: threading.Event | None = None
        self.has_hidden_shards = False  # Whether any read needs the other ranks.
        self.has_device = False  # Whether a run is on the device, so that this rank can launch collectives there.
        self._launches = Launches()

    def exchange(self, what: str, value: T = None) -> list[T]:  # type: ignore[assignment]
        """Wait until every rank has come to `what`, and return each one's `value`. See Note [Exchanges]."""
        if self._size == 1:
            return [value]
        with self.lock:
            while True:
                whats, values, _ = messages = self._tell_all(what, value)
                if not any(isinstance(theirs, Request) for theirs in values):
                    break
                self._serve(messages)
            self._launches.note_meeting()
        for rank, theirs in enumerate(whats):
            if theirs != what:
                error = RuntimeError(f"Rank {self._rank} came to {what}, but rank {rank} to {theirs}. {LOCKSTEP}")
                self._watchdog.post_failure(error)  # Inside a callback's `on_exception`, nobody else would.
                raise error
        return list(values)

    def register(self, handler: Handler) -> Address:
        """Return the address by which requests name `handler`. Every rank must register in the same order."""
        address = self.name, next(self._handler_numbers)
        self.handlers[address] = self._shared.handlers[address] = handler
        return address

    def ask(self, what: str, request: Request, wake: bool = False) -> list[Any]:
        """Have `request` served, and return a result for each detail. With `wake`, read servers may answer."""
        with self.lock:
            alone = _Messages([what], [request], [{} if self.has_device else None])
            results = self._serve(self._tell_all(what, request, wake) if self._size > 1 else alone)
            return [results.get((request.handler, detail)) for detail in request.details]

    def offer(self, what: str, value: Hashable, wake: bool, in_step: bool = False) -> list[Any] | None:
        """Return all ranks' offers, or None if one is doing something else, and will go on with that.

        With `in_step`, the result is also None unless the ranks may launch a collective now.
        """
        with self.lock:
            while True:
                messages = self._tell_all(what, _Offer(None, (value,)), wake)
                if not any(isinstance(theirs, Request) and theirs.handler for theirs in messages.values):
                    break
                self._serve(messages)
        offers = [theirs.details[0] if isinstance(theirs, _Offer) else None for theirs in messages.values]
        are_alike = all(type(theirs) is type(value) for theirs in offers)
        return offers if are_alike and (not in_step or are_in_step(messages.positions)) else None

    def broadcast(self, tensor: Tensor, what: str, source: int = 0) -> None:
        """Give a host tensor the values that it has on rank `source`. Call it under `lock`."""
        if self._size > 1:
            self._watchdog.finish(dist.broadcast(tensor.view(torch.uint8), source, self._group, async_op=True), what)

    def scatter(self, whole: Tensor, what: str) -> Tensor:
        """Return this rank's even share of rank 0's host tensor. Call it under `lock`."""
        if self._size == 1:
            return whole
        shards = list(whole.view(torch.uint8).chunk(self._size))
        own = torch.empty_like(shards[0])
        work = dist.scatter(own, shards if self._rank == 0 else None, 0, self._group, async_op=True)
        self._watchdog.finish(work, what)
        return own.view(whole.dtype)

    def gather(self, shard: Tensor, what: str, if_slow: Callable[[], object] | None = None) -> Tensor:
        """Return every rank's host tensor, end to end. Call it under `lock`."""
        if self._size == 1:
            return shard
        whole = shard.new_empty(self._size * len(shard))
        parts = list(whole.view(torch.uint8).chunk(self._size))
        work = dist.all_gather(parts, shard.view(torch.uint8), self._group, async_op=True)
        if if_slow is not None and not has_ended(work, _WAKE_AFTER_S):
            if_slow()
        self._watchdog.finish(work, what)
        return whole

    def gather_to(self, readers: Sequence[int], part: Tensor, lengths: Sequence[int], what: str) -> Tensor:
        """As `gather`, for parts of several `lengths`. Only `readers` get anything. Call it under `lock`."""
        if self._size == 1:
            return part
        received = [length * part.itemsize * (self._rank in readers) for length in lengths]
        sent = [part.nbytes * (rank in readers) for rank in range(self._size)]
        whole = part.new_empty(sum(received) // part.itemsize)
        tensors = whole.view(torch.uint8), part.repeat(len(readers)).view(torch.uint8)
        self._watchdog.finish(dist.all_to_all_single(*tensors, received, sent, self._group, async_op=True), what)
        return whole

    @property
    def has_read_server(self) -> bool:
        return self._stop is not None

    def start_read_server(self, prepare_thread: Callable[[], None]) -> None:
        """Start the read server, unless it runs. It ends when it is stopped or the channel is garbage collected."""
        if self._stop is None:
            stop = self._stop = threading.Event()
            arguments = weakref.ref(self), stop, prepare_thread
            thread = threading.Thread(target=_run_read_server, args=arguments, name="zero3-read-server", daemon=True)
            thread.start()
            weakref.finalize(self, _join, thread, stop)  # At exit too: a daemon must not die inside C++.

    def stop_read_server(self) -> None:
        if self._stop is not None:
            self._stop.set()
            self._stop, self.has_hidden_shards = None, False

    def answer_if_woken(self) -> bool:
        """Join an exchange in which a reader waits, if this rank's main thread will not. Return whether it did."""
        store = collectives.rendezvous_store()  # Nobody waits for this thread, so it may block.
        if not store.check([self.name]):
            return False
        wanted, *readers = json.loads(store.get(self.name))
        if wanted <= collectives.launched(self._group):
            return False
        if wanted != self._woken[0]:
            self._woken = wanted, time.monotonic()
        is_ahead = self._launches.is_ahead_of({(name, size): count for (name, size), count in readers})
        is_away = is_ahead or self._is_blocked or time.monotonic() - self._woken[1] > _PATIENCE_S
        if not is_away or not self.lock.acquire(False):
            return False
        try:
            if due := wanted > collectives.launched(self._group):
                with torch.no_grad():
                    self._serve(self._tell_all(_READ_SERVER, None))
            return due
        except Exception as error:
            self._watchdog.note_threads_failure(error)
            raise
        finally:
            self.lock.release()

    def _serve(self, messages: _Messages) -> dict[tuple[Address | None, Hashable], Any]:
        askers: dict[Address, dict[Hashable, list[int]]] = {}
        for rank, request in enumerate(messages.values):
            if isinstance(request, Request) and request.handler is not None:
                for detail in request.details:
                    askers.setdefault(request.handler, {}).setdefault(detail, []).append(rank)
        results: dict[tuple[Address | None, Hashable], Any] = {}
        for address, by_detail in askers.items():
            try:
                served = self._shared.handlers[address].serve(by_detail, are_in_step(messages.positions))
            except KeyError:
                rank = next(iter(by_detail.values()))[0]
                raise RuntimeError(
                    f"Rank {rank} came to {messages.whats[rank]}, but rank {self._rank} no longer has its part of that "
                    "tensor. Keep it on every rank, or keep a `.clone()`."
                ) from None
            results |= {(address, detail): result for detail, result in served.items()}
        return results

    def _tell_all(self, what: str, value: object, wake: bool = False) -> _Messages:
        self._watchdog.check_threads()  # A read server that has failed leaves the channel out of step.
        if self._watchdog.node_status:
            self._watchdog.node_status.count_exchange()
        position = self._launches.position() if self.has_device and what != _READ_SERVER else None
        message = pickle.dumps((what, value, position))
        message = len(message).to_bytes(8, "little") + message
        messages = self._gather_bytes(message, self._header_bytes, what, self._wake_read_servers if wake else None)
        if (longest := 8 + max(int.from_bytes(theirs[:8], "little") for theirs in messages)) > self._header_bytes:
            messages = self._gather_bytes(message, longest, what, None)
        self._is_blocked = what == _READ_SERVER
        return _Messages(*zip(*(pickle.loads(theirs[8:]) for theirs in messages), strict=True))

    def _gather_bytes(self, message: bytes, nbytes: int, what: str, if_slow: Callable[[], None] | None) -> list[bytes]:
        own = torch.frombuffer(bytearray(message[:nbytes].ljust(nbytes, b"\0")), dtype=torch.uint8)
        return [theirs.tobytes() for theirs in self.gather(own, what, if_slow).view(self._size, -1).numpy()]

    def _wake_read_servers(self) -> None:
        wanted = collectives.launched(self._group)
        self._watchdog.rendezvous.set(self.name, json.dumps([wanted, *self._launches.position().items()]))


def _run_read_server(
    reference: weakref.ref[ControlChannel], stop: threading.Event, prepare: Callable[[], None]
) -> None:
    prepare()
    pause_s = _POLL_EVERY_S
    with suppress(Exception):  # The run has failed, and the main threads will say why.
        while not stop.wait(pause_s) and (channel := reference()) is not None:
            pause_s = _WAKE_AFTER_S if channel.answer_if_woken() else min(_POLL_EVERY_S, 1.1 * pause_s)
            del channel


def _join(thread: threading.Thread, stop: threading.Event) -> None:
    stop.set()
    if thread is not threading.current_thread():
        thread.join(_PATIENCE_S)
