"""Reads flat buffers. A caller need not know a buffer's tier, or whether other ranks' shards must be gathered."""

import os
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from lightning_zero3 import torch_private
from lightning_zero3.distributed.channel import Request
from lightning_zero3.distributed.world import World
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.shards.update_queue import UpdateQueue
from lightning_zero3.storage.staging import copy
from lightning_zero3.storage.streams import Streams, Transfer
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.storage.waits import waiting_for
from lightning_zero3.tensor.layout import Span

# torch 2.13 renames it and deprecates the old name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass(frozen=True)
class _Wanted:
    number: int
    span: Span
    # The reader's. A rank that lags may not have queued that job yet, or even made the buffer.
    sequence_number: int = field(compare=False)


class ShardReader:
    def __init__(self, world: World, updates: UpdateQueue, streams: Streams) -> None:
        """Collective."""
        self._world, self._updates, self._streams, self._pid = world, updates, streams, os.getpid()
        self._group, self._handler = world.group("gather"), world.channel.register(self)
        self.buffers: weakref.WeakValueDictionary[int, FlatBuffer] = weakref.WeakValueDictionary()  # By number.
        self.device: torch.device | None = streams.device  # None once the run has left it.

    def check_process(self, name: str) -> None:
        """Raise in a forked child, which has neither our memory nor the cache's."""
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"A forked process, such as a DataLoader worker, cannot read the sharded tensor {name}. "
                "Give it `tensor.detach().cpu().clone()`, made before the fork."
            )

    def wait(self, buffer: FlatBuffer) -> None:
        """Block until the queued jobs that touch `buffer` are done."""
        if self._updates.is_past(buffer.sequence_number):
            return
        with nullcontext() if self._updates.reached(buffer.sequence_number) else waiting_for(buffer.awaits):
            self._updates.wait(buffer.sequence_number, buffer.name)

    def fetch(self, buffer: FlatBuffer, span: Span, device: torch.device) -> Transfer:
        """Start bringing `span` to `device`. Only a resident buffer gives its own memory instead of a copy."""
        if buffer.whole is None:
            return self.gather([(buffer, span)], device)[0]
        self.check_process(buffer.name)
        self.wait(buffer)
        if buffer.is_resident:
            return Transfer(buffer.memory[span.slice].to(device))
        with torch_private.profiler_range(f"zero3::fetch {buffer.name}"):
            return self._copy(buffer, span, device)

    def fetch_own(self, buffer: FlatBuffer, span: Span) -> torch.Tensor:
        """Copy this rank's part of `span` to the host. No other rank is asked for anything."""
        self.check_process(buffer.name)
        self.wait(buffer)
        return _own_part(buffer, span)

    def gather(self, parts: Sequence[tuple[FlatBuffer, Span]], device: torch.device) -> list[Transfer]:
        """As `fetch`, for spans of several buffers whose shards only their ranks can see. It takes one exchange."""
        for buffer, _ in parts:
            self.check_process(buffer.name)
            self.wait(buffer)
        wanted = tuple(_Wanted(buffer.number, span, buffer.sequence_number) for buffer, span in parts)
        first = parts[0][0]
        what = f"a read of the {first.role.value} of {first.name}"
        with torch_private.profiler_range(f"zero3::fetch {first.name}"):
            gathered: list[Transfer] = self._world.channel.ask(what, Request(self._handler, wanted), wake=True)
            return [each if each.result.device == device else Transfer(each.wait().to(device)) for each in gathered]

    def serve(self, wanted: _Wanted, askers: Sequence[int]) -> Transfer:
        """Gather a span for the ranks that have asked for it: on the devices if all have, else on the host."""
        self._updates.poll_until(wanted.sequence_number, "a tensor that another rank reads")
        buffer, span, world, streams = self.buffers[wanted.number], wanted.span, self._world, self._streams
        if self.device is None or len(askers) < world.size:
            lengths = [buffer.layout.piece(span, rank)[0].numel for rank in range(world.size)]
            what = f"a read of {buffer.name}"
            return Transfer(world.channel.gather_to(askers, _own_part(buffer, span), lengths, what))
        result = torch.empty(span.numel, dtype=buffer.dtype, device=self.device)
        if span == buffer.layout.whole:
            own = buffer.shard
            shard = own if isinstance(own, torch.Tensor) and own.device == self.device else streams.fetch(own).wait()
            work = _all_gather(result.view(torch.uint8), shard.view(torch.uint8), self._group, async_op=True)
            return streams.arriving(result, shard, work.wait)
        for rank in range(world.size):
            in_shard, in_span = buffer.layout.piece(span, rank)
            if in_span.numel:
                part = result[in_span.slice]
                if rank == world.rank:
                    copy(part, buffer.shard[in_shard.slice])
                dist.broadcast(part.view(torch.uint8), rank, self._group)
        return Transfer(result)

    def _copy(self, buffer: FlatBuffer, span: Span, device: torch.device) -> Transfer:
        assert buffer.whole is not None
        values = buffer.whole[span.slice]
        if device == self.device:
            return self._streams.fetch(values)
        copy(result := torch.empty(span.numel, dtype=buffer.dtype, device=device), values)
        return Transfer(result)


def _own_part(buffer: FlatBuffer, span: Span) -> torch.Tensor:
    own = buffer.shard[buffer.piece(span)[0].slice]
    copy(values := torch.empty(len(own), dtype=buffer.dtype, device=HOST), own)
    return values
