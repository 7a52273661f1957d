"""Makes flat buffers, moves them between tiers and orders the writes to them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.distributed.transport import Transport
from lightning_zero3.distributed.world import World
from lightning_zero3.ops.fingerprint import fingerprint
from lightning_zero3.shards.allocator import Allocator
from lightning_zero3.shards.flat_buffer import FlatBuffer, PlacementGroup
from lightning_zero3.shards.lone_writes import LoneWrites
from lightning_zero3.shards.placement import Placement
from lightning_zero3.shards.reader import ShardReader
from lightning_zero3.shards.update_queue import UpdateQueue
from lightning_zero3.shards.workspace import Workspace
from lightning_zero3.storage import machine
from lightning_zero3.storage.staging import write_shards
from lightning_zero3.storage.streams import Streams
from lightning_zero3.storage.tiers import HOST, Role, Tier
from lightning_zero3.storage.waits import Cause
from lightning_zero3.storage.worker import use_own_stream
from lightning_zero3.tensor.layout import Layout, Span

_HOST_MARGIN_BYTES = 1 << 30  # Teardown leaves state on the device rather than take the last of the host.


class Steady:
    """Within this block every buffer stays where it is. Outside it, any torch operator may set off a move."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


class ShardStore:
    def __init__(self, world: World, device: torch.device, placement: Placement, folders: Sequence[Path]) -> None:
        """Collective."""
        self.world, self.device, self.streams = world, device, Streams(device)
        self.allocator = Allocator(world, self.streams, placement, folders)
        self.updates = UpdateQueue(world, device, placement.cpus)
        self.transport = Transport(world, self.streams)
        self.reader = ShardReader(world, self.updates, self.streams, self.transport)
        self.lone_writes = LoneWrites(world, self.allocator.ledger)
        self.workspace = Workspace(world, self.streams, self._writing_in_one_job)
        self._put_off: list[tuple[Callable[[], object], list[FlatBuffer]]] | None = None
        world.enter(device)
        if world.size > 1:
            world.channel.start_read_server(partial(use_own_stream, device))
        self.closed = False  # Once closed, no buffer changes again, so any rank may read at any time.
        self.steady, self.has_other_readers = Steady(), False  # Threads of the user's.
        self.on_change: Callable[[FlatBuffer], None] = lambda buffer: None
        self.release_activations: Callable[[], None] = lambda: None
        self._numbers = count()  # Buffers are made in the same order on every rank.
        self._warned_of_differing_write = False

    @property
    def is_steady(self) -> bool:
        return self.steady.depth > 0

    @property
    def _host_room_bytes(self) -> int:
        return min(self.allocator.ledger.free(Tier.HOST), machine.free_host_bytes() - _HOST_MARGIN_BYTES)

    def buffers(self) -> list[FlatBuffer]:
        """The live buffers, in the order in which they were made."""
        return list(self.reader.buffers.values())

    def allocate(self, name: str, layout: Layout, dtype: torch.dtype, role: Role, group: PlacementGroup) -> FlatBuffer:
        """Make a buffer of zeros. Collective."""
        buffer, allocator = (
            FlatBuffer(name, next(self._numbers), layout, self.world.rank, dtype, role, group),
            self.allocator,
        )
        if allocator.ledger.used[Tier.HOST][Role.STAGING] and buffer.nbytes > self._host_room_bytes:
            self.drop_mirrors()
        has_no_other_tier = role not in allocator.spilling and Tier.HOST in (allocator.tiers[role], group.tier)
        if allocator.ledger.used[Tier.HOST][Role.ACTIVATIONS] and has_no_other_tier:
            self._make_room_on_host(allocator.footprint(layout, dtype.itemsize, role, Tier.HOST))
        try:
            allocator.place(buffer, allocator.tier_for(buffer, group.tier), allocator.sees_whole(role))
        except torch.OutOfMemoryError:
            if allocator.tiers[role] is not None:
                raise
            allocator.place(buffer, allocator.tier_for(buffer, Tier.HOST), allocator.sees_whole(role))
        self.reader.buffers[buffer.number] = buffer
        self.world.channel.has_hidden_shards |= buffer.whole is None
        return buffer

    def mirror(self, buffer: FlatBuffer, wanted: bool) -> FlatBuffer | None:
        """Return the mirror of a lone rank's buffer, which it has while that is `wanted` and the host has room."""
        if not wanted or buffer.tier is not Tier.DEVICE:
            self.drop_mirrors([buffer])
        elif buffer.mirror is None and buffer.nbytes <= self._host_room_bytes:
            mirror = FlatBuffer(buffer.name, -1, buffer.layout, 0, buffer.dtype, Role.STAGING, PlacementGroup())
            self.allocator.place(mirror, Tier.HOST, whole=True)
            buffer.mirror = mirror
        return buffer.mirror

    def drop_mirrors(self, buffers: Iterable[FlatBuffer] | None = None) -> None:
        """Free the mirrors of some buffers, or of all. They only save time, so they give way to any other need."""
        for buffer in self.buffers() if buffers is None else buffers:
            if buffer.mirror is not None:
                self.reader.wait(buffer.mirror)
                self.streams.drain("a mirror is freed")
                buffer.mirror = None

    def move(self, buffer: FlatBuffer, tier: Tier) -> None:
        """Move a buffer that no other rank maps, and to which no gradient is on its way. It blocks."""
        with torch_private.profiler_range(f"zero3::move {buffer.name} to the {tier.value}"):
            self.reader.wait(buffer)
            self.drop_mirrors([buffer])
            if buffer.is_resident:  # Any stream may be reading it. With several ranks, this could wait for a peer.
                self.streams.drain("a move")
            self.allocator.place(buffer, tier, buffer.whole is not None, buffer.shard)
            self.on_change(buffer)

    def retype(self, buffer: FlatBuffer, dtype: torch.dtype, values: Tensor) -> None:
        """Give a lone rank's buffer new memory in its tier, for `values` of another dtype."""
        self.drop_mirrors([buffer])
        self.streams.drain("a change of dtype")
        earlier, buffer.dtype = buffer.dtype, dtype
        try:
            self.allocator.place(buffer, buffer.tier, True, values)
        except BaseException:
            buffer.dtype = earlier
            raise
        self.on_change(buffer)

    def begin_change(self, what: str, value: object = None) -> list:
        """Wait for this rank's GPU work, then for all ranks. After that, shards may be overwritten."""
        self.streams.drain(what)
        return self.world.exchange(what, value)

    def change_now(self, launch: Callable[[], object], written: Sequence[FlatBuffer]) -> None:
        """As `submit`, for buffers on the device and work on its current stream, which orders this rank's reads."""
        launch()
        if self.world.size > 1:
            self.submit(self.streams.mark(), written, written[0].layout.whole, cause=Cause.RANKS)
        for buffer in written:
            buffer.version = object()
            self.on_change(buffer)

    def submit(
        self,
        job: Callable[[], object],
        written: Iterable[FlatBuffer],
        span: Span,
        read: Iterable[FlatBuffer] = (),
        cause: Cause = Cause.CPU,
    ) -> int:
        """Queue a job that changes this rank's part of `span` in `written`. See Note [Sequence numbers]."""
        written = list(written)

        def run() -> None:
            job()
            for buffer in written:
                self._replicate(buffer, span)

        sequence_number = self.updates.submit(run)
        for buffer in written:
            buffer.version = object()
            self.on_change(buffer)
        for buffer in (*written, *read):
            buffer.sequence_number, buffer.awaits = sequence_number, cause
        return sequence_number

    def submit_and_wait(self, job: Callable[[], object], written: list[FlatBuffer], span: Span, name: str) -> None:
        """As `submit`, but it blocks until the job is done.

        On the CPU accelerator this thread does the work. The worker would start an OpenMP team of its own, and with
        more such threads than cores, those of forward sleep between operators: a small model's step took twice as long.
        """
        if is_done_here := self.device.type == "cpu" and all(buffer.tier is not Tier.DISK for buffer in written):
            for buffer in written:
                self.reader.wait(buffer)
            with self.steady, torch.no_grad():
                job()
        self.updates.wait(self.submit((lambda: None) if is_done_here else job, written, span), name)

    def write(
        self,
        name: str,
        buffers: list[FlatBuffer],
        span: Span,
        values: Tensor,
        assign: Callable[..., object] | None = None,
        are_agreed: bool = False,
    ) -> None:
        """Store `values` in `span`: by a copy, or by `assign(values, *tiles of the buffers)`. Collective.

        `are_agreed` says that the ranks have just met, with their devices idle, and have the same values.
        """
        values = values if are_agreed else self._agree_on(values, name)
        in_shard, in_span = buffers[0].piece(span)

        def job() -> None:
            shards = [buffer.shard[in_shard.slice] for buffer in buffers]
            write_shards(shards, values[in_span.slice], assign)

        if self._put_off is not None:
            self._put_off.append((job, buffers))
        else:
            self.submit_and_wait(job, buffers, span, name)  # So that `values` is the caller's again.

    @contextmanager
    def _writing_in_one_job(self) -> Iterator[None]:
        writes = self._put_off = []
        try:
            yield
        finally:
            self._put_off = None
        if written := list(dict.fromkeys(buffer for _, buffers in writes for buffer in buffers)):
            longest = max((buffer.layout.whole for buffer in written), key=lambda span: span.numel)
            self.streams.drain("a write")
            self.submit_and_wait(lambda: [job() for job, _ in writes], written, longest, "the optimizer's tensors")

    def _make_room_on_host(self, nbytes: int) -> None:
        """Activations leave room for a fused optimizer's state, but nothing says how much another will make."""
        if nbytes > self._host_room_bytes:
            self.release_activations()

    def _agree_on(self, values: Tensor, name: str) -> Tensor:
        what = f"a write to {name} ({len(values)} elements)"
        own = fingerprint(values) if self.world.size > 1 else None
        self.streams.drain(what)  # It may wait for a rank that needs the read server, and so must not hold the lock.
        with self.world.channel.lock:
            if len(set(self.world.exchange(what, own))) == 1:
                return values
            values = values.to(HOST, copy=True)
            self.world.channel.broadcast(values, what)
        if not self._warned_of_differing_write:
            self._warned_of_differing_write = True
            warnings.warn(
                f"The ranks wrote different values to {name}. A sharded tensor has one value, so it takes rank "
                "0's, here and at any later such write. To combine the ranks' values, reduce them before the write.",
                stacklevel=1,
            )
        return values

    def close(self, together: bool) -> None:
        """Stop all change and leave the device. Only if the ranks close `together` may they exchange anything."""
        self.closed, self.reader.device = True, None
        self.world.leave_device()
        self.updates.close(wait=together)
        self.allocator.close(wait=together)
        self.on_change, self.release_activations = lambda buffer: None, lambda: None
        if together:
            self.drop_mirrors()
            buffers = dict(self.reader.buffers)
            numbers = sorted(set.intersection(*self.begin_change("teardown", set(buffers))))
            weights_first = sorted((buffers[n] for n in numbers), key=lambda buffer: buffer.role is not Role.WEIGHTS)
            retired = [self._retire(buffer) for buffer in weights_first]
            if all(retired) and self._can_share(Role.STATE):
                self.world.channel.stop_read_server()  # Every buffer is in shared memory now.
            self.allocator.close(wait=True)  # Lets go of the mappings that the moves have left partly used.

    def _replicate(self, buffer: FlatBuffer, span: Span) -> None:
        """Bring what other nodes have written in `span` into this node's copy. Every rank must call it."""
        world = self.world
        if isinstance(buffer.whole, Tensor) and world.across_nodes is not None:
            for rank in world.counterparts:
                if (part := span.overlap(buffer.layout.shard(rank))).numel:
                    values = buffer.whole[part.slice].view(torch.uint8)
                    work = dist.broadcast(values, rank, world.across_nodes, async_op=True)
                    world.watchdog.finish(work, f"the other nodes' update of {buffer.name}")

    def _can_share(self, role: Role) -> bool:
        return not self.world.why_no_sharing and (self.world.one_node or role is Role.WEIGHTS)

    def _retire(self, buffer: FlatBuffer) -> bool:
        """Move a buffer to the host if that has room, where each rank can read it alone if they can share memory."""
        sharable, what = self._can_share(buffer.role), f"moving the {buffer.role.value} of {buffer.name} to the host"
        if buffer.tier is Tier.HOST and buffer.whole is not None:
            return True
        stays_on_disk = buffer.tier is Tier.DISK and buffer.role is not Role.WEIGHTS
        if not all(self.world.exchange(what, buffer.nbytes <= self._host_room_bytes and not stays_on_disk)):
            return False
        if sharable or buffer.tier is Tier.DEVICE:
            self.reader.wait(buffer)
            self.allocator.place(buffer, Tier.HOST, sharable, buffer.shard)
            self._replicate(buffer, buffer.layout.whole)
        self.world.exchange(what)
        return True
