"""The plan, in words."""

from lightning_zero3.shards.allocator import Allocator
from lightning_zero3.storage.sizes import format_bytes
from lightning_zero3.storage.tiers import Role, Tier
from lightning_zero3.storage.volume import Volume


def describe_plan(allocator: Allocator, ranks: int, working_bytes: int, demand_bytes: int, host_room_bytes: int) -> str:
    used = allocator.ledger.used
    lines = [f"lightning-zero3's plan, with {format_bytes(demand_bytes)} of the device for activations and the like:"]
    for tier in allocator.ledger.tiers:
        parts = [f"{format_bytes(used[tier][role])} of {role.value}" for role in Role if used[tier][role]]
        if tier is Tier.DEVICE and allocator.unsharded_bytes:
            parts.append(f"{format_bytes(allocator.unsharded_bytes)} of unsharded weights")
        if tier is Tier.DEVICE and (used[Tier.HOST].total() or ranks > 1):
            parts.append(f"up to {format_bytes(working_bytes)} of cached weights and data in transit")
        lines.append(f"  on the {tier.value}: {', '.join(parts) or 'nothing'}")
    if not allocator.spilling and host_room_bytes < used[Tier.DEVICE].total():
        lines.append(
            f"  The host can take back only {format_bytes(max(host_room_bytes, 0))} from the device, so a batch that "
            "needs more than that besides will run out of memory."
        )
    return "\n".join(lines)


def describe_shortage(held_bytes: int) -> str:
    return (
        f"lightning-zero3 was holding {format_bytes(held_bytes)} of the device, because earlier batches like this one "
        "needed less. It has now made more room. To leave that free from the start, set `device_memory`."
    )


def describe_disk(volume: Volume) -> str:
    folders = ", ".join(
        f"{folder}{' (through the page cache)' * (folder in volume.buffered)}" for folder in volume.folders
    )
    return f"lightning-zero3's disk tier is in {folders}."
