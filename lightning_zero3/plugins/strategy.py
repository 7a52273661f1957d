"""The strategy: DDP's launchers, collectives and hook order, with the partitioner in the place of its wrapper."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_zero3.checkpoint import masters
from lightning_zero3.optim.offload import OffloadOptimizer
from lightning_zero3.optim.unfused import sharding_new_state
from lightning_zero3.partition.construction import sharding_as_built
from lightning_zero3.partition.partitioner import Partitioner
from lightning_zero3.partition.team import Team
from lightning_zero3.partition.tensor import ShardedTensor
from lightning_zero3.planning.planner import FixedPlanner, planner_for
from lightning_zero3.planning.report import describe_disk
from lightning_zero3.plugins.checkpoints import Checkpoints
from lightning_zero3.plugins.options import read_options, read_timeout, with_folders
from lightning_zero3.plugins.precision import autocast_dtype, connect, converted
from lightning_zero3.plugins.replica import Replica
from lightning_zero3.plugins.requeue import postpone_requeue, serve_requeue
from lightning_zero3.storage import machine
from lightning_zero3.storage.tiers import Role, Tier

T = TypeVar("T")


class Zero3Strategy(DDPStrategy):
    """ZeRO-3 with offload: trains what trains under "ddp", to the same numbers, in a fraction of the GPU memory.

    Args:
        offload_parameters: Where the weights live: "cpu", "nvme", "none" for shards on the devices, or "auto" for the
            devices as far as activations leave room.
        offload_optimizer: Where gradients and optimizer state live. The values are the same.
        device_memory: The most to keep on each device, in bytes or as "40GB". By default, what activations leave;
            or, if neither offload is "auto", what is not offloaded and a tenth of the free memory. With 0, only
            what the running operator needs.
        host_memory: The most to keep in each machine's memory, in bytes or as "40GB". By default, what is free.
        chunk_size: Parameters are packed into chunks of this size, which move as one.
        nvme_path: The folder for the disk tier, or several on different disks. With "auto" it takes what overflows
            the host's memory. For "nvme" the default is `$ZERO3_NVME_PATH`, or else the Trainer's root folder.
        fetch: How a rank gets the shards of the others: "shared" memory, "all_gather", or "auto" for shared
            wherever that is possible.
        update_route: Where offloaded state is updated: on the "cpu", "streamed" through the device, or "auto" for
            both at once if that is faster.
        state_dict_type: "full" for one ordinary checkpoint file, or "sharded" for a folder in which each rank writes
            its own shards. Either is recognised on loading.
        exclude_frozen_parameters: Leave parameters that were never trained out of checkpoints, as for LoRA. The
            model that resumes must be built with the same ones.
        timeout: The longest that any rank waits for another, as a timedelta or in seconds.
        process_group_backend: As for `DDPStrategy`: "nccl" on GPUs and "gloo" on the CPU unless set.
        accelerator: Normally left to the Trainer.
        parallel_devices: Normally left to the Trainer.
        cluster_environment: Normally left to the Trainer.
        checkpoint_io: Normally left to the Trainer.
        precision_plugin: Normally left to the Trainer.
    """

    strategy_name = "zero3_offload"

    def __init__(
        self,
        *,
        offload_parameters: str = "auto",
        offload_optimizer: str = "auto",
        device_memory: int | float | str | None = None,
        host_memory: int | float | str | None = None,
        chunk_size: int | float | str = "32MiB",
        nvme_path: str | Path | list[str | Path] | None = None,
        fetch: str = "auto",
        update_route: str = "auto",
        state_dict_type: str = "full",
        exclude_frozen_parameters: bool = False,
        timeout: int | float | timedelta | None = None,
        process_group_backend: str | None = None,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        self._options = read_options(
            offload_parameters,
            offload_optimizer,
            device_memory,
            host_memory,
            chunk_size,
            nvme_path,
            fetch,
            update_route,
        )
        self._wait_limit = torch.distributed.default_pg_timeout if timeout is None else read_timeout(timeout)
        self._partitioner: Partitioner | None = None
        self._planner: FixedPlanner | None = None
        self._offloaded: dict[int, OffloadOptimizer] = {}
        self._masters: Mapping[str, Tensor] = {}  # Kept between runs, like the optimizers.
        self._team: Team | None = None  # Kept too: what is left sharded may still be asked for.
        self._failed = False
        self._checkpoints = Checkpoints(
            self, self._join_team, exclude_frozen_parameters, state_dict_type, self._wait_limit
        )
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend=process_group_backend,
            timeout=self._wait_limit,
        )

    def memory_usage(self) -> dict[str, dict[str, int]]:
        """Bytes held while it runs, by use: on this rank's "device", and this machine's "host" or "disk"."""
        if self._partitioner is None:
            return {Tier.DEVICE.value: {}, Tier.HOST.value: {}}
        used, tiers = self._partitioner.store.ledger.used, self._partitioner.store.ledger.tiers
        usage = {tier.value: {role.value: used[tier][role] for role in Role if used[tier][role]} for tier in tiers}
        if self._partitioner.cache.nbytes:
            usage[Tier.DEVICE.value]["cached weights"] = self._partitioner.cache.nbytes
        return usage

    @property
    @override
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        # None must stay None: a default of ours would silently win over `Trainer(precision=...)`.
        self._precision_plugin = plugin and converted(plugin, _device_type(self.accelerator))

    @property
    @override
    def optimizers(self) -> list[Optimizer]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        DDPStrategy.optimizers.fset(self, optimizers)  # type: ignore[attr-defined]
        self._attach_optimizers()

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.model is not None
        self._checkpoints.check_plugin()
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == TrainerFn.FITTING
        if fitting:
            self.optimizers, self.lr_scheduler_configs = [], []  # An earlier fit's state makes room for the new.
            if self._layer_sync:
                self.model = self._layer_sync.apply(self.model)
        self.precision_plugin.convert_module(self.model)

        autocast, options = autocast_dtype(self.precision_plugin), with_folders(self._options, trainer.default_root_dir)
        partitioner = self._partitioner = Partitioner(
            self.model, options, self._join_team(), self.root_device, autocast
        )
        if (disk := partitioner.store.disk) is not None:
            rank_zero_info(describe_disk(disk.volume))
        partitioner.adopt(everywhere=True)
        self.model_to_device()  # Only buffers move: the parameters show that device already.
        planner = self._planner = planner_for(partitioner, rank_zero_info, fitting)
        connect(self.precision_plugin, planner)
        self.model = replica = Replica(planner, fitting)
        replica.broadcast_buffers()
        self._checkpoints.note_first_values()

        if fitting:
            masters.restore(partitioner.module, self._masters)
            self._masters = {}
            self.setup_optimizers(trainer)
            sums = self.world_size > 1 or trainer.accumulate_grad_batches > 1
            needs = sum((offloaded.needs(sums) for offloaded in self._offloaded.values()), Counter[Role]())
            partitioner.store.require(Role.STATE, needs)
        self.setup_precision_plugin()

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        with sharding_new_state(self._partitioner) if self._partitioner else nullcontext():
            super().setup_optimizers(trainer)

    @override
    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if id(optimizer) not in self._offloaded:  # It was put into `trainer.optimizers` in place.
            self._attach_optimizers()
        self._checkpoints.note_what_is_trained()
        return super().optimizer_step(optimizer, *args, **kwargs)

    @override
    def on_train_start(self) -> None:
        postpone_requeue(self.cluster_environment)

    @override
    def on_validation_start(self) -> None:
        if isinstance(self.model, Replica) and self.model.fitting:  # The sanity check comes before training starts.
            postpone_requeue(self.cluster_environment)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        with self._checkpoints.in_the_foreground():
            serve_requeue(self.cluster_environment, self._join_team)

    @contextmanager
    @override
    def block_backward_sync(self) -> Iterator[None]:
        with self.model.no_sync() if isinstance(self.model, Replica) else nullcontext():
            yield

    @contextmanager
    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with super().tensor_init_context(empty_init), sharding_as_built(self._join_team, self._options.chunk_bytes):
            yield

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._meet("a barrier")
        super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        self._meet("a broadcast")
        return super().broadcast(obj, src)

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if isinstance(tensor, Tensor):
            tensor = tensor.clone() if isinstance(tensor, ShardedTensor) else tensor
            self._meet("a reduction", group)
        return super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        tensor = tensor.clone() if isinstance(tensor, ShardedTensor) else tensor
        self._meet("an all-gather", group)
        return super().all_gather(tensor, group, sync_grads)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        ledger = self._partitioner.store.ledger if self._partitioner else None
        room_bytes = min(ledger.free(Tier.HOST), machine.free_host_bytes()) if ledger else None
        self._checkpoints.save(checkpoint, self._all_masters(), filepath, storage_options, room_bytes)

    @override
    def remove_checkpoint(self, filepath: str | Path) -> None:
        self._checkpoints.remove(filepath)

    @override
    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        return self._checkpoints.load(checkpoint_path, weights_only)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._checkpoints.restore_module(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._checkpoints.restore_optimizers(checkpoint, self._offloaded)

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._failed = True
        team, self._team = self._team, None
        if team is not None:
            team.give_up(exception)

    @override
    def teardown(self) -> None:
        self._checkpoints.finish_saving(quietly=self._failed)  # If it raises, Lightning calls us again.
        together, self._failed = not self._failed or self.world_size == 1, False
        planner, self._planner = self._planner, None
        if planner is not None:
            planner.close()
        self._masters = self._all_masters()
        partitioner, self._partitioner = self._partitioner, None
        while self._offloaded:
            self._offloaded.popitem()[1].detach()
        if partitioner is not None:
            self.model = partitioner.module
            partitioner.close(together)
        super().teardown()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Our names come from plugins/registration.py, and DDP's must not be registered for this class."""

    def _join_team(self) -> Team:
        if self._team is None:
            if self.world_size > 1 and not torch.distributed.is_initialized():  # Inside `trainer.init_module()`.
                assert self.launcher is not None
                with isolate_rng():  # Connecting resets the seed, and a model is half built.
                    self.launcher.launch(self.setup_environment)
            self._team = Team(self.global_rank, self.world_size, self.node_rank, self._wait_limit)
        return self._team

    def _meet(self, collective: str, group: Any = None) -> None:
        """Before Lightning's own collectives, in which a rank would not notice a failed peer or a lone writer."""
        if self._team is not None and group in (None, torch.distributed.group.WORLD):
            self._team.meet(f"{collective} of Lightning's")

    def _attach_optimizers(self) -> None:
        if self._planner is None or not isinstance(self.model, Replica) or not self.model.fitting:
            return
        present = {id(optimizer): optimizer for optimizer in self.optimizers}
        for key in self._offloaded.keys() - present.keys():
            self._offloaded.pop(key).detach()
        for key, optimizer in present.items():
            if key not in self._offloaded:
                self._offloaded[key] = OffloadOptimizer(optimizer, self._planner)

    def _all_masters(self) -> Mapping[str, Tensor]:
        return {**self._masters, **(self._partitioner.masters() if self._partitioner else {})}


def _device_type(accelerator: Accelerator | None) -> str | None:
    if accelerator is None:
        return None
    if not isinstance(accelerator, CPUAccelerator | CUDAAccelerator):
        raise ValueError(
            f"`Zero3Strategy` runs on CUDA and on the CPU, not with {type(accelerator).__name__}. "
            'Pass `Trainer(accelerator="cuda")` or `"cpu"`.'
        )
    return "cuda" if isinstance(accelerator, CUDAAccelerator) else "cpu"
