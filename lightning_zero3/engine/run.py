"""Builds the parts of one run, hands each the few that it uses, and closes them in order."""

import warnings
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_zero3 import torch_private
from lightning_zero3.activations.offload import ActivationOffload
from lightning_zero3.distributed.world import World
from lightning_zero3.engine.passes import Passes
from lightning_zero3.gradients.accumulators import Accumulators
from lightning_zero3.gradients.hooks import GradientHooks
from lightning_zero3.model import bnb, whole
from lightning_zero3.model.packing import model_bytes
from lightning_zero3.model.sharded_model import ShardedModel
from lightning_zero3.model.weights import round_as_ddp_does
from lightning_zero3.ops.kernels import Kernels
from lightning_zero3.optim.fused import FusedStep
from lightning_zero3.optim.known import recipe_for
from lightning_zero3.optim.offload import OffloadOptimizer, optimizers_in_use
from lightning_zero3.optim.routes import Routes
from lightning_zero3.planning.planner import FixedPlanner, Planner
from lightning_zero3.planning.report import describe_disk
from lightning_zero3.planning.working_memory import WorkingMemory
from lightning_zero3.shards.cache import DeviceCache
from lightning_zero3.shards.placement import Options, Route, place
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage import machine
from lightning_zero3.storage.tiers import HOST, Tier
from lightning_zero3.storage.tile_streamer import TileStreamer

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Run:
    """One `fit`, `validate`, `test` or `predict`, or the life of a Fabric."""

    def __init__(
        self,
        module: nn.Module,
        options: Options,
        world: World,
        device: torch.device,
        precision: str,
        fitting: bool,
        tell: Callable[[str], None],
    ) -> None:
        """Nothing is sharded yet. `tell` gets what the user should read. Collective."""
        self._tell, self._told, self._state_dtype = tell, set[str](), options.state_dtype
        if world.rank == 0:
            torch_private.warn_if_untested()
        placement = place(options, world, device, model_bytes(module), fitting)
        store = self.store = ShardStore(world, device, placement, options.folders)
        if store.allocator.disk is not None:
            tell(describe_disk(store.allocator.disk.volume))
        with machine.running_on(placement.cpus):
            self._kernels = Kernels(_updating_devices(options, device), placement.threads)
        self.cache, self._streamer = DeviceCache(store), TileStreamer(device)
        self._accumulators = Accumulators(store, self._kernels, placement.cpus, options.gradient_dtype)
        self.hooks = GradientHooks(store, self._accumulators)
        autocast = _AUTOCAST.get(precision)
        self.model = ShardedModel(module, store, self.cache, self.hooks, options.chunk_bytes, autocast, _optimized)

        streamer = self._streamer if device.type == "cuda" and options.route is not Route.CPU else None
        self._working = WorkingMemory(store.allocator.ledger, self.cache, self.hooks, streamer)
        self._working.share_out(placement.working_bytes)
        self._activations = ActivationOffload(store, options.chunk_bytes, always=options.activations is Tier.HOST)
        self._planner = FixedPlanner(self.model, store, fitting)
        if (probe := placement.probe) is not None:
            self._planner = Planner(self.model, store, self._working, self._activations, probe, options, tell, fitting)
        parts = self._planner, self._working, self.hooks, self.model, self._activations
        self.passes = Passes(store, *parts, options.activations)
        self._routes = Routes(store, self._kernels, self._streamer, options.route)
        # The second pass uses time in which the CPU would be idle, which the CPU accelerator does not have.
        has_device = device.type != "cpu" or placement.probe is not None
        self._stores_state_late = has_device and options.route is Route.AUTO

    def shard(self, added: nn.Module) -> None:
        """Shard all that is not sharded yet. `added` is the module, or under Fabric its newest part. Collective."""
        module, store = self.model.module, self.store
        for layer in added.modules():
            bnb.pack(layer, store.device)
        self.model.shard(everywhere=True)
        module.to(store.device)  # The sharded parameters show that device, so they do not move.
        self.model.shard()  # Wrappers have been rebuilt.
        round_as_ddp_does(added)
        if unsharded := whole.whole_parameters(added):
            whole.take_first_ranks_values(unsharded, store.world)
            store.allocator.unsharded_bytes = whole.nbytes_of(whole.whole_parameters(module))
            self._tell(whole.describe(unsharded))
        self._working.share_out()
        self._planner.notice_weights()

    def offload(self, optimizer: Optimizer) -> OffloadOptimizer:
        """Make `optimizer` step on shards. Collective."""
        offloaded = OffloadOptimizer(optimizer, self._fuse, self.hooks, self._planner, self._working)
        if (description := offloaded.describe()) not in self._told:
            self._told.add(description)
            self._tell(description)
            if self._state_dtype is not None and not offloaded.is_all_fused:
                warnings.warn(f"`state_dtype` has no effect on an optimizer's own step. {description}", stacklevel=1)
        return offloaded

    def stop_planning(self) -> None:
        self._planner.close()

    def close(self, together: bool) -> None:
        """Leave the module usable on the host. Unless the ranks close `together`, nothing is exchanged or awaited."""
        if together:  # A slower rank may still be reading a gradient.
            self.store.world.exchange("the end of the run")
            self._activations.release()
        self._accumulators.close(together)
        self._streamer.close(wait=together)
        self.model.close(together)
        if together:
            self._kernels.close()

    def _fuse(self, optimizer: Optimizer) -> FusedStep | None:
        if (recipe := recipe_for(optimizer)) is None:
            return None
        parts = self._accumulators, self.cache, self._routes, self._planner
        return FusedStep(optimizer, recipe, *parts, self._stores_state_late, self._state_dtype)


def _updating_devices(options: Options, device: torch.device) -> set[torch.device]:
    if options.state is Tier.DEVICE:
        return {device}
    return {HOST} if options.state is Tier.HOST and options.route is Route.CPU else {HOST, device}


def _optimized() -> list[torch.Tensor]:
    return [p for optimizer in optimizers_in_use for group in optimizer.param_groups for p in group["params"]]
