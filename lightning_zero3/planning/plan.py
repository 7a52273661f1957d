"""Which groups live on the device. Pure.

A chunk whose state is on the device is updated there at once, while a cached weight only saves a copy that compute
mostly hides. So whole chunks come first, unless a weight would be fetched many times for each update.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class Claim(NamedTuple):
    """What one group asks of the device, in bytes of one rank."""

    nbytes: int  # What can be in either tier.
    cached_if_kept: int = 0  # Weights that should stay in the cache, if the group is on the device,
    cached_if_offloaded: int = 0  # and if it is not.


def count_kept(claims: Sequence[Claim], device_bytes: int, host_bytes: int) -> int:
    """How many of the `claims`, which come in order of merit, get the device.

    As many as fit beside the cached weights; and more, if the host cannot hold the rest.
    """
    spare = device_bytes - sum(claim.cached_if_offloaded for claim in claims)
    costs = accumulate(claim.nbytes + claim.cached_if_kept - claim.cached_if_offloaded for claim in claims)
    kept = next((count for count, cost in enumerate(costs) if cost > spare), len(claims))
    offloaded_bytes = sum(claim.nbytes for claim in claims[kept:])
    while kept < len(claims) and offloaded_bytes > host_bytes:
        offloaded_bytes -= claims[kept].nbytes
        kept += 1
    return kept
