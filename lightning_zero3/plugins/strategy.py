"""The strategy: DDP's launchers, collectives and hook order, with sharded parameters in the place of its wrapper."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_zero3.checkpoint import extension, masters
from lightning_zero3.compat.run import ConfiguredRun
from lightning_zero3.engine.engine import Engine
from lightning_zero3.engine.options import check_precision, read_options, read_start_method, read_timeout
from lightning_zero3.engine.step_wrapper import StepWrapper
from lightning_zero3.optim.unfused import sharding_new_state
from lightning_zero3.plugins.averaging import averages_off_the_device, shard_averages
from lightning_zero3.plugins.checkpoints import Checkpoints
from lightning_zero3.plugins.finders.rate_finder import RateFinder
from lightning_zero3.plugins.finders.tuning import allow_tuner_on_one_device, batch_size_finder_allowed, check_finders
from lightning_zero3.plugins.launching import device_type_of, prepare_start
from lightning_zero3.plugins.lightning_private import in_notebook
from lightning_zero3.plugins.precision import connect, converted, with_scaler
from lightning_zero3.plugins.signals.requeue import postpone_requeue, serve_requeue
from lightning_zero3.plugins.signals.sigterm import agreeing_on_sigterm
from lightning_zero3.plugins.spelling import naming_the_nearest

T = TypeVar("T")


class Zero3Strategy(DDPStrategy):
    """ZeRO-3 with offload: trains what trains under "ddp", to the same numbers, in a fraction of the GPU memory.

    Args:
        offload_parameters: Where the weights live: "cpu", "nvme", "none" for shards on the devices, or "auto" for the
            devices as far as activations leave room.
        offload_optimizer: Where gradients and optimizer state live. The values are the same.
        offload_activations: Where what forward saves for backward waits: on the "cpu", on the device for "none", or
            with "auto" on the host only as far as a batch would not fit otherwise.
        device_memory: The most to keep on each device, in bytes or as "40GB". By default, what activations leave;
            or, if the weights are offloaded and neither offload is "auto", what is not offloaded and a tenth of the
            free memory. With 0, only what the running operator needs.
        host_memory: The most to keep in each machine's memory, in bytes or as "40GB". By default, what is free.
        chunk_size: Parameters are packed into chunks of this size, which move as one.
        nvme_path: The folder for the disk tier, or several on different disks. With "auto" it takes what overflows
            the host's memory. For "nvme" the default is `$ZERO3_NVME_PATH`, or else the Trainer's root folder.
        fetch: How a rank gets the shards of the others: "shared" memory, "all_gather", or "auto" for the
            faster of the two.
        update_route: Where offloaded state is updated: on the "cpu", or "streamed" through the device. "auto" is the
            CPU, with part of the work put off until the next backward, but streams small state to weights and
            gradients that are on the device.
        gradient_dtype: The dtype in which gradients are summed: "auto" for fp32, or "bfloat16" to save 2 bytes a
            parameter by summing as DDP does. That needs `precision="bf16-true"`.
        state_dtype: How a fused optimizer's moments are stored: "auto" for fp32, "bfloat16" or "int8". The masters
            stay exact.
        state_dict_type: "full" for one ordinary checkpoint file, or "sharded" for a folder in which each rank writes
            its own shards. Either is recognised on loading.
        exclude_frozen_parameters: Leave parameters that were never trained out of checkpoints, as for LoRA. The
            model that resumes must be built with the same ones.
        auto_lr_find: Find the learning rate before training, and train with it. True sets the module's `lr` or
            `learning_rate`; or give the name of the attribute.
        start_method: How the ranks are started: "popen", "spawn", "fork", "forkserver", or "auto" for "popen" in a
            script and "fork" in a notebook.
        config: A DeepSpeed config, or the path of one. It fills what is left at its default, here and in the Trainer.
        timeout: The longest that any rank waits for another, as a timedelta or in seconds.
        process_group_backend: As for `DDPStrategy`: "nccl" on GPUs and "gloo" on the CPU unless set.
        accelerator: Normally left to the Trainer.
        parallel_devices: Normally left to the Trainer.
        cluster_environment: Normally left to the Trainer.
        checkpoint_io: Normally left to the Trainer.
        precision_plugin: Normally left to the Trainer.
    """

    strategy_name = "zero3_offload"

    @naming_the_nearest
    def __init__(
        self,
        *,
        offload_parameters: str = "auto",
        offload_optimizer: str = "auto",
        offload_activations: str = "auto",
        device_memory: int | float | str | None = None,
        host_memory: int | float | str | None = None,
        chunk_size: int | float | str = "32MiB",
        nvme_path: str | Path | list[str | Path] | None = None,
        fetch: str = "auto",
        update_route: str = "auto",
        gradient_dtype: str = "auto",
        state_dtype: str = "auto",
        state_dict_type: str = "full",
        exclude_frozen_parameters: bool = False,
        auto_lr_find: bool | str = False,
        start_method: str = "auto",
        config: str | Path | dict[str, Any] | None = None,
        timeout: int | float | timedelta | None = None,
        process_group_backend: str | None = None,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        self._configured = None
        if config is not None:
            self._configured = ConfiguredRun(config, rank_zero_info, offload_parameters, offload_optimizer, nvme_path)
            offload_parameters, offload_optimizer, nvme_path = self._configured.options
        options = read_options(
            offload_parameters,
            offload_optimizer,
            device_memory,
            host_memory,
            chunk_size,
            nvme_path,
            fetch,
            update_route,
            gradient_dtype,
            state_dtype,
            offload_activations,
        )
        self._engine = Engine(options, read_timeout(timeout), self._connect)
        self._checkpoints = Checkpoints(self, self._engine, exclude_frozen_parameters, state_dict_type)
        self._rate_finder, self._wanted_start = RateFinder(auto_lr_find), read_start_method(start_method)
        self._trainer_changes: ExitStack | None = None
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend=process_group_backend,
            timeout=self._engine.timeout,
        )

    def memory_usage(self) -> dict[str, dict[str, int]]:
        """Bytes held while it runs, by use: on this rank's "device", and this machine's "host" or "disk"."""
        return self._engine.memory_usage()

    @property
    @override
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        if plugin is not None and self._configured is not None:
            plugin = with_scaler(*self._configured.precision(converted(plugin, None)))
        if plugin is not None:
            check_precision(self._engine.options, plugin.precision)
        # None must stay None: a default of ours would silently win over `Trainer(precision=...)`.
        self._precision_plugin = plugin and converted(plugin, device_type_of(self.accelerator))

    @property
    @override
    def optimizers(self) -> list[Optimizer]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        DDPStrategy.optimizers.fset(self, optimizers)  # type: ignore[attr-defined]
        self._attach_optimizers()

    @override
    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        if self._configured is not None:
            self._configured.connect(model)

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        if self.lightning_module is not None:
            trainer, changes = self.lightning_module.trainer, ExitStack()
            self._trainer_changes = changes
            changes.enter_context(averages_off_the_device(trainer, self._engine))
            changes.enter_context(batch_size_finder_allowed(trainer))
            if self.world_size > 1:
                changes.enter_context(agreeing_on_sigterm(trainer, self._engine.join_world))

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.model is not None
        engine, fitting = self._engine, trainer.state.fn == TrainerFn.FITTING
        self._checkpoints.files.check_plugin()
        check_finders(trainer, in_child_process=self._start_method != "popen")
        finds_rate = fitting and self._rate_finder.is_due(trainer)
        self.accelerator.setup(trainer)
        if fitting:
            self.optimizers, self.lr_scheduler_configs = [], []  # An earlier fit's state makes room for the new.
            if self._layer_sync:
                self.model = self._layer_sync.apply(self.model)
        self.precision_plugin.convert_module(module := self.model)

        precision, folder = self.precision_plugin.precision, trainer.default_root_dir
        run = engine.open(module, self.root_device, precision, folder, fitting, rank_zero_info)
        shard_averages(trainer, run.store)
        run.shard(module)
        connect(self.precision_plugin, run)
        self.model = wrapper = StepWrapper(module, run.model, run.passes, run.store.world, fitting)
        wrapper.sync_buffers()
        self._checkpoints.note_first_values()

        if fitting:
            masters.restore(module, engine.kept_masters)
            engine.kept_masters = {}
            if finds_rate:
                self._rate_finder.run(trainer, partial(self._build_optimizers, trainer))
            self._build_optimizers(trainer)
        self.setup_precision_plugin()

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        with (
            sharding_new_state(self._engine.run.store) if self._engine.run else nullcontext(),
            self._configured.configuring_optimizers(self, LRSchedulerConfig) if self._configured else nullcontext(),
        ):
            super().setup_optimizers(trainer)

    @override
    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if id(optimizer) not in self._engine.offloaded:  # It was put into `trainer.optimizers` in place.
            self._attach_optimizers()
        self._checkpoints.note_what_is_trained()
        return super().optimizer_step(optimizer, *args, **kwargs)

    @override
    def on_train_start(self) -> None:
        postpone_requeue(self.cluster_environment)

    @override
    def on_validation_start(self) -> None:
        if isinstance(self.model, StepWrapper) and self.model.fitting:  # The sanity check comes before training starts.
            postpone_requeue(self.cluster_environment)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        with self._checkpoints.files.in_the_foreground():
            serve_requeue(self.cluster_environment, self._engine.join_world)

    @contextmanager
    @override
    def block_backward_sync(self) -> Iterator[None]:
        with self.model.no_sync() if isinstance(self.model, StepWrapper) else nullcontext():
            yield

    @contextmanager
    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Before spawning or forking there are no ranks to shard over, and they are to get the model from us.
        is_parent = self._start_method != "popen" and not torch.distributed.is_initialized()
        module = self.lightning_module  # None in `trainer.init_module()`, where Lightning's default has to do.
        folder = os.getcwd() if module is None else module.trainer.default_root_dir
        with super().tensor_init_context(empty_init), nullcontext() if is_parent else self._engine.building(folder):
            yield

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with self._engine.guarding("a barrier"):
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        with self._engine.guarding("a broadcast"):
            return super().broadcast(obj, src)

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if not isinstance(tensor, Tensor):
            return tensor
        with self._engine.guarding("a reduction", tensor, group) as plain:
            return super().reduce(plain, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        with self._engine.guarding("an all-gather", tensor, group) as plain:
            return super().all_gather(plain, group, sync_grads)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        self._checkpoints.save(extension.adding(checkpoint, "rate", self._rate_finder.found), filepath, storage_options)

    @override
    def remove_checkpoint(self, filepath: str | Path) -> None:
        self._checkpoints.files.remove(filepath)

    @override
    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        return self._checkpoints.load(checkpoint_path, weights_only)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        self._checkpoints.restore_module(checkpoint, strict)
        if self._configured is not None:
            self._configured.note_checkpoint(checkpoint)
        self._rate_finder.restore(self.lightning_module, extension.part(checkpoint, "rate"))

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._checkpoints.restore_optimizers(checkpoint)

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._engine.abort(exception)

    @override
    def teardown(self) -> None:
        self._checkpoints.files.finish_saving(quietly=self._engine.has_failed)  # If it raises, we are called again.
        changes, self._trainer_changes = self._trainer_changes, None
        if changes is not None:
            changes.close()
        if isinstance(self.model, StepWrapper):
            self.model = self.model.module
        self._engine.close()
        super().teardown()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Our names come from plugins/registration.py, and DDP's must not be registered for this class."""

    @override
    def _configure_launcher(self) -> None:
        method = prepare_start(self._wanted_start, self.world_size, in_notebook(of_fabric=False))
        if method is not None:
            self._start_method = method
            super()._configure_launcher()

    def _connect(self) -> tuple[int, int, int]:
        if self.world_size > 1 and not torch.distributed.is_initialized():  # Inside `trainer.init_module()`.
            assert self.launcher is not None
            with isolate_rng():  # Connecting resets the seed, and a model is half built.
                self.launcher.launch(super().setup_environment)
        return self.global_rank, self.world_size, self.node_rank

    def _build_optimizers(self, trainer: Trainer) -> None:
        self.setup_optimizers(trainer)
        self._engine.require_room(self.optimizers, accumulating=trainer.accumulate_grad_batches > 1)

    def _attach_optimizers(self) -> None:
        if self._engine.run is not None and isinstance(self.model, StepWrapper) and self.model.fitting:
            self._engine.attach(self.optimizers)


allow_tuner_on_one_device(Zero3Strategy)
