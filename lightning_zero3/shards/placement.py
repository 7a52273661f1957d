"""Decides where things live and how much memory they may take, from the user's options and the machine."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import torch

from lightning_zero3.distributed.transport import Transport
from lightning_zero3.distributed.world import World
from lightning_zero3.storage import machine
from lightning_zero3.storage.disk import Disk
from lightning_zero3.storage.memory_probe import MemoryProbe, probe_for
from lightning_zero3.storage.streams import Streams
from lightning_zero3.storage.tiers import Role, Tier

# The cache and the data in transit take this share of a GPU's free memory, unless activations have been measured.
WORKING_SHARE = 0.1
BUFFERS_SHARE = 0.9  # Of the host, when the disk takes the rest.
CPU_WORKING_CHUNKS = 4  # The CPU accelerator has no device memory to fill, so it keeps a short window.
# The update is bound by memory, and Python runs beside it: on 16 cores, 14 threads gave a 0.40 s step and 16 a 0.44 s.
_CORES_PER_SPARE = 8


class Fetch(Enum):
    AUTO = "auto"
    SHARED = "shared"
    ALL_GATHER = "all_gather"


class Route(Enum):
    """Where state that lives on the host is updated."""

    AUTO = "auto"
    CPU = "cpu"
    STREAMED = "streamed"


@dataclass(frozen=True)
class Options:
    weights: Tier | None  # None leaves it to the planner.
    state: Tier | None
    device_bytes: int | None
    host_bytes: int | None
    chunk_bytes: int
    fetch: Fetch
    route: Route
    folders: tuple[Path, ...] = ()  # Of the disk tier.
    gradient_dtype: torch.dtype | None = None  # None sums in the masters' dtype.
    state_dtype: torch.dtype | None = None  # Likewise.
    activations: Tier | None = None


@dataclass(frozen=True)
class Placement:
    """The same on every rank of a node, the last three aside."""

    tiers: dict[Role, Tier | None]  # None for buffers that each rank moves as its planner sees fit.
    spilling: set[Role]  # Buffers that go to disk when the host is full.
    limits: dict[Tier, int]
    staging_bytes: int  # Of the host, for this rank's tiles on their way to and from disk.
    working_bytes: int  # For the device cache and data in transit together, until a planner knows better.
    shared: bool
    probe: MemoryProbe | None  # Only if there is something to plan.
    cpus: set[int]
    threads: int


class ModelBytes(NamedTuple):
    weights: int
    reclaimable: int  # Of the host: what this rank frees as its parameters are sharded.


def place(options: Options, world: World, device: torch.device, model: ModelBytes, fitting: bool) -> Placement:
    """Collective."""
    free_device = machine.free_device_bytes(device) if device.type == "cuda" else 0
    memory = machine.free_host_bytes(), model.reclaimable, free_device
    everyones = world.exchange("placement", (*memory, machine.own_cpus(), machine.cpus_near(device), str(device)))
    free_host, reclaimable, _, allowed, near, devices = zip(*(everyones[rank] for rank in world.node), strict=True)
    host_limit, ranks_on_device = min(free_host) + sum(reclaimable), max(map(devices.count, devices))
    if device.type == "cuda":
        device_limit = min(theirs[2] for theirs in everyones) // ranks_on_device
        working_bytes = int(device_limit * WORKING_SHARE)
    else:
        device_limit, working_bytes = host_limit // len(world.node), CPU_WORKING_CHUNKS * options.chunk_bytes
    if options.device_bytes is not None:
        device_limit = working_bytes = min(device_limit, options.device_bytes)
    if options.host_bytes is not None:
        host_limit = min(host_limit, options.host_bytes)

    transport = Transport(world, Streams(device))
    # Weights that never change cross no link between ranks once they are shared, so only training chooses one.
    may_choose = fitting and options.fetch is Fetch.AUTO and transport.is_nccl
    shared = not (may_choose and not world.one_node) and _shares(options, world)
    # Whole weights beside shards on several devices are a cache, whose size a planner finds too.
    is_fixed = options.weights and options.state and not (world.size > 1 and options.weights is Tier.DEVICE)
    probe = None if is_fixed else probe_for(device, ranks_on_device)
    state = options.state or (None if probe else Tier.HOST)
    shares_weights = world.size > 1 and shared
    if shares_weights and options.folders and options.weights is None and options.fetch is Fetch.AUTO:
        # Shared weights cannot spill. Half of the host leaves room for the tiles, the cache and some state.
        shares_weights = all(world.exchange("the room for shared weights", model.weights <= host_limit // 2))
    if shares_weights and may_choose and options.weights is None:
        shares_weights = not transport.gathers_faster_than_it_fetches()
    weights = options.weights or (None if probe and not shares_weights else Tier.HOST)
    tiers = dict.fromkeys(Role, state) | {Role.WEIGHTS: weights}
    spilling = _spilling(options, shares_weights)
    if state is Tier.DISK:
        tiers[Role.GRADIENTS] = Tier.HOST
    staging_bytes = Disk.share_of(host_limit // len(world.node)) if options.folders else 0
    if options.folders:  # The host is going to be filled, so all else that we do there has to fit in the budget too.
        if device.type != "cuda":  # Then the cache is in the host's memory too, and must not crowd the buffers out.
            working_bytes = min(working_bytes, host_limit // (2 * len(world.node)))
        others = staging_bytes + (0 if device.type == "cuda" else working_bytes)
        host_limit = max(0, int(host_limit * BUFFERS_SHARE) - others * len(world.node))
    cpus_by_rank = machine.follow_devices(allowed, near)
    cpus = cpus_by_rank[world.node.index(world.rank)]
    return Placement(
        tiers=tiers,
        spilling=spilling,
        staging_bytes=staging_bytes,
        limits={Tier.DEVICE: device_limit, Tier.HOST: host_limit, Tier.DISK: 0},
        working_bytes=working_bytes,
        shared=shared,
        probe=probe,
        cpus=cpus,
        threads=update_threads(cpus, cpus_by_rank),
    )


def update_threads(cpus: set[int], cpus_by_rank: Sequence[set[int]]) -> int:
    threads = machine.fair_threads(cpus, cpus_by_rank, machine.cpu_quota())
    return threads - threads // _CORES_PER_SPARE


def _spilling(options: Options, shares_weights: bool) -> set[Role]:
    roles: set[Role] = set()
    if options.folders and options.weights is None and not shares_weights:
        roles |= {Role.WEIGHTS}
    if options.folders and options.state is None:
        roles |= {Role.MASTERS, Role.GRADIENTS, Role.STATE}
    if options.state is Tier.DISK:
        roles |= {Role.GRADIENTS}  # Each step writes and reads them once, and nothing in them outlasts it.
    return roles


def _shares(options: Options, world: World) -> bool:
    if options.fetch is Fetch.ALL_GATHER:
        return False
    if world.why_no_sharing:
        problem = f"The ranks cannot share memory ({world.why_no_sharing})"
        if options.fetch is Fetch.SHARED:
            raise RuntimeError(f'{problem}, which `fetch="shared"` needs. Use `fetch="all_gather"`.')
        warnings.warn(f"{problem}, so weights are all-gathered: every rank must read the same ones.", stacklevel=1)
    return not world.why_no_sharing
