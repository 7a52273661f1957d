"""Decides where things live and how much memory they may take, from the user's options and the machine."""

import warnings
from dataclasses import dataclass
from enum import Enum

import torch

from lightning_zero3.partition.team import Team
from lightning_zero3.storage import machine
from lightning_zero3.storage.tiers import Tier

# By default the cache and the gradients in transit take this share of a GPU's free memory. The rest is left to
# activations, which we do not measure.
_WORKING_SHARE = 0.1
_CPU_WORKING_CHUNKS = 4  # The CPU accelerator has no device memory to fill, so it keeps a short window.
# The update is bound by memory, and Python runs beside it: on 16 cores, 14 threads gave a 0.40 s step and 16 a 0.44 s.
_CORES_PER_SPARE = 8


class Fetch(Enum):
    AUTO = "auto"
    SHARED = "shared"
    ALL_GATHER = "all_gather"


@dataclass(frozen=True)
class Options:
    weights: Tier
    state: Tier
    device_bytes: int | None
    host_bytes: int | None
    chunk_bytes: int
    fetch: Fetch


@dataclass(frozen=True)
class Placement:
    """The same on every rank of a node, `threads` aside."""

    limits: dict[Tier, int]
    working_bytes: int  # The most for the device cache and the gradients in transit together.
    shared: bool
    threads: int


def place(options: Options, team: Team, device: torch.device, reclaimable_host_bytes: int) -> Placement:
    """`reclaimable_host_bytes` is what this rank frees as its parameters are sharded. Collective."""
    free_device = machine.free_device_bytes(device) if device.type == "cuda" else 0
    own = (machine.free_host_bytes(), reclaimable_host_bytes, free_device, machine.own_cpus(), str(device))
    everyones = team.meet("placement", own)
    free_host, reclaimable, _, cpus, devices = zip(*(everyones[rank] for rank in team.node), strict=True)
    host_limit = min(free_host) + sum(reclaimable)
    if device.type == "cuda":
        device_limit = min(theirs[2] for theirs in everyones) // max(map(devices.count, devices))
        working_bytes = int(device_limit * _WORKING_SHARE)
    else:
        device_limit, working_bytes = host_limit // len(team.node), _CPU_WORKING_CHUNKS * options.chunk_bytes
    if options.device_bytes is not None:
        device_limit = working_bytes = min(device_limit, options.device_bytes)
    if options.host_bytes is not None:
        host_limit = min(host_limit, options.host_bytes)
    threads = machine.fair_threads(machine.own_cpus(), cpus, machine.cpu_quota())
    return Placement(
        limits={Tier.DEVICE: device_limit, Tier.HOST: host_limit},
        working_bytes=working_bytes,
        shared=_shares(options, team),
        threads=threads - threads // _CORES_PER_SPARE,
    )


def _shares(options: Options, team: Team) -> bool:
    if options.fetch is Fetch.ALL_GATHER:
        return False
    if team.why_no_sharing:
        problem = f"The ranks cannot share memory ({team.why_no_sharing})"
        if options.fetch is Fetch.SHARED:
            raise RuntimeError(f'{problem}, which `fetch="shared"` needs. Use `fetch="all_gather"`.')
        warnings.warn(f"{problem}, so weights are all-gathered: every rank must read the same ones.", stacklevel=1)
    return not team.why_no_sharing
