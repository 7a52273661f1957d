"""Where a parameter's values are between its making and its packing into a chunk.

They are cut among the ranks. As under DDP, rank 0's values are the ones that count. So a write by rank 0 is stored
whether or not the others make it too, and a write by another rank is not.
"""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lightning_zero3.distributed.channel import Request
from lightning_zero3.distributed.world import World
from lightning_zero3.shards.placement import BUFFERS_SHARE
from lightning_zero3.storage import host, machine
from lightning_zero3.storage.disk import Disk
from lightning_zero3.storage.staging import Shard, copy
from lightning_zero3.storage.tiers import HOST, Ledger, Role, Tier
from lightning_zero3.tensor.layout import Layout
from lightning_zero3.tensor.source import Backing


class InitShard(Backing):
    copies_lazily = True

    def __init__(self, world: World, name: str, numel: int, dtype: torch.dtype, in_file: Tensor | None) -> None:
        """With `in_file`, which every rank must give alike, the values stay in their file until they are written."""
        self._world, self._name, self._numel, self.dtype = world, name, numel, dtype
        self._layout, self._address = Layout.of([numel], world.size), world.channel.register(self)
        self.nbytes = self._layout.shard_numel * dtype.itemsize
        self.has_left = False  # Then `_whole` is this rank's own, and the ranks have nothing more to do with it.
        self._whole, self._outgoing = in_file, torch.empty(0, dtype=dtype, device=HOST)
        self._shard: Shard = self._outgoing
        self._disk: Disk | None = None

    @property
    def host_bytes(self) -> int:
        return self._shard.nbytes if isinstance(self._shard, Tensor) else 0

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if (whole := self._whole) is None:
            (whole,) = self._world.channel.ask(f"a read of {self._name}", Request(self._address, ("read",)))
        return whole[: self._numel].to(device).to(dtype)

    def write(self, values: Tensor) -> bool:
        if self.has_left:
            return False
        if self._world.rank == 0:
            self._outgoing = values
        self._world.channel.ask(
            f"a write to {self._name}", Request(self._address if self._world.rank == 0 else None, ("write",))
        )
        return True

    def serve(self, askers: Mapping[str, Sequence[int]], in_step: bool) -> dict[str, Tensor | None]:
        return {
            action: self._gather(ranks) if action == "read" else self._scatter() for action, ranks in askers.items()
        }

    def leave(self) -> None:
        """Give each rank all of the values. Collective."""
        self._whole, self.has_left = self.read(self.dtype, HOST), True
        self._shard, self._disk = self._outgoing, None

    def keep_on(self, disk: Disk) -> None:
        with self._world.channel.lock:  # The read server may be serving it.
            self._disk = disk
            self._keep(self._shard)

    def _keep(self, shard: Shard) -> None:
        if self._disk is not None and isinstance(shard, Tensor) and len(shard):
            shard = self._disk.empty(len(shard), self.dtype).copy_(shard)
        self._shard = shard

    def _gather(self, readers: Sequence[int]) -> Tensor:
        channel, what, own = self._world.channel, f"a read of {self._name}", self._shard
        if not isinstance(own, Tensor):
            copy(own := host.empty(len(own), self.dtype), self._shard)
        if len(readers) == self._world.size:
            return channel.gather(own, what)
        return channel.gather_to(readers, own, [len(own)] * self._world.size, what)

    def _scatter(self) -> Tensor | None:
        with torch.inference_mode(False):
            whole = host.empty(self._layout.whole.numel, self.dtype)  # Untouched on other ranks.
            host.fill(whole[: len(self._outgoing)], self._outgoing)
            self._keep(self._world.channel.scatter(whole, f"a write to {self._name}"))
        self._whole, self._outgoing = None, whole.new_empty(0)
        return None


class InitMemory:
    """Keeps a rank's `InitShard`s on the host, and all of them on disk once the model has outgrown the host's budget.

    Chunks are going to fill that budget, in another order, so what stayed on the host would add to it.
    """

    def __init__(self, budget_bytes: int | None, find_folders: Callable[[], Sequence[Path]] | None) -> None:
        """`find_folders` is None if there is no disk tier."""
        self._budget_bytes = min(machine.free_host_bytes(), sys.maxsize if budget_bytes is None else budget_bytes)
        self._find_folders, self._ledger = find_folders, Ledger({Tier.HOST: sys.maxsize})
        self._receipts: weakref.WeakKeyDictionary[InitShard, object] = weakref.WeakKeyDictionary()
        self._disk: Disk | None = None

    @property
    def can_spill(self) -> bool:
        return self._find_folders is not None

    def admit(self, shard: InitShard, ranks: int) -> None:
        """Call before its first write. `ranks` are those of this machine."""
        self._receipts[shard] = self._ledger.charge(Tier.HOST, Role.WEIGHTS, shard.nbytes * ranks)
        if self._disk is not None:
            shard.keep_on(self._disk)
        elif self._find_folders and self._ledger.used[Tier.HOST].total() > BUFFERS_SHARE * self._budget_bytes:
            staging_bytes = Disk.share_of(self._budget_bytes // ranks)
            self._disk = Disk(self._find_folders(), HOST, machine.own_cpus(), staging_bytes)
            for each in list(self._receipts):
                each.keep_on(self._disk)


def gather_init_shards(world: World) -> None:
    """Gather the parameters that were sharded while built but are not in the module. Collective."""
    handlers = world.channel.handlers.items()
    left = {address: each for address, each in handlers if isinstance(each, InitShard) and not each.has_left}
    for address in sorted(set.intersection(*world.exchange("the end of building", set(left)))):
        left[address].leave()
