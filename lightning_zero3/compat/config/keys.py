"""Every key that a DeepSpeed config may have, and what kind it is. docs/deepspeed.md has the same table.

A key is either read, or has no effect, or asks for something unsupported. Any other is reported as a misspelling.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_zero3.compat.config import values
from lightning_zero3.compat.config.text import shown
from lightning_zero3.compat.config.values import block, number, plain, text, truth, word


def _is_on(value: Any) -> bool:
    """Whether a value or block turns its feature on. Some blocks have their `enabled` one level down."""
    if isinstance(value, dict):
        return _is_on(value["enabled"]) if "enabled" in value else any(map(_is_on, value.values()))
    return bool(plain(value)) and not values.is_auto(value)


def _splits(key: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and plain(value.get(key)) not in (None, 0, 1, "auto")


class Lacking(NamedTuple):
    remedy: str
    is_on: Callable[[Any], bool] = _is_on  # While it is off, it has no effect.


def _idle(names: str) -> dict[str, None]:
    return dict.fromkeys(names.split())


def _lacking(names: str, remedy: str) -> dict[str, Lacking]:
    return dict.fromkeys(names.split(), Lacking(remedy))


_COUNT = number(1, whole=True)
_IN_FP32 = "Masters and optimizer state are always fp32 here. Remove it."
_ONLY_DATA = "Only data parallelism is supported. Remove it."
_OFFLOAD = {"device": word("none", "cpu", "nvme"), "nvme_path": text, **_idle("buffer_count pin_memory")}
_STAGE_3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
    max_reuse_distance gather_16bit_weights_on_model_save module_granularity_threshold use_all_reduce_for_fetch_params
    allgather_sequential"""
_ZERO = {
    "stage": number(0, 3, whole=True),
    "offload_param": _OFFLOAD | _idle("buffer_size max_in_cpu"),
    "offload_optimizer": _OFFLOAD
    | {"ratio": number(0, 1)}
    | _idle("pipeline_read pipeline_write fast_init super_offload cpuadam_cores_perc"),
    **dict.fromkeys(["cpu_offload", "cpu_offload_param", "cpu_offload_params"], truth),
    **_idle(_STAGE_3 + "".join(f" stage3_{name}" for name in _STAGE_3.split())),
    **_idle(
        """contiguous_gradients overlap_comm reduce_scatter reduce_bucket_size allgather_partitions
        allgather_bucket_size sub_group_size round_robin_gradients ignore_unused_parameters memory_efficient_linear
        use_multi_rank_bucket_allreduce compute_grad_norm retain_gpu_grad_partition_until_step load_from_fp32_weights
        elastic_checkpoint cpu_offload_use_pin_memory stage3_gather_fp16_weights_on_model_save legacy_stage1
        parameter_alignment zero_hpz_partition_size pipeline_loading_checkpoint override_module_apply
        log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory leaf_module reflow
        mics_shard_size mics_hierarchical_params_gather"""
    ),
    **_lacking(
        "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param",
        "Weights and gradients are never quantized here. Remove it.",
    ),
    "zenflow": Lacking("Every update is exact here, and none is put off. Remove it.", lambda value: value is not None),
}
_FP16 = {
    "enabled": truth,
    "loss_scale": number(0),
    "initial_scale_power": number(0, 127, whole=True),
    "loss_scale_window": _COUNT,
    "hysteresis": number(0, whole=True),
    "consecutive_hysteresis": truth,
    "min_loss_scale": number(1e-30),
    "auto_cast": None,
    "fp16_master_weights_and_grads": Lacking(_IN_FP32),
}
_BF16 = {
    "enabled": truth,
    "check_grad_overflow": truth,
    "immediate_grad_update": None,
    **_lacking("bf16_master_weights_and_grads bf16_optimizer_states", _IN_FP32),
}
# A reader, a block of more keys, None for a key without effect, or `Lacking`.
KEYS: dict[str, Any] = {
    "zero_optimization": _ZERO,
    "fp16": _FP16,
    "bf16": _BF16,
    "optimizer": {"type": text, "params": block, "legacy_fusion": None},
    "scheduler": {"type": text, "params": block},
    "gradient_clipping": number(0),
    **dict.fromkeys(["gradient_accumulation_steps", "train_batch_size", "train_micro_batch_size_per_gpu"], _COUNT),
    "aio": _idle("block_size queue_depth thread_count intra_op_parallelism single_submit overlap_events use_gds"),
    "activation_checkpointing": _idle(
        """partition_activations cpu_checkpointing contiguous_memory_optimization number_checkpoints
        synchronize_checkpoint_boundary profile"""
    ),
    "data_types": {
        "grad_accum_dtype": None,
        **_lacking("param_dtype buffer_dtype keep_in_fp32_modules", "`Trainer(precision=...)` sets dtypes. Remove it."),
    },
    **_idle(
        """zero_allow_untested_optimizer zero_force_ds_cpu_optimizer managed_gradient_accumulation steps_per_print
        wall_clock_breakdown memory_breakdown dump_state log_level timers comms_logger flops_profiler tensorboard wandb
        comet csv_monitor autotuning communication_data_type seq_parallel_communication_data_type prescale_gradients
        gradient_predivide_factor sparse_gradients disable_allgather allgather_size disable_python_gc vocabulary_size
        dataloader_drop_last checkpoint datastates nebula elasticity compile graph_harvesting hybrid_engine
        use_data_before_expert_parallelism"""
    ),
    **_lacking("amp torch_autocast", 'Remove it, and pass `Trainer(precision="bf16-mixed")` or `"16-mixed"`.'),
    **_lacking(
        """quantization weight_quantization quantize_training compression_training eigenvalue sparse_attention
        data_efficiency curriculum_learning progressive_layer_drop""",
        "Remove it, and do that in the model or its data.",
    ),
    "deterministic_mode": Lacking("Remove it, and pass `Trainer(deterministic=True)`."),
    "gradient_allreduce_op": Lacking(
        "Gradients are averaged over the ranks. Remove it, and multiply the loss by their number.",
        lambda value: str(value).strip().lower() not in ("mean", "auto", "none"),
    ),
    "pipeline": Lacking(_ONLY_DATA, _splits("stages")),
    "tensor_parallel": Lacking(_ONLY_DATA, lambda value: _splits("autotp_size")(value) or _splits("tp_size")(value)),
    "expert_parallel": Lacking(_ONLY_DATA),
    "sequence_parallel_size": Lacking(_ONLY_DATA, lambda value: plain(value) not in (None, 1)),
}


@dataclass
class Sorted:
    """A config's keys by dotted name, read or without effect. Null and "auto" count as absent, except in `params`."""

    read: dict[str, Any] = field(default_factory=dict)
    idle: list[str] = field(default_factory=list)


def sort(config: Mapping[str, Any]) -> Sorted:
    config, result = dict(config), Sorted()
    if "bfloat16" in config and config.setdefault("bf16", old := config.pop("bfloat16")) != old:
        raise ValueError("The DeepSpeed config has both `bf16` and its old spelling `bfloat16`. Remove one.")
    if isinstance(zero := plain(config.get("zero_optimization")), bool):  # Its oldest form.
        config["zero_optimization"] = {"stage": int(zero)}
    _sort_block(config, KEYS, "", result)
    return result


def all_names(keys: Mapping[str, Any] = KEYS, prefix: str = "") -> Iterator[str]:
    for name, kind in keys.items():
        yield prefix + name
        yield from all_names(kind, f"{prefix}{name}.") if isinstance(kind, dict) else ()


def _sort_block(given: Mapping[str, Any], keys: Mapping[str, Any], prefix: str, result: Sorted) -> None:
    for name, value in given.items():
        key = prefix + name
        if name not in keys:
            raise ValueError(f"The DeepSpeed config has the unknown key {shown(key)}.{_hint(name, keys)}")
        kind = keys[name]
        if isinstance(kind, Lacking) and kind.is_on(value):
            raise ValueError(
                f"`{key}` in the DeepSpeed config would change the results, and is not supported. {kind[0]}"
            )
        if kind is None or isinstance(kind, Lacking):
            result.idle.append(key)
        elif value is None or values.is_auto(value):
            continue
        elif isinstance(kind, dict):
            _sort_block(block(key, value), kind, f"{key}.", result)
        else:
            result.read[key] = kind(key, value)


def _hint(name: str, keys: Mapping[str, Any]) -> str:
    places = [f"`{key}`" for key in all_names() if key == name or key.endswith(f".{name}")]
    return f" Its place is {' or '.join(places)}." if places else values.suggestion(name, keys)
