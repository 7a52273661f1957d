"""What the Trainer's strategy and Fabric's both drive: the ranks, the optimizers and the life of each run."""

import atexit
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero3.distributed.world import World
from lightning_zero3.engine.options import with_folders
from lightning_zero3.engine.run import Run
from lightning_zero3.model.construction import sharding_as_built
from lightning_zero3.model.init_shard import InitMemory
from lightning_zero3.model.parameter import masters_of
from lightning_zero3.optim.offload import OffloadOptimizer
from lightning_zero3.shards.placement import Options
from lightning_zero3.storage import machine
from lightning_zero3.storage.tiers import Role, Tier
from lightning_zero3.tensor.sharded import Bindable


class Engine:
    def __init__(self, options: Options, timeout: timedelta, connect: Callable[[], tuple[int, int, int]]) -> None:
        """`connect` connects the ranks if need be, and returns this one's rank, their number and its node's rank."""
        self.options, self.timeout, self._connect = options, timeout, connect
        self.run: Run | None = None
        self.offloaded: dict[int, OffloadOptimizer] = {}
        self.kept_masters: Mapping[str, Tensor] = {}  # Kept between runs, like the optimizers.
        self._world: World | None = None  # Kept too: what is left sharded may still be asked for.
        self._init_memory: InitMemory | None = None  # From the first building until the run opens.
        self.has_failed = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as of a callback that refers to its Trainer, has no part in any run."""
        return vars(self) | {"run": None, "offloaded": {}, "_world": None, "_init_memory": None}

    def join_world(self) -> World:
        if self._world is None:
            self._world = World(*self._connect(), self.timeout)
            if self._world.size > 1:
                atexit.register(_end_together, weakref.ref(self._world))  # It runs before Lightning ends the group.
        return self._world

    def building(self, root_folder: str) -> AbstractContextManager[None]:
        """Shard parameters as they are made within the block."""
        options = self.options
        if self._init_memory is None:
            has_folders = bool(options.folders) or Tier.DISK in (options.weights, options.state)
            has_disk = has_folders and options.weights in (None, Tier.DISK)
            find_folders = (lambda: with_folders(options, root_folder).folders) if has_disk else None
            self._init_memory = InitMemory(options.host_bytes, find_folders)
        return sharding_as_built(self.join_world, self._init_memory, options.chunk_bytes)

    @contextmanager
    def guarding(self, collective: str, value: Any = None, group: Any = None) -> Iterator[Any]:
        """Guard a collective of Lightning's, in which a failed peer would go unnoticed. Yields `value`, unsharded."""
        plain = value.clone() if isinstance(value, Bindable) else value
        world = self._world if group in (None, torch.distributed.group.WORLD) else None
        with nullcontext() if world is None else world.on_default_group(f"{collective} of Lightning's"):
            yield plain

    def open(
        self,
        module: nn.Module,
        device: torch.device,
        precision: str,
        root_folder: str,
        fitting: bool,
        tell: Callable[[str], None],
    ) -> Run:
        """Begin a run. Nothing is sharded yet. Collective."""
        options, self._init_memory = with_folders(self.options, root_folder), None
        self.run = Run(module, options, self.join_world(), device, precision, fitting, tell)
        return self.run

    @property
    def optimizers(self) -> list[Optimizer]:
        return [offloaded.optimizer for offloaded in self.offloaded.values()]

    def attach(self, optimizers: Iterable[Optimizer]) -> None:
        """Serve these optimizers, and no others. Collective."""
        assert self.run is not None
        present = {id(optimizer): optimizer for optimizer in optimizers}
        for key in self.offloaded.keys() - present.keys():
            self.offloaded.pop(key).detach()
        for key, optimizer in present.items():
            if key not in self.offloaded:
                self.offloaded[key] = self.run.offload(optimizer)

    def require_room(self, optimizers: Iterable[Optimizer], accumulating: bool) -> None:
        """Raise unless what their first steps will make fits the budgets."""
        assert self.run is not None
        sums = accumulating or self.run.store.world.size > 1
        needs = sum((self.offloaded[id(optimizer)].needs(sums) for optimizer in optimizers), Counter[Role]())
        self.run.store.allocator.require(Role.STATE, needs)
        self.run.store.allocator.first_step_bytes = needs.total()

    def masters(self) -> Mapping[str, Tensor]:
        return {**self.kept_masters, **(masters_of(self.run.model.module) if self.run else {})}

    def snapshot_room_bytes(self) -> int | None:
        """Return the host memory that a copy of a checkpoint may take. None outside a run: nobody would await it."""
        if self.run is None:
            return None
        return min(self.run.store.allocator.ledger.free(Tier.HOST), machine.free_host_bytes())

    def memory_usage(self) -> dict[str, dict[str, int]]:
        if self.run is None:
            return {Tier.DEVICE.value: {}, Tier.HOST.value: {}}
        used, tiers = self.run.store.allocator.ledger.used, self.run.store.allocator.ledger.tiers
        usage = {tier.value: {role.value: used[tier][role] for role in Role if used[tier][role]} for tier in tiers}
        if self.run.cache.nbytes:
            usage[Tier.DEVICE.value]["cached weights"] = self.run.cache.nbytes
        if unsharded_bytes := self.run.store.allocator.unsharded_bytes:
            usage[Tier.DEVICE.value]["unsharded weights"] = unsharded_bytes
        return usage

    def abort(self, error: BaseException) -> None:
        self.has_failed = True
        world, self._world = self._world, None
        if world is not None:
            world.abort(error)

    def close(self) -> None:
        """End the run, and leave the module usable. After a failure, nothing is exchanged or awaited."""
        has_failed, self.has_failed = self.has_failed, False
        if self.run is not None:
            self.run.stop_planning()
        self.kept_masters = self.masters()
        run, self.run = self.run, None
        while self.offloaded:
            self.offloaded.popitem()[1].detach()
        if run is not None:
            run.close(together=not has_failed or run.store.world.size == 1)


def _end_together(reference: "weakref.ref[World]") -> None:
    """Wait for all ranks at exit. Rank 0 may go on alone to save the model, and need this rank's shards."""
    if (world := reference()) is None or not torch.distributed.is_initialized():
        return
    if (uncaught := getattr(sys, "last_value", None)) is not None:
        world.abort(uncaught)
    elif world.channel.has_read_server:
        with suppress(RuntimeError, TimeoutError):  # A rank that still needs this one raises by itself.
            world.exchange("the end of the program")
