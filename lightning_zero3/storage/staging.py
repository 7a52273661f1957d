"""Work on a shard, whichever tier it is in. With these, code above needs no branch for the disk."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from lightning_zero3.storage.disk import Extent
from lightning_zero3.storage.tiers import TILE_NUMEL

Shard = Tensor | Extent  # Flat.
T = TypeVar("T")


def tiles_of(shards: Sequence[Shard]) -> Iterator[list[Shard]]:
    """Shards of one length, side by side, in pieces that `staged` can take."""
    on_disk = (shard.disk.tile_bytes // shard.dtype.itemsize for shard in shards if isinstance(shard, Extent))
    numel = min([TILE_NUMEL, *on_disk])
    return ([shard[start : start + numel] for shard in shards] for start in range(0, len(shards[0]), numel))


def pieces_for_gpu(shards: Sequence[Shard]) -> Iterable[Sequence[Shard]]:
    """As `tiles_of`, but whole if all are on a GPU, where a tile's kernels would end sooner than they are launched."""
    return [shards] if all(isinstance(shard, Tensor) and shard.is_cuda for shard in shards) else tiles_of(shards)


def map_tiles(job: Callable[..., T], shards: Sequence[Shard]) -> list[T]:
    """`job(*tiles)` for each of `tiles_of(shards)`. Several run at once if that keeps a disk busy."""
    jobs = [partial(job, *tiles) for tiles in tiles_of(shards)]
    disk = next((shard.disk for shard in shards if isinstance(shard, Extent)), None)
    return [each() for each in jobs] if disk is None else disk.run_all(jobs)


def copy(target: Shard, source: Shard) -> None:
    """As `Tensor.copy_`."""
    if isinstance(source, Tensor):
        target.copy_(source)
    elif isinstance(target, Tensor):
        source.read_into(target)
    else:
        for target_tile, tile in tiles_of([target, source]):
            with staged([tile], None, write_back=False) as (values,):
                target_tile.copy_(values)


@contextmanager
def staged(
    tiles: Sequence[Shard], device: torch.device | None, write_back: bool, read: bool = True
) -> Iterator[list[Tensor]]:
    """The tiles themselves where they are on `device`, and copies of the others. It blocks, so it suits a worker.

    With no device, any memory will do.
    """
    with ExitStack() as stack:
        copies = []
        for tile in tiles:
            if isinstance(tile, Tensor) and device in (None, tile.device):
                copies.append(tile)
                continue
            to_host = device is None or device.type == "cpu"
            if isinstance(tile, Extent) and to_host:
                copies.append(stack.enter_context(tile.disk.tile_for(tile)))
            else:
                copies.append(torch.empty(len(tile), dtype=tile.dtype, device=device, pin_memory=to_host))
            if read:
                copy(copies[-1], tile)
        yield copies
        for tile, nearby in zip(tiles, copies, strict=True):
            if write_back and nearby is not tile:
                tile.copy_(nearby)


def write_shards(shards: Sequence[Shard], values: Tensor, assign: Callable[..., object] | None) -> None:
    """Store `values` in one shard by a copy, or in several by `assign(values, *tiles)`, which may read the tiles."""
    if assign is None:
        copy(shards[0], values)
    else:
        for values_tile, *tiles in pieces_for_gpu([values, *shards]):
            with staged(tiles, None, write_back=True) as nearby:
                assign(values_tile, *nearby)
