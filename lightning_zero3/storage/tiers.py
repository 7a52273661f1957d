"""The tiers, and the ledger that keeps each within its budget."""

import errno
import weakref
from collections import Counter
from enum import Enum

import torch

from lightning_zero3.storage.sizes import format_bytes

HOST = torch.device("cpu")
TILE_NUMEL = 1 << 22  # State moves between tiers in pieces of this size, whatever the size of a parameter.


class Tier(Enum):
    DEVICE = "device"
    HOST = "host"
    DISK = "disk"


class Role(Enum):
    WEIGHTS = "weights"
    MASTERS = "masters"
    GRADIENTS = "gradients"
    STATE = "optimizer state"
    STAGING = "mirrors"
    ACTIVATIONS = "activations"


class Receipt:
    pass


class Ledger:
    """Bytes in use, by tier and role: on this rank's device, and on the host for all the ranks of this machine."""

    def __init__(self, limits: dict[Tier, int]) -> None:
        self.limits = limits
        self.used: dict[Tier, Counter[Role]] = {tier: Counter() for tier in Tier}

    @property
    def tiers(self) -> list[Tier]:
        """Those that the run has."""
        return [tier for tier in Tier if tier is not Tier.DISK or self.limits[tier]]

    def free(self, tier: Tier) -> int:
        return self.limits[tier] - self.used[tier].total()

    def require(self, tier: Tier, more: Counter[Role], elsewhere_bytes: int = 0) -> None:
        """Raise unless `tier` has room for that many more bytes, less those that can go to the device instead."""
        if more.total() <= self.free(tier) + elsewhere_bytes:
            return
        needs = self.used[tier] + more
        parts = ", ".join(f"{format_bytes(needs[role])} of {role.value}" for role in Role if needs[role])
        if tier is Tier.DISK:
            raise OSError(
                errno.ENOSPC,
                f"The model needs {format_bytes(needs.total())} on disk ({parts}), but only "
                f"{format_bytes(self.limits[tier])} is free there. Free some space, add a folder on another disk to "
                "`nvme_path`, or allow more `host_memory`.",
            )
        remedy = {
            Tier.DEVICE: 'Set `offload_optimizer` and `offload_parameters` to "cpu", or use more devices.',
            Tier.HOST: 'Freeze some parameters, or use `"auto"` for the offloads and give an `nvme_path`.',
        }
        overflow = elsewhere_bytes and (
            f"The devices can take only {format_bytes(elsewhere_bytes)} of it. Give an `nvme_path`, freeze some "
            "parameters, or use a 16-bit precision or more machines."
        )
        raise MemoryError(
            f"The model needs {format_bytes(needs.total())} of {tier.value} memory ({parts}), but only "
            f"{format_bytes(self.limits[tier])} may be used: that is `{tier.value}_memory`, or what was free if it is "
            f"not set. {overflow or remedy[tier]}"
        )

    def charge(self, tier: Tier, role: Role, nbytes: int) -> Receipt:
        """Count `nbytes` for as long as the receipt lives."""
        self.require(tier, Counter({role: nbytes}))
        self.used[tier][role] += nbytes
        weakref.finalize(receipt := Receipt(), self.used[tier].subtract, {role: nbytes}).atexit = False
        return receipt
