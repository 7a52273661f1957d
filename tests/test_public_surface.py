"""What users may rely on, as data. Nothing released may leave these lists, and nothing is public until it is in them.

Paths are below `lightning_zero3`.
"""

import argparse
import inspect
import re
from importlib import import_module
from importlib.metadata import entry_points
from unittest.mock import patch

import pytest

from lightning_zero3 import Zero3FabricStrategy, Zero3Precision, Zero3Strategy, cli

_PLACEMENT = """offload_parameters='auto', offload_optimizer='auto', offload_activations='auto', device_memory=None,
    host_memory=None, chunk_size='32MiB', nvme_path=None, fetch='auto', update_route='auto', gradient_dtype='auto',
    state_dtype='auto', state_dict_type='full'"""
_AS_FOR_DDP = """timeout=None, process_group_backend=None, accelerator=None, parallel_devices=None,
    cluster_environment=None, checkpoint_io=None"""
_PLUGINS = {
    "Zero3Strategy": f"""*, {_PLACEMENT}, exclude_frozen_parameters=False, auto_lr_find=False, start_method='auto',
        config=None, {_AS_FOR_DDP}, precision_plugin=None""",
    "Zero3FabricStrategy": f"*, {_PLACEMENT}, start_method='auto', {_AS_FOR_DDP}, precision=None",
    "Zero3Monitor": "",
    "Zero3Precision": "precision='32-true', scaler=None",
}
_DEEPSPEED_STRATEGY = """accelerator=None, zero_optimization=True, stage=2, remote_device=None, offload_optimizer=False,
    offload_parameters=False, offload_params_device='cpu', nvme_path='/local_nvme', params_buffer_count=5,
    params_buffer_size=100000000, max_in_cpu=1000000000, offload_optimizer_device='cpu', optimizer_buffer_count=4,
    block_size=1048576, queue_depth=8, single_submit=False, overlap_events=True, thread_count=1, pin_memory=False,
    sub_group_size=1000000000000, contiguous_gradients=True, overlap_comm=True, allgather_partitions=True,
    reduce_scatter=True, allgather_bucket_size=200000000, reduce_bucket_size=200000000,
    zero_allow_untested_optimizer=True, logging_batch_size_per_gpu='auto', config=None, logging_level=30,
    parallel_devices=None, cluster_environment=None, loss_scale=0, initial_scale_power=16, loss_scale_window=1000,
    hysteresis=2, min_loss_scale=1, partition_activations=False, cpu_checkpointing=False,
    contiguous_memory_optimization=False, synchronize_checkpoint_boundary=False, load_full_weights=False,
    precision_plugin=None, process_group_backend=None, timeout=datetime.timedelta(seconds=1800),
    exclude_frozen_parameters=False"""
_ADAM = "lr=0.001, bias_correction=True, betas=(0.9, 0.999), eps=1e-08"

# Each module's `__all__`, with each name's arguments, or None for a module. LightningCLI saves these as `class_path`.
EXPORTS = {
    "": _PLUGINS | {"gathered": "*items"},
    "pytorch_lightning": _PLUGINS | {"DeepSpeedStrategy": _DEEPSPEED_STRATEGY},
    "compat": {
        "DeepSpeedStrategy": _DEEPSPEED_STRATEGY,
        "checkpointing": None,
        "zero": None,
        "safe_get_full_fp32_param": "param",
        "safe_get_full_grad": "param",
        "safe_get_full_optimizer_state": "param, optim_state_key",
        "safe_set_full_fp32_param": "param, value",
        "safe_set_full_grad": "param, value",
        "safe_set_full_optimizer_state": "param, value, optim_state_key",
    },
    "compat.checkpointing": {"checkpoint": "function, *args, **kwargs"},
    "compat.zero": {
        "GatheredParameters": "params, modifier_rank=None, fwd_module=None, enabled=True",
        "Init": """module=None, data_parallel_group=None, mem_efficient_linear=True, remote_device=None,
            pin_memory=False, config_dict_or_path=None, config=None, enabled=True, dtype=None, mpu=None,
            zero_param_parallel_group=None, zero_quantized_weights=False, zero_quantized_nontrainable_weights=False,
            sequence_data_parallel_group=None, param_swapper=None, tensor_overrides=None""",
        "register_external_parameter": "module, parameter",
    },
    "ops": {
        "DeepSpeedCPUAdagrad": """model_params=None, lr=0.01, eps=1e-10, weight_decay=0, amsgrad=False,
            fp32_optimizer_states=True""",
        "DeepSpeedCPUAdam": f"""model_params=None, {_ADAM}, weight_decay=0, amsgrad=False, adamw_mode=True,
            fp32_optimizer_states=True""",
        "DeepSpeedCPULion": """model_params=None, lr=0.001, betas=(0.9, 0.999), weight_decay=0,
            fp32_optimizer_states=True""",
        "FusedAdam": f"params, {_ADAM}, adam_w_mode=True, weight_decay=0.0, amsgrad=False, set_grad_none=True",
        "FusedLamb": f"""params, {_ADAM}, eps_inside_sqrt=False, weight_decay=0.0, max_grad_norm=0.0, max_coeff=10.0,
            min_coeff=0.01, amsgrad=False""",
        "FusedLion": "params, lr=0.001, betas=(0.9, 0.999), weight_decay=0.0, set_grad_none=True",
    },
}
# What the classes add to their bases in Lightning and torch.
MEMBERS = {
    "Zero3Strategy": "memory_usage strategy_name",
    "Zero3FabricStrategy": "memory_usage",
    "DeepSpeedStrategy": "config memory_usage strategy_name",
} | dict.fromkeys(EXPORTS["ops"], "fp32_optimizer_states set_grad_none")

STRATEGY_NAMES = {"zero3": "none", "zero3_offload": "auto", "zero3_offload_nvme": "nvme"}  # With both offloads' value.
_STRATEGY_VALUES = {
    "offload_parameters": "auto cpu none nvme",
    "offload_optimizer": "auto cpu none nvme",
    "fetch": "all_gather auto shared",
    "update_route": "auto cpu streamed",
    "gradient_dtype": "auto bfloat16",
    "offload_activations": "auto cpu none",
    "state_dtype": "auto bfloat16 int8",
    "state_dict_type": "full sharded",
    "start_method": "auto fork forkserver popen spawn",
}
VALUES = {
    Zero3Strategy: _STRATEGY_VALUES | {"exclude_frozen_parameters": "0 1 false no off on true yes"},
    Zero3FabricStrategy: _STRATEGY_VALUES,
    Zero3Precision: {"precision": "16-mixed 16-true 32-true 64-true bf16-mixed bf16-true"},
}

# Positional arguments come first, in order. A flag that takes a value has "=", then its default and its choices.
COMMANDS = {
    "report": "--json --measure --nvme=",
    "plan": """model --accumulate=1 --activation-checkpointing --base=(int8,nf4,none) --chunked-loss
        --device-memory=auto --gpu-memory= --gpu= --gpus= --gradient-dtype=auto(auto,bfloat16) --host-memory=
        --json --machine= --measure --nodes=1 --nvme= --offload-activations=auto(auto,cpu,none)
        --offload=auto(auto,cpu,none,nvme) --optimizer=adamw(adagrad,adam,adamw,lion,muon,rmsprop,sgd,sgd-momentum)
        --precision=bf16-true(16-mixed,16-true,32-true,64-true,bf16-mixed,bf16-true) --sequence=
        --state-dtype=auto(auto,bfloat16,int8) --tokens= --trainable=""",
    "export": """checkpoint output --base-model= --config= --dtype=(bf16,bfloat16,float16,float32,fp16,fp32)
        --format=safetensors(hf,safetensors) --key= --max-shard-size= --merge-lora --quiet --strip-prefix=
        --trust-checkpoint""",
    "convert": "source [output] --quiet --trust-checkpoint --weights-only",
}

# A pickle names a class by the module that defines it. A checkpoint names none, unless the user puts one in it.
_PICKLED_PLUGINS = {
    "strategy": "Zero3Strategy",
    "fabric": "Zero3FabricStrategy _SyncControl",
    "monitor": "Zero3Monitor _Tally",
    "precision": "Zero3Precision _Double _Half _Mixed _ScaledHalf",
}
PICKLED = {
    **{f"{home}.{name}": held for home in ("plugins", "pytorch_lightning") for name, held in _PICKLED_PLUGINS.items()},
    "pytorch_lightning.deepspeed_strategy": "DeepSpeedStrategy",
    "compat.deepspeed_strategy": "DeepSpeedStrategy",
    "compat.schedules": "LRRangeTest OneCycle WarmupCosineLR WarmupDecayLR WarmupLR _Warmup",
    "compat.zero": "GatheredParameters Init",
    "ops.optimizers": " ".join(EXPORTS["ops"]),
}


def _module(path):
    return import_module(f"lightning_zero3.{path}".rstrip("."))


def _arguments(item):
    if inspect.ismodule(item):
        return None
    is_class = inspect.isclass(item)
    parameters = list(inspect.signature(item.__init__ if is_class else item).parameters.values())[is_class:]
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))[1:-1]


def _own_members(cls):
    bases = [base for base in cls.__mro__ if not base.__module__.startswith("lightning_zero3")]
    return [name for name in dir(cls) if name[0] != "_" and not any(hasattr(base, name) for base in bases)]


@pytest.mark.parametrize("path", EXPORTS)
def test_names_arguments_members_and_homes(path):
    module = _module(path)
    assert sorted(module.__all__) == sorted(EXPORTS[path])
    for name, arguments in EXPORTS[path].items():
        item = getattr(module, name)
        assert _arguments(item) == (arguments and " ".join(arguments.split())), name
        if inspect.isclass(item):
            assert _own_members(item) == MEMBERS.get(name, "").split(), name
            assert name in PICKLED[item.__module__.removeprefix("lightning_zero3.")].split()


@pytest.mark.parametrize(
    ("package", "registry", "path", "class_name"),
    [
        ("lightning.pytorch", "StrategyRegistry", "", "Zero3Strategy"),
        ("lightning.fabric", "STRATEGY_REGISTRY", "", "Zero3FabricStrategy"),
        ("pytorch_lightning", "StrategyRegistry", "pytorch_lightning", "Zero3Strategy"),
        ("lightning_fabric", "STRATEGY_REGISTRY", "pytorch_lightning", "Zero3FabricStrategy"),
    ],
)
def test_strategy_names(package, registry, path, class_name):
    registry = getattr(import_module(f"{package}.strategies"), registry)
    assert {name for name in registry if "zero3" in name} == set(STRATEGY_NAMES)
    for name, offload in STRATEGY_NAMES.items():
        assert type(registry.get(name)) is getattr(_module(path), class_name)
        assert registry[name]["init_params"] == {"offload_parameters": offload, "offload_optimizer": offload}


@pytest.mark.parametrize(("cls", "option"), [(cls, option) for cls in VALUES for option in VALUES[cls]])
def test_option_values(cls, option):
    for value in (listed := VALUES[cls][option].split()):
        assert isinstance(cls(**{option: value}), cls)
    with pytest.raises(ValueError, match="must be one of") as refusal:
        cls(**{option: "?"})
    assert sorted(re.findall(r"'(\w[\w-]*)'", str(refusal.value))) == listed


def _usage(parser):
    positionals, flags = [], []
    for action in parser._actions:
        choices = f"({','.join(sorted(action.choices))})" if action.choices else ""
        value = "" if action.nargs == 0 else f"={action.default or ''}{choices}"
        flags += [flag + value for flag in action.option_strings if flag not in ("-h", "--help")]
        if not action.option_strings:
            positionals.append(action.dest if action.required else f"[{action.dest}]")
    return positionals + sorted(flags)


def test_commands_and_flags():
    (script,) = entry_points(group="console_scripts", name="lightning-zero3")
    assert script.load() is cli.main
    stop = patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse, pytest.raises(SystemExit):
        cli.main([])
    _help, commands = parse.call_args.args[0]._actions
    found = {name: _usage(parser) for name, parser in commands.choices.items()}
    assert found == {name: usage.split() for name, usage in COMMANDS.items()}


@pytest.mark.parametrize(("path", "names"), PICKLED.items())
def test_classes_that_pickles_name_still_import(path, names):
    assert [name for name in names.split() if not inspect.isclass(getattr(_module(path), name, None))] == []
