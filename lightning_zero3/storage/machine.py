"""What this process may really use: the machine's memory and CPUs, less what its cgroups withhold."""

import math
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

CGROUP_ROOT = Path("/sys/fs/cgroup")
PCI_DEVICES = Path("/sys/bus/pci/devices")
OWN_CGROUPS = Path("/proc/self/cgroup")


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory"):
        for limit, usage, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with suppress(OSError, ValueError):  # The other version of cgroups, or "max".
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                reclaimable = sum(int(stats.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                free = min(free, int((folder / limit).read_text()) - int((folder / usage).read_text()) + reclaimable)
    return max(free, 0)


def free_device_bytes(device: torch.device) -> int:
    """What torch could still allocate on a GPU."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def cpu_quota() -> float:
    """How many CPUs' worth of time the cgroups allow."""
    quota = math.inf
    for folder in _cgroup_folders("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                time_us, period_us = map(int, " ".join((folder / name).read_text() for name in files).split())
                if time_us > 0:
                    quota = min(quota, time_us / period_us)
    return quota


def own_cpus() -> set[int]:
    return os.sched_getaffinity(0)


def cpus_near(device: torch.device) -> set[int]:
    """Return the CPUs of the GPU's NUMA node, or none if that is not known."""
    if device.type == "cuda":
        card: Any = torch.cuda.get_device_properties(device)
        return read_cpu_list(f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0")
    return set()


def read_cpu_list(pci_address: str) -> set[int]:
    with suppress(OSError, ValueError):
        ranges = [part.split("-") for part in (PCI_DEVICES / pci_address / "local_cpulist").read_text().split(",")]
        return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}
    return set()


def follow_devices(allowed_by_rank: Sequence[set[int]], near_by_rank: Sequence[set[int]]) -> Sequence[set[int]]:
    """Narrow each rank's CPUs to those near its GPU, unless some CPUs and their memory bandwidth would go unused."""
    narrowed = [allowed & near for allowed, near in zip(allowed_by_rank, near_by_rank, strict=True)]
    return narrowed if all(narrowed) and set.union(*narrowed) == set.union(*allowed_by_rank) else allowed_by_rank


@contextmanager
def running_on(cpus: Collection[int]) -> Iterator[None]:
    """Threads that are started meanwhile stay on those CPUs."""
    before = own_cpus()
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def fair_threads(cpus: Collection[int], cpus_by_rank: Sequence[Collection[int]], quota: float) -> int:
    """Return how many threads this rank should use, given the CPUs of every rank on the machine, itself included."""
    users = Counter(cpu for theirs in cpus_by_rank for cpu in theirs)
    share = round(sum(1 / users[cpu] for cpu in cpus), 6)
    return max(1, int(min(share, quota * share / len(users))))


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, in v1 and v2. A limit on any of them applies."""
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUP_ROOT / (controller if controllers else "") / part for part in (own, *own.parents))
