"""The strategy for Fabric. All the models that are set up share one run, and so one budget."""

import gc
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial, wraps
from itertools import count
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from lightning.fabric.accelerators import Accelerator
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment
from lightning.fabric.plugins.precision import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities.rank_zero import rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_zero3.checkpoint import extension
from lightning_zero3.engine import fabric_state
from lightning_zero3.engine.engine import Engine
from lightning_zero3.engine.options import check_precision, read_options, read_start_method, read_timeout
from lightning_zero3.engine.step_wrapper import StepWrapper
from lightning_zero3.model.parameter import bindings_of
from lightning_zero3.model.weights import ignored_by_ddp
from lightning_zero3.optim import clipping
from lightning_zero3.plugins.checkpoint_files import CheckpointFiles
from lightning_zero3.plugins.launching import device_type_of, prepare_start
from lightning_zero3.plugins.lightning_private import BackwardSyncControl, in_notebook
from lightning_zero3.plugins.spelling import naming_the_nearest

T = TypeVar("T")


class Zero3FabricStrategy(DDPStrategy):
    """ZeRO-3 with offload for Fabric. The arguments mean what they mean for `Zero3Strategy`."""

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
        start_method: str = "auto",
        timeout: int | float | timedelta | None = None,
        process_group_backend: str | None = None,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Precision | None = None,
    ) -> None:
        tiers, sizes = (offload_parameters, offload_optimizer), (device_memory, host_memory, chunk_size)
        dtypes = gradient_dtype, state_dtype
        options = read_options(*tiers, *sizes, nvme_path, fetch, update_route, *dtypes, offload_activations)
        self._engine = Engine(options, read_timeout(timeout), self._connect)
        self._files = CheckpointFiles(self, self._engine, state_dict_type)
        self._wanted_start = read_start_method(start_method)
        self._models, self._model_numbers = nn.ModuleDict(), count()
        self._wrappers: dict[str, weakref.ref[StepWrapper]] = {}  # By the models' keys.
        self._being_set_up: nn.Module | None = None
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision,
            process_group_backend,
            self._engine.timeout,
        )
        self._backward_sync_control = _SyncControl()

    def memory_usage(self) -> dict[str, dict[str, int]]:
        """Bytes held, by use: on this rank's "device", and this machine's "host" or "disk"."""
        return self._engine.memory_usage()

    @property
    @override
    def precision(self) -> Precision:
        return super().precision

    @precision.setter
    def precision(self, plugin: Precision | None) -> None:
        if plugin is not None:
            if type(plugin) not in (Precision, DoublePrecision, HalfPrecision, MixedPrecision):
                raise TypeError(
                    f"`Zero3FabricStrategy` cannot use the precision plugin {type(plugin).__name__}. Pass "
                    '`Fabric(precision=...)` a name such as "bf16-true".'
                )
            check_precision(self._engine.options, plugin.precision)
            plugin.convert_module = partial(self._begin_set_up, plugin)  # type: ignore[method-assign]
        self._precision = plugin

    @override
    def setup_environment(self) -> None:
        device_type_of(self.accelerator)
        self._files.check_plugin()
        super().setup_environment()

    @contextmanager
    @override
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with super().module_init_context(empty_init), self._engine.building(os.getcwd()):
            yield

    @override
    def module_to_device(self, module: nn.Module) -> None:
        if module is not self._being_set_up:
            super().module_to_device(module)

    @override
    def setup_module(self, module: nn.Module) -> StepWrapper:  # type: ignore[override]
        self._being_set_up, engine = None, self._engine
        if (run := engine.run) is None:
            run = engine.open(
                self._models, self.root_device, self.precision.precision, os.getcwd(), True, rank_zero_info
            )
            run.hooks.refusal = "On several ranks, call `fabric.backward(loss)` instead of `loss.backward()`."
        else:
            self._drop_abandoned_models()
        self._models[key := f"model{next(self._model_numbers)}"] = module
        vars(self._models)["_ddp_params_and_buffers_to_ignore"] = {
            f"{key}.{name}" for key, model in self._models.items() for name in ignored_by_ddp(model)
        }
        run.shard(module)
        wrapper = _FabricStepWrapper(module, run.model, run.passes, run.store.world, fitting=True)
        wrapper.sync_buffers()
        self._wrappers[key] = weakref.ref(wrapper)
        return wrapper

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if self._engine.run is None:
            raise RuntimeError("Set the model up before its optimizer, or both with `fabric.setup(model, optimizer)`.")
        if id(optimizer) not in self._engine.offloaded:
            self._engine.attach([*self._engine.optimizers, optimizer])
            self._engine.offloaded[id(optimizer)].serve_loading()
            self._engine.require_room([optimizer], accumulating=False)
        return optimizer

    @wraps(DDPStrategy.backward, assigned=())  # If Fabric saw an override, it would refuse `autograd.grad` too.
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        if (run := self._engine.run) is None:
            return super().backward(tensor, module, *args, **kwargs)
        try:
            with run.passes.backward():
                return super().backward(tensor, module, *args, **kwargs)
        except BaseException as error:
            if self.world_size > 1:  # Reductions are under way, and would keep this process and its peers waiting.
                self._engine.abort(error)
            raise

    @override
    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        if (run := self._engine.run) is None or float(norm_type) != 2:  # Right too, but much slower.
            return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)
        self.precision.unscale_gradients(optimizer)
        norm = clipping.clip_by_norm(run.hooks, self.precision.main_params(optimizer), max_norm, error_if_nonfinite)
        return torch.tensor(norm, device=self.root_device)

    @override
    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        if (run := self._engine.run) is None:
            return super().clip_gradients_value(module, optimizer, clip_val)
        self.precision.unscale_gradients(optimizer)
        return clipping.clip_by_value(run.hooks, self.precision.main_params(optimizer), clip_val)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with self._engine.guarding("a barrier"):
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        with self._engine.guarding("a broadcast"):
            return super().broadcast(obj, src)

    @override
    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        with self._engine.guarding("a reduction", tensor, group) as plain:
            return super().all_reduce(plain, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        with self._engine.guarding("an all-gather", tensor, group) as plain:
            return super().all_gather(plain, group, sync_grads)

    @override
    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return fabric_state.unwrapped(module).state_dict()

    @override
    def save_checkpoint(
        self,
        path: str | Path,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        checkpoint = self._convert_stateful_objects_in_state(state, filter or {})
        checkpoint = fabric_state.with_configs(fabric_state.with_masters(checkpoint, state), state)
        with self._files.in_the_foreground():  # Nothing tells us when a Fabric program ends.
            self._files.save(checkpoint, path, storage_options)

    @override
    def load_checkpoint(
        self, path: str | Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if isinstance(state, nn.Module | Optimizer):  # From `load_raw`: the whole file is its state dict.
            whole = self._files.load(path, weights_only, restored=None)
            fabric_state.restore({"": state}, {"": whole}, strict, path, self._files.exchange)
            return {}
        state = state or {}
        large = {key: value for key, value in state.items() if isinstance(value, nn.Module | Optimizer)}
        checkpoint = self._files.load(path, weights_only, restored=[*large, extension.KEY])
        if strict and (absent := [key for key in state if key not in checkpoint]):
            raise KeyError(f"The checkpoint {path} has no {absent[0]!r}. To load the rest, set `strict=False`.")
        targets = {key: value for key, value in large.items() if key in checkpoint}
        fabric_state.restore(targets, checkpoint, strict, path, self._files.exchange)
        checkpoint.pop(extension.KEY, None)
        for key in [key for key in state if key in checkpoint]:
            if hasattr(state[key], "state_dict") and hasattr(state[key], "load_state_dict"):
                state[key].load_state_dict(checkpoint.pop(key))
            else:
                state[key] = checkpoint.pop(key)
        return checkpoint

    @override
    def teardown(self) -> None:
        """Leave the models usable on the host, and free all else. Fabric does not call this by itself."""
        self._engine.close()
        self._engine.kept_masters, self._models, self._wrappers = {}, nn.ModuleDict(), {}
        super().teardown()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Our names come from plugins/registration.py, and DDP's must not be registered for this class."""

    @override
    def _configure_launcher(self) -> None:
        method = prepare_start(self._wanted_start, self.world_size, in_notebook(of_fabric=True))
        if method is not None:
            self._start_method = method
            super()._configure_launcher()

    def _connect(self) -> tuple[int, int, int]:
        return self.global_rank, self.world_size, self.node_rank

    def _begin_set_up(self, plugin: Precision, module: nn.Module) -> nn.Module:
        """`setup` next moves the whole module to the device, by the same call as `fabric.to_device` does."""
        self._being_set_up = type(plugin).convert_module(plugin, module)
        return self._being_set_up

    def _drop_abandoned_models(self) -> None:
        """Drop the models whose wrapper no rank holds any more, as in a loop over trials. Collective."""
        gc.collect()
        own = {key for key, wrapper in self._wrappers.items() if wrapper() is None}
        if abandoned := set.intersection(*self._engine.join_world().exchange("the setting up of a model", own)):
            for key in abandoned:
                del self._wrappers[key], self._models[key]
            kept = set(bindings_of(self._models.parameters()))
            self._engine.attach(
                optimizer
                for optimizer in self._engine.optimizers
                if kept.intersection(bindings_of(self.precision.main_params(optimizer)))
            )


class _FabricStepWrapper(StepWrapper):
    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "What `fabric.setup` returns cannot be copied or pickled under lightning-zero3. Use its `.module`, as in "
            "`copy.deepcopy(model.module)`, and set the copy up if it is to be trained."
        )


class _SyncControl(BackwardSyncControl):
    @override
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return module.no_sync() if enabled and isinstance(module, StepWrapper) else nullcontext()
