"""Lightning's `DeepSpeedStrategy`, as a `Zero3Strategy`: its arguments become a config, which is then translated."""

import inspect
import logging
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import ClusterEnvironment, Precision
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from typing_extensions import override

from lightning_zero3.compat.config import text, values
from lightning_zero3.plugins.strategy import Zero3Strategy

_CONFIG_VARIABLE = "PL_DEEPSPEED_CONFIG_PATH"
_SCALING = ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale")
_PASSED_ON = ("accelerator", "parallel_devices", "cluster_environment", "precision_plugin", "process_group_backend")
_PASSED_ON += ("timeout", "exclude_frozen_parameters")  # type: ignore[assignment]
_OFFLOADS = {
    "offload_optimizer": ("offload_optimizer", "offload_optimizer_device"),
    "offload_param": ("offload_parameters", "offload_params_device"),
}


class DeepSpeedStrategy(Zero3Strategy):
    """Takes the arguments of Lightning's class of this name, and needs no DeepSpeed. See docs/deepspeed.md.

    Arguments that only tune DeepSpeed have no effect, and are reported if they are not at their defaults.
    """

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        zero_optimization: bool = True,
        stage: int = 2,
        remote_device: str | None = None,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        offload_params_device: str = "cpu",
        nvme_path: str = "/local_nvme",
        params_buffer_count: int = 5,
        params_buffer_size: int = 100_000_000,
        max_in_cpu: int = 1_000_000_000,
        offload_optimizer_device: str = "cpu",
        optimizer_buffer_count: int = 4,
        block_size: int = 1_048_576,
        queue_depth: int = 8,
        single_submit: bool = False,
        overlap_events: bool = True,
        thread_count: int = 1,
        pin_memory: bool = False,
        sub_group_size: int = 1_000_000_000_000,
        contiguous_gradients: bool = True,
        overlap_comm: bool = True,
        allgather_partitions: bool = True,
        reduce_scatter: bool = True,
        allgather_bucket_size: int = 200_000_000,
        reduce_bucket_size: int = 200_000_000,
        zero_allow_untested_optimizer: bool = True,
        logging_batch_size_per_gpu: str | int = "auto",
        config: str | Path | dict[str, Any] | None = None,
        logging_level: int = logging.WARN,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        loss_scale: float = 0,
        initial_scale_power: int = 16,
        loss_scale_window: int = 1000,
        hysteresis: int = 2,
        min_loss_scale: int = 1,
        partition_activations: bool = False,
        cpu_checkpointing: bool = False,
        contiguous_memory_optimization: bool = False,
        synchronize_checkpoint_boundary: bool = False,
        load_full_weights: bool = False,
        precision_plugin: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = torch.distributed.default_pg_timeout,
        exclude_frozen_parameters: bool = False,
    ) -> None:
        given = dict(locals())
        defaults = {name: item.default for name, item in inspect.signature(DeepSpeedStrategy).parameters.items()}
        config = os.environ.get(_CONFIG_VARIABLE) or None if config is None else config
        settings, used = _config_from(given) if config is None else (text.read(config), [])
        scaling = {name: given[name] for name in _SCALING if given[name] != defaults[name]}
        if scaling and "fp16" not in settings:
            settings, used = settings | {"fp16": scaling}, [*used, *scaling]
        super().__init__(config=settings, **{name: given[name] for name in _PASSED_ON})

        zero = settings.get("zero_optimization")
        self._loads_weights_alone = load_full_weights and isinstance(zero, dict) and zero.get("stage") == 3
        used += ["config", *_PASSED_ON, *["load_full_weights"] * self._loads_weights_alone]
        if idle := [name for name, default in defaults.items() if name not in used and given[name] != default]:
            rank_zero_info(f"These arguments of `DeepSpeedStrategy` have no effect here: {', '.join(idle)}.")

    @property
    def config(self) -> dict[str, Any]:
        """The config that is in use, or that the arguments amount to."""
        assert self._configured is not None
        return self._configured.config

    @property
    @override
    def lightning_restore_optimizer(self) -> bool:
        if self._loads_weights_alone:
            rank_zero_warn("With `load_full_weights=True`, the optimizer's state is not restored. Remove it to resume.")
        return not self._loads_weights_alone


def _config_from(given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Build a DeepSpeed config from the arguments. Also return the names of those that went into it."""
    if not values.truth("zero_optimization", given["zero_optimization"]):
        return {"zero_optimization": {"stage": 0}}, ["zero_optimization"]
    zero, used = {"stage": given["stage"]}, ["stage"]
    for block, (switch, device) in _OFFLOADS.items():
        if values.truth(switch, given[switch]):
            zero[block], used = {"device": given[device]}, [*used, switch, device]
            if str(given[device]).strip().lower() == "nvme":
                zero[block]["nvme_path"], used = given["nvme_path"], [*used, "nvme_path"]
    return {"zero_optimization": zero}, used
