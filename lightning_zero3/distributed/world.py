"""The ranks of a run: which share a node, their process groups, and the memory that a node's ranks map together."""

import os
import socket
import uuid
import weakref
from collections.abc import Iterator, MutableSet
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero3.distributed.blocking import BlockingCollectives
from lightning_zero3.distributed.channel import ControlChannel
from lightning_zero3.distributed.launches import device_groups, host_groups, is_nccl
from lightning_zero3.distributed.node_status import NodeStatus
from lightning_zero3.distributed.sentinel import Sentinel, abort_collectives
from lightning_zero3.distributed.watchdog import Watchdog
from lightning_zero3.storage.host import map_memory, open_nameless_file
from lightning_zero3.torch_private import collectives

# Groups are cached for as long as the default group lives: making and ending them is slow and collective.
_groups: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], Any]] = weakref.WeakKeyDictionary()
_FAILED = ("the watchdog of a run that has failed",)
_NCCL_LEEWAY = timedelta(minutes=1)  # At its own timeout NCCL ends the process, and cannot say why.


class World:
    def __init__(self, rank: int, size: int, node_rank: int, timeout: timedelta) -> None:
        self._timeout = timeout
        self._guards: tuple[Sentinel, BlockingCollectives] | None = None  # While a run is on NCCL.
        self._device: torch.device | None = None
        self._groups = _groups.setdefault(dist.group.WORLD, {}) if size > 1 else {}
        if (failed := self._groups.pop(_FAILED, None)) is not None:
            self._drop_groups_out_of_step(size, failed.has_lost_contact)
        self.rank, self.size, self.watchdog = rank, size, Watchdog(rank, timeout)
        self.channel = ControlChannel(rank, size, self.host_group("control"), self.watchdog)
        self.exchange = self.channel.exchange
        places, tokens = zip(
            *self.exchange("set-up", ((node_rank, socket.gethostname()), uuid.uuid4().hex)), strict=True
        )
        if size > 1:
            self.watchdog.failure_key, self.channel.name = (
                f"lightning-zero3/{tokens[0]}/{key}" for key in ("failure", "channel")
            )

        nodes = [[rank for rank in range(size) if places[rank] == place] for place in dict.fromkeys(places)]
        self.node = next(node for node in nodes if rank in node)
        self.one_node = len(nodes) == 1
        self.why_no_sharing = self._open_node_status()
        if len({len(node) for node in nodes}) > 1:
            self.why_no_sharing = "the nodes have different numbers of ranks"

        # Ranks with the same local rank send each other their updates to the nodes' copies of the weights.
        self.counterparts, self.across_nodes = [rank], None
        if not self.one_node and not self.why_no_sharing:
            for ranks in zip(*nodes, strict=True):
                group = self.host_group("across nodes", ranks)
                if rank in ranks:
                    self.counterparts, self.across_nodes = sorted(ranks), group

    def host_group(self, purpose: str, ranks: tuple[int, ...] | None = None) -> Any:
        """Return the gloo group for one purpose, whose collectives cannot interleave with any others. Collective."""
        return self._group(purpose, "gloo", ranks, self._timeout, host_groups)

    def device_group(self, purpose: str) -> Any:
        """As `host_group`, on the default backend."""
        leeway = _NCCL_LEEWAY * is_nccl(dist.group.WORLD)
        return self._group(purpose, None, None, self._timeout + leeway, device_groups)

    @contextmanager
    def on_default_group(self, what: str, has_met: bool = False) -> Iterator[None]:
        """Guard a collective on the default group, whose wait we do not run, and which the program may have made.

        The exchange finds a rank that has failed already. For one that freezes later, gloo gets our timeout, and NCCL
        has the sentinel.
        """
        if self.size == 1:
            yield
            return
        if not has_met:
            self.exchange(what)
        with collectives.default_group_timing_out(self._timeout), self.watchdog.explaining(what):
            yield

    def enter(self, device: torch.device) -> None:
        """A run begins on `device`."""
        self._device, self.channel.has_device = device, True
        if self.size > 1 and device.type == "cuda" and is_nccl(dist.group.WORLD):
            self._guards = Sentinel(self.watchdog, device), BlockingCollectives.shared()

    def leave_device(self) -> None:
        self._guards, self.channel.has_device = None, False

    def map_shared(self, nbytes: int) -> Tensor:
        """Map zeroed bytes that all the ranks of a node see. Collective."""
        if self.size == 1:
            return map_memory(nbytes)
        what = f"sharing {nbytes:,} bytes"
        with open_nameless_file() as own:
            own.truncate(nbytes)
            offer = (f"/proc/{os.getpid()}/fd/{own.fileno()}", os.fstat(own.fileno()).st_ino)
            path, inode = self.exchange(what, offer)[self.node[0]]
            memory, problem = None, None
            try:
                if os.stat(path).st_ino != inode:
                    raise OSError("the ranks are in different containers")
                with open(path, "r+b") as leaders:
                    memory = map_memory(nbytes, leaders.fileno())
            except OSError as error:
                problem = f"rank {self.rank} cannot open the memory of rank {self.node[0]}: {error}"
            problems = self.exchange(what, problem)  # The leader's file stays open until all have mapped it.
        if memory is None or any(problems):
            raise OSError(next(filter(None, problems)))
        return memory

    def abort(self, error: BaseException) -> None:
        """Tell the other ranks why this one stops. The next world finds out which groups it can still use."""
        self.watchdog.post_failure(error)
        self.channel.stop_read_server()
        self.leave_device()
        if self._device is not None and self._device.type == "cuda":
            abort_collectives(self._device)  # Their kernels would hold the GPU until the timeout.
        for key in [key for key, group in self._groups.items() if is_nccl(group)]:
            del self._groups[key]
        self._groups[_FAILED] = self.watchdog

    def _group(
        self, purpose: str, backend: str | None, ranks: tuple[int, ...] | None, timeout: timedelta, kind: MutableSet
    ) -> Any:
        if self.size == 1:
            return None
        key = (purpose, backend, ranks, timeout)
        if key not in self._groups:
            group = self._groups[key] = dist.new_group(ranks and list(ranks), timeout, backend)
            if isinstance(group, dist.ProcessGroup):  # Otherwise this rank is not a member.
                kind.add(group)
        return self._groups[key]

    def _drop_groups_out_of_step(self, size: int, has_lost_contact: bool) -> None:
        """Keep the groups on which all members have launched as many collectives. A new one costs threads and files."""
        members = {key: group for key, group in self._groups.items() if isinstance(group, dist.ProcessGroup)}
        own = {} if has_lost_contact else {key: collectives.launched(g) for key, g in members.items()}
        everyones: list[Any] = [None] * size
        dist.all_gather_object(everyones, own)
        for key in list(self._groups):
            counts = {everyones[rank].get(key) for rank in key[2] or range(size)}
            if len(counts) > 1 or None in counts:
                del self._groups[key]

    def _open_node_status(self) -> str | None:
        try:
            self.watchdog.node_status = NodeStatus(
                self.map_shared(NodeStatus.nbytes(len(self.node))), self.node, self.rank
            )
        except OSError as error:
            return str(error)
        return None
