"""The ranks, and every way in which one waits for another.

Note [Meetings]
Whatever all ranks must do together starts with `Team.meet`: one fixed-size exchange on a gloo group of our own, in
which each rank says what it is about to do. Ranks that have drifted apart therefore get an error that names both
sides, instead of mixing up two collectives. No wait is longer than the timeout, or outlasts a peer on this machine.
"""

import os
import pickle
import socket
import time
import weakref
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero3.partition.board import Board
from lightning_zero3.storage.host import map_memory

T = TypeVar("T")

_HEADER_BYTES = 1024  # Most messages fit, and then a meeting is one collective.
_CHECK_INTERVAL_S = 0.5
_LOCKSTEP = (
    "Every rank must run backward and the optimizer step, and write to sharded tensors, in the same order: move "
    "any such call out of an `if trainer.is_global_zero` block."
)

# Groups outlive a run, like the default group that they hang from: making and ending them is slow and collective.
_groups: dict[tuple[Any, ...], Any] = {}
_groups_parent: Callable[[], object] = lambda: None  # noqa: E731


class Team:
    def __init__(self, rank: int, size: int, node_rank: int, timeout: timedelta) -> None:
        self.rank, self.size, self._timeout = rank, size, timeout
        self.board: Board | None = None
        self._control = self.group("control", "gloo")
        places = self.meet("set-up", (node_rank, socket.gethostname()))
        nodes = [[rank for rank in range(size) if places[rank] == place] for place in dict.fromkeys(places)]
        self.node = next(node for node in nodes if rank in node)
        self.one_node = len(nodes) == 1
        self.why_no_sharing = self._open_board()
        if len({len(node) for node in nodes}) > 1:
            self.why_no_sharing = "the nodes have different numbers of ranks"

        # Ranks with the same place on their nodes keep each other's copies of the weights fresh.
        self.counterparts, self.across_nodes = [rank], None
        if not self.one_node and not self.why_no_sharing:
            for ranks in zip(*nodes, strict=True):
                group = self.group("across nodes", "gloo", ranks)
                if rank in ranks:
                    self.counterparts, self.across_nodes = sorted(ranks), group

    def group(self, purpose: str, backend: str | None = None, ranks: tuple[int, ...] | None = None) -> Any:
        """A process group for one purpose, so that its collectives cannot interleave with any others."""
        global _groups_parent
        if self.size == 1:
            return None
        if _groups_parent() is not dist.group.WORLD:
            _groups.clear()
            _groups_parent = weakref.ref(dist.group.WORLD)
        key = (purpose, backend, ranks, self._timeout)
        if key not in _groups:
            _groups[key] = dist.new_group(ranks and list(ranks), self._timeout, backend)
        return _groups[key]

    def meet(self, what: str, value: T = None) -> list[T]:  # type: ignore[assignment]
        """Wait until every rank has come to `what`, and return each one's `value`. See Note [Meetings]."""
        if self.size == 1:
            return [value]
        if self.board:
            self.board.count_meeting()
        message = pickle.dumps((what, value))
        message = len(message).to_bytes(8, "little") + message
        messages = self._exchange(message, _HEADER_BYTES, what)
        if (longest := 8 + max(int.from_bytes(theirs[:8], "little") for theirs in messages)) > _HEADER_BYTES:
            messages = self._exchange(message, longest, what)
        whats, values = zip(*(pickle.loads(theirs[8:]) for theirs in messages), strict=True)
        for rank, theirs in enumerate(whats):
            if theirs != what:
                raise RuntimeError(f"Rank {self.rank} came to {what}, but rank {rank} to {theirs}. {_LOCKSTEP}")
        return list(values)

    def broadcast(self, tensor: Tensor, what: str) -> None:
        """Give a host tensor rank 0's values."""
        if self.size > 1:
            self.finish(dist.broadcast(tensor.view(torch.uint8), 0, self._control, async_op=True), what)

    def scatter(self, whole: Tensor, what: str) -> Tensor:
        """This rank's even share of rank 0's host tensor."""
        if self.size == 1:
            return whole
        shards = list(whole.view(torch.uint8).chunk(self.size))
        own = torch.empty_like(shards[0])
        self.finish(dist.scatter(own, shards if self.rank == 0 else None, 0, self._control, async_op=True), what)
        return own.view(whole.dtype)

    def map_shared(self, nbytes: int, lock: bool = False) -> Tensor:
        """Zeroed bytes that all the ranks of a node see. The file has no name, so nothing can be left behind."""
        if len(self.node) == 1 and self.one_node:
            return map_memory(nbytes, lock=lock)
        what = f"sharing {nbytes:,} bytes"
        with open(os.memfd_create("lightning-zero3"), "rb") as own:
            os.ftruncate(own.fileno(), nbytes)
            offer = (f"/proc/{os.getpid()}/fd/{own.fileno()}", os.fstat(own.fileno()).st_ino)
            path, inode = self.meet(what, offer)[self.node[0]]
            memory, problem = None, None
            try:
                if os.stat(path).st_ino != inode:
                    raise OSError("the ranks are in different containers")
                with open(path, "r+b") as leaders:
                    memory = map_memory(nbytes, leaders.fileno(), lock)
            except OSError as error:
                problem = f"rank {self.rank} cannot open the memory of rank {self.node[0]}: {error}"
            problems = self.meet(what, problem)  # The leader's file stays open until all have mapped it.
        if memory is None or any(problems):
            raise OSError(next(filter(None, problems)))
        return memory

    def wait(self, done: Callable[[float], bool], what: str) -> None:
        """Call `done`, which may block for the seconds that it is given, until it is true."""
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not done(_CHECK_INTERVAL_S):
            if (failure := self.board and self.board.failure()) and not done(0.001):
                raise RuntimeError(f"Rank {self.rank} was waiting for {what}, but {failure}")
            if time.monotonic() > deadline:
                raise self._timed_out(what)

    def result(self, future: futures.Future[T], what: str) -> T:
        if not future.done():
            self.wait(lambda seconds: bool(futures.wait([future], seconds).done), what)
        return future.result()

    def finish(self, work: Any, what: str) -> None:
        """Wait for a collective on a gloo group."""
        started = time.monotonic()

        def done(seconds: float) -> bool:
            try:
                return work.wait(timedelta(seconds=seconds))
            except RuntimeError:
                return work.is_completed()

        self.wait(done, what)
        try:
            work.wait()
        except RuntimeError as error:
            if time.monotonic() - started >= 0.9 * self._timeout.total_seconds():
                raise self._timed_out(what) from error
            time.sleep(0.1)  # A killed process closes its sockets a moment before it is seen to be dead.
            cause = (self.board and self.board.failure()) or "another rank has ended: look for its error."
            raise RuntimeError(f"Rank {self.rank} was waiting for {what}, but {cause}") from error

    def give_up(self, error: BaseException) -> None:
        """Tell the node's other ranks why this one stops. Our groups may be out of step now, so none is used again."""
        _groups.clear()
        if self.board:
            self.board.post_failure(error)

    def _exchange(self, message: bytes, nbytes: int, what: str) -> list[bytes]:
        own = torch.frombuffer(bytearray(message[:nbytes].ljust(nbytes, b"\0")), dtype=torch.uint8)
        everyones = [torch.empty_like(own) for _ in range(self.size)]
        self.finish(dist.all_gather(everyones, own, self._control, async_op=True), what)
        return [theirs.numpy().tobytes() for theirs in everyones]

    def _open_board(self) -> str | None:
        try:
            self.board = Board(self.map_shared(Board.nbytes(len(self.node))), self.node, self.rank)
        except OSError as error:
            return str(error)
        return None

    def _timed_out(self, what: str) -> TimeoutError:
        absent = self.board.absent() if self.board else []
        return TimeoutError(
            f"Rank {self.rank} waited {self._timeout.total_seconds():g} s (the `timeout`) for {what}"
            f"{f', and ranks {absent} never came to it' if absent else ''}. {_LOCKSTEP}"
        )
