"""Reads flat buffers. A caller need not know a buffer's tier, or whether other ranks' shards must be gathered."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from lightning_zero3 import torch_private
from lightning_zero3.distributed.channel import Request
from lightning_zero3.distributed.transport import CHUNKS_PER_BUCKET, Transport
from lightning_zero3.distributed.world import World
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.shards.update_queue import UpdateQueue
from lightning_zero3.storage.staging import copy
from lightning_zero3.storage.streams import PriorityReader, Streams, Transfer
from lightning_zero3.storage.tiers import HOST, Tier
from lightning_zero3.storage.waits import waiting_for
from lightning_zero3.tensor.layout import Span


@dataclass(frozen=True)
class _Wanted:
    number: int
    span: Span
    is_for_cache: bool
    # The reader's. A rank that lags may not have queued that job yet, or even made the buffer.
    sequence_number: int = field(compare=False)


class ShardReader:
    def __init__(self, world: World, updates: UpdateQueue, streams: Streams, transport: Transport) -> None:
        """Collective."""
        self._world, self._updates, self._streams, self._pid = world, updates, streams, os.getpid()
        self._transport, self._handler = transport, world.channel.register(self)
        self._priority = PriorityReader(streams.device) if world.size > 1 and streams.device.type == "cuda" else None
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
            return self._ask([(buffer, span)], device, is_for_cache=False)[0]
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

    def gather(self, buffers: Sequence[FlatBuffer]) -> list[Transfer]:
        """As `fetch`, for the cache: whole buffers whose shards only their ranks can see. It takes one exchange."""
        return self._ask([(buffer, buffer.layout.whole) for buffer in buffers], self._streams.device, is_for_cache=True)

    def serve(self, askers: Mapping[_Wanted, Sequence[int]], in_step: bool) -> dict[_Wanted, Transfer]:
        """Gather on the devices what all ranks or any cache asks for, if `in_step`. The rest goes by the host."""
        self._updates.poll_until(max(wanted.sequence_number for wanted in askers), "a tensor that another rank reads")
        results, wholes = {}, []
        for wanted, ranks in askers.items():
            buffer = self.buffers[wanted.number]
            if not in_step or not (wanted.is_for_cache or len(ranks) == self._world.size):
                results[wanted] = self._send_by_host(buffer, wanted.span, ranks)
            elif wanted.span == buffer.layout.whole:
                wholes.append(wanted)
            else:
                results[wanted] = self._broadcast_pieces(buffer, wanted.span)
        for first in range(0, len(wholes), CHUNKS_PER_BUCKET):
            bucket = wholes[first : first + CHUNKS_PER_BUCKET]
            gathered = self._transport.gather([self._on_device(self.buffers[wanted.number]) for wanted in bucket])
            pairs = zip(bucket, gathered, strict=True)
            results |= {wanted: transfer for wanted, transfer in pairs if self._world.rank in askers[wanted]}
        return results

    def _ask(
        self, parts: Sequence[tuple[FlatBuffer, Span]], device: torch.device, is_for_cache: bool
    ) -> list[Transfer]:
        for buffer, _ in parts:
            self.check_process(buffer.name)
            self.wait(buffer)
        wanted = tuple(_Wanted(buffer.number, span, is_for_cache, buffer.sequence_number) for buffer, span in parts)
        first = parts[0][0]
        what = f"a read of the {first.role.value} of {first.name}"
        with torch_private.profiler_range(f"zero3::fetch {first.name}"):
            gathered: list[Transfer] = self._world.channel.ask(what, Request(self._handler, wanted), wake=True)
            return [each if each.result.device == device else Transfer(each.wait().to(device)) for each in gathered]

    def _on_device(self, buffer: FlatBuffer) -> torch.Tensor:
        own = buffer.shard
        is_there = isinstance(own, torch.Tensor) and own.device == self._streams.device
        return buffer.memory if is_there else self._streams.fetch(own).wait()

    def _send_by_host(self, buffer: FlatBuffer, span: Span, readers: Sequence[int]) -> Transfer:
        world = self._world
        if self._priority is not None and buffer.tier is Tier.DEVICE:
            own = self._priority.read(buffer.memory[buffer.piece(span)[0].slice])
        else:
            own = _own_part(buffer, span)
        lengths = [buffer.layout.piece(span, rank)[0].numel for rank in range(world.size)]
        return Transfer(world.channel.gather_to(readers, own, lengths, f"a read of {buffer.name}"))

    def _broadcast_pieces(self, buffer: FlatBuffer, span: Span) -> Transfer:
        result = torch.empty(span.numel, dtype=buffer.dtype, device=self._streams.device)
        for rank in range(self._world.size):
            in_shard, in_span = buffer.layout.piece(span, rank)
            if in_span.numel:
                if rank == self._world.rank:
                    copy(result[in_span.slice], buffer.shard[in_shard.slice])
                self._transport.broadcast(result[in_span.slice], rank)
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
