"""What the Trainer's strategy and Fabric's both drive: the team, and the life of each run. It knows no Lightning."""

import atexit
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero3.optim.offload import OffloadOptimizer
from lightning_zero3.partition.construction import sharding_as_built
from lightning_zero3.partition.partitioner import Partitioner, masters_of
from lightning_zero3.partition.placement import Options
from lightning_zero3.partition.team import Team
from lightning_zero3.partition.tensor import ShardedTensor
from lightning_zero3.planning.planner import FixedPlanner, planner_for
from lightning_zero3.planning.report import describe_disk
from lightning_zero3.plugins.options import with_folders
from lightning_zero3.storage import machine
from lightning_zero3.storage.tiers import Role, Tier

T = TypeVar("T")

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Engine:
    def __init__(self, options: Options, timeout: timedelta, connect: Callable[[], tuple[int, int, int]]) -> None:
        """`connect` sees that the ranks are connected, and gives this one's rank, their number and its node's rank."""
        self.options, self.timeout, self._connect = options, timeout, connect
        self.partitioner: Partitioner | None = None
        self.planner: FixedPlanner | None = None
        self.offloaded: dict[int, OffloadOptimizer] = {}
        self.kept_masters: Mapping[str, Tensor] = {}  # Kept between runs, like the optimizers.
        self._team: Team | None = None  # Kept too: what is left sharded may still be asked for.
        self.has_failed = False

    def join_team(self) -> Team:
        if self._team is None:
            self._team = Team(*self._connect(), self.timeout)
            if self._team.size > 1:
                atexit.unregister(_end_together)
                atexit.register(_end_together, weakref.ref(self._team))  # It runs before Lightning ends the group.
        return self._team

    def building(self) -> AbstractContextManager[None]:
        """Parameters that are made within are sharded at once."""
        return sharding_as_built(self.join_team, self.options.chunk_bytes)

    def before(self, collective: str, value: T = None, group: Any = None) -> T:  # type: ignore[assignment]
        """Call before Lightning's own collectives, in which a rank would not notice a failed peer or a lone writer."""
        plain: Any = value.clone() if isinstance(value, ShardedTensor) else value
        if self._team is not None and group in (None, torch.distributed.group.WORLD):
            self._team.meet(f"{collective} of Lightning's")
        return plain

    def open(
        self, module: nn.Module, device: torch.device, precision: str, root_folder: str, tell: Callable[[str], None]
    ) -> Partitioner:
        """Begin a run. Nothing is sharded yet. Collective."""
        options = with_folders(self.options, root_folder)
        self.partitioner = Partitioner(module, options, self.join_team(), device, _AUTOCAST.get(precision))
        if (disk := self.partitioner.store.disk) is not None:
            tell(describe_disk(disk.volume))
        return self.partitioner

    def shard(self, tell: Callable[[str], None], fitting: bool) -> FixedPlanner:
        """Shard all of the module that is not sharded yet. Collective."""
        assert self.partitioner is not None
        self.partitioner.adopt(everywhere=True)
        self.partitioner.module.to(self.partitioner.device)  # Only buffers move: the parameters show that device.
        self.planner = self.planner or planner_for(self.partitioner, tell, fitting)
        self.planner.notice_weights()
        return self.planner

    @property
    def optimizers(self) -> list[Optimizer]:
        return [offloaded.optimizer for offloaded in self.offloaded.values()]

    def attach(self, optimizers: Iterable[Optimizer]) -> None:
        """Serve these optimizers, and no others. Collective."""
        assert self.planner is not None
        present = {id(optimizer): optimizer for optimizer in optimizers}
        for key in self.offloaded.keys() - present.keys():
            self.offloaded.pop(key).detach()
        for key, optimizer in present.items():
            if key not in self.offloaded:
                self.offloaded[key] = OffloadOptimizer(optimizer, self.planner)

    def require_room(self, optimizers: Iterable[Optimizer], accumulating: bool) -> None:
        """Raise unless what their first steps will make fits the budgets."""
        assert self.partitioner is not None
        sums = accumulating or self.partitioner.team.size > 1
        needs = sum((self.offloaded[id(optimizer)].needs(sums) for optimizer in optimizers), Counter[Role]())
        self.partitioner.store.require(Role.STATE, needs)

    def masters(self) -> Mapping[str, Tensor]:
        return {**self.kept_masters, **(masters_of(self.partitioner.module) if self.partitioner else {})}

    def snapshot_room_bytes(self) -> int | None:
        """The host memory that a copy of a checkpoint may take. None, outside a run: nobody would wait for it."""
        if self.partitioner is None:
            return None
        return min(self.partitioner.store.ledger.free(Tier.HOST), machine.free_host_bytes())

    def memory_usage(self) -> dict[str, dict[str, int]]:
        if self.partitioner is None:
            return {Tier.DEVICE.value: {}, Tier.HOST.value: {}}
        used, tiers = self.partitioner.store.ledger.used, self.partitioner.store.ledger.tiers
        usage = {tier.value: {role.value: used[tier][role] for role in Role if used[tier][role]} for tier in tiers}
        if self.partitioner.cache.nbytes:
            usage[Tier.DEVICE.value]["cached weights"] = self.partitioner.cache.nbytes
        return usage

    def give_up(self, error: BaseException) -> None:
        self.has_failed = True
        team, self._team = self._team, None
        if team is not None:
            team.give_up(error)

    def close(self) -> None:
        """End the run, and leave the module usable. After a failure, nothing is exchanged or awaited."""
        has_failed, self.has_failed = self.has_failed, False
        planner, self.planner = self.planner, None
        if planner is not None:
            planner.close()
        self.kept_masters = self.masters()
        partitioner, self.partitioner = self.partitioner, None
        while self.offloaded:
            self.offloaded.popitem()[1].detach()
        if partitioner is not None:
            partitioner.close(together=not has_failed or partitioner.team.size == 1)


def _end_together(reference: "weakref.ref[Team]") -> None:
    """At exit. Rank 0 may go on alone to save or try the model, and may need this rank's shards for that."""
    if (team := reference()) is None or not torch.distributed.is_initialized():
        return
    if (uncaught := getattr(sys, "last_value", None)) is not None:
        team.give_up(uncaught)
    elif team.has_deputy:
        with suppress(RuntimeError, TimeoutError):  # A rank that still needs this one raises by itself.
            team.meet("the end of the program")
