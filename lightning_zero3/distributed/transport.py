"""The collectives that carry weights and gradients between the devices. Note [Launch order] says when."""

import time
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero3.distributed.launches import is_nccl
from lightning_zero3.distributed.world import World
from lightning_zero3.storage.streams import Streams, Transfer
from lightning_zero3.torch_private import collectives

CHUNKS_PER_BUCKET = 6  # Which cross in one collective. About 200 MB, of the order of a large model's layer.
_TRIAL_BYTES, _TRIALS = 32 << 20, 3

_connected: weakref.WeakSet[Any] = weakref.WeakSet()  # Groups outlive a run.

# torch 2.13 renames them and deprecates the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Transport:
    def __init__(self, world: World, streams: Streams) -> None:
        """Collective."""
        self._world, self._streams = world, streams
        self._gathering, self._reducing = world.device_group("gather"), world.device_group("reduce")
        self.is_nccl = streams.device.type == "cuda" and is_nccl(self._reducing)
        if self.is_nccl and self._reducing not in _connected:
            self._connect()
            _connected.add(self._reducing)

    def gather(self, shards: Sequence[Tensor]) -> list[Transfer]:
        """Start to put each shard end to end with the other ranks'."""
        self._world.watchdog.check_threads()
        results = [shard.new_empty(self._world.size * len(shard)) for shard in shards]
        wholes, parts = ([tensor.view(torch.uint8) for tensor in tensors] for tensors in (results, shards))
        if len(shards) > 1 and self._gathering is not None and (self.is_nccl or shards[0].is_cpu):
            works = [collectives.all_gather_each(self._gathering, wholes, parts)]
        else:
            works = [_all_gather(*pair, self._gathering, async_op=True) for pair in zip(wholes, parts, strict=True)]
        wait = cache(lambda: [self._wait(work, "a gather") for work in works])
        return [self._streams.arriving(result, shard, wait) for result, shard in zip(results, shards, strict=True)]

    def broadcast(self, values: Tensor, source: int) -> None:
        self._world.watchdog.check_threads()
        self._wait(dist.broadcast(values.view(torch.uint8), source, self._gathering, async_op=True), "a gather")

    def start_sum(self, bucket: Tensor, shard: Tensor) -> Callable[[], object]:
        """Start to sum the ranks' buckets, and return a function after which `shard` has this rank's share.

        A narrower bucket crosses as it is, by an all-to-all, and is summed in the shard's dtype.
        The function holds the tensors: NCCL lets go of them when `wait` is called, not when it is done.
        """
        self._world.watchdog.check_threads()
        if bucket.dtype == shard.dtype:
            real = shard.view(shard.dtype.to_real()), bucket.view(shard.dtype.to_real())
            work = _reduce_scatter(*real, group=self._reducing, async_op=True)
            return lambda: (self._wait(work, "a reduction"), real)
        parts = self._streams.scratch(len(bucket), bucket.dtype).view(-1, len(shard))
        raw = parts.view(-1).view(torch.uint8), bucket.view(torch.uint8)
        work = dist.all_to_all_single(*raw, group=self._reducing, async_op=True)
        return lambda: (self._wait(work, "a reduction"), torch.sum(parts, 0, dtype=shard.dtype, out=shard), raw)

    def all_to_all(self, values: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send each rank its number of the flat `values`, in order. Return what they have sent, end to end."""
        if self._world.size == 1:
            return values
        self._world.watchdog.check_threads()
        result = values.new_empty(sum(received))
        taken, given = ([length * values.itemsize for length in lengths] for lengths in (received, sent))
        raw = result.view(torch.uint8), values.view(torch.uint8)
        self._wait(dist.all_to_all_single(*raw, taken, given, self._reducing, async_op=True), "an all-to-all")
        return result

    def gathers_faster_than_it_fetches(self) -> bool:
        """Time a gather and a copy of as many bytes from the host, on all ranks at once. Collective."""
        streams, world = self._streams, self._world
        on_host = torch.empty(_TRIAL_BYTES, dtype=torch.uint8, pin_memory=True)
        shard = streams.scratch(_TRIAL_BYTES // world.size, torch.uint8)

        def seconds(work: Callable[[], object]) -> float:
            world.exchange("the timing of the links")
            started = time.perf_counter()
            work()
            streams.drain("the timing of the links")
            return time.perf_counter() - started

        works = partial(self.gather, [shard]), partial(streams.fetch, on_host)
        own = [min(seconds(work) for _ in range(_TRIALS)) for work in works]
        gather_s, fetch_s = map(max, zip(*world.exchange("the choice of a link", own), strict=True))
        return gather_s <= fetch_s

    def _wait(self, work: Any, what: str) -> bool:
        """On NCCL this orders the current stream after the collective. On gloo it blocks."""
        with self._world.watchdog.explaining(what):
            return work.wait()

    def _connect(self) -> None:
        """NCCL connects at a collective's first use, which blocks the host and takes memory of the device."""
        device, size = self._streams.device, self._world.size
        shard = torch.zeros(1024, device=device)
        self.gather([shard])
        self.broadcast(shard, 0)
        for dtype in (torch.float32, torch.bfloat16):
            self.start_sum(torch.zeros(size * len(shard), dtype=dtype, device=device), shard)()
        self._streams.drain("the first batch")
