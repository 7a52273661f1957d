"""Reads a GPU's memory from torch's allocator. It resets none of its statistics, which are also the user's."""

from typing import NamedTuple

import torch

from lightning_zero3 import torch_private


class Reading(NamedTuple):
    allocated_bytes: int
    peak_bytes: int  # Since the process began, or the user last reset it.
    retries: int  # How often the allocator has had to empty its cache to find a block, which stalls the device.


class MemoryProbe:
    def __init__(self, device: torch.device, ranks_on_device: int) -> None:
        self._device, self._ranks_on_device = device, ranks_on_device
        self._users_settings: str | None = None  # The allocator's, while ours are in force.

    def capacity_bytes(self) -> int:
        """The most that torch can have allocated in this process, given what others hold now."""
        free, total = torch.cuda.mem_get_info(self._device)
        share = min(torch.cuda.get_per_process_memory_fraction(self._device), 1 / self._ranks_on_device)
        reserved = torch.cuda.memory_stats_as_nested_dict(self._device)["reserved_bytes"]["all"]["current"]
        return min(free + reserved, int(total * share))

    def read(self) -> Reading:
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)  # The flat form takes several times as long.
        allocated = stats["allocated_bytes"]["all"]
        return Reading(allocated["current"], allocated["peak"], stats["num_alloc_retries"])

    def release_unused(self) -> None:
        """Call before allocating for good. A lasting block in an old segment would keep the rest of it from others."""
        torch.cuda.empty_cache()

    def avoid_gaps(self) -> None:
        """Turn on the allocator's expandable segments until `close`, unless the user has decided that.

        Otherwise one cached weight in a freed activation's segment keeps all of it from any larger request.
        """
        if torch.cuda.get_allocator_backend() != "native":
            return
        if "expandable_segments" not in (settings := torch_private.allocator_settings()):
            self._users_settings = settings
            torch_private.set_allocator_settings(settings, "expandable_segments:True")

    def close(self) -> None:
        if self._users_settings is not None:
            torch_private.set_allocator_settings(self._users_settings, "expandable_segments:False")
            torch_private.set_allocator_settings(self._users_settings)
            self._users_settings = None


def probe_for(device: torch.device, ranks_on_device: int) -> MemoryProbe | None:
    """None on the CPU, which has no memory of its own to fill."""
    return MemoryProbe(device, ranks_on_device) if device.type == "cuda" else None
