"""LoRA for the examples."""

from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig


def with_adapters(model: nn.Module, rank: int, task_type: str | None = None) -> nn.Module:
    from peft import LoraConfig, get_peft_model  # It takes seconds to import.

    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # An evaluation would repack it for a kernel with no backward.
            layer.support_avx512bf16_for_cpu = False
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type=task_type)
    return get_peft_model(model, config)


def quantizing(kind: str, device: torch.device) -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` quantizes each weight on `device`, as it is read."""
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    nf4["bnb_4bit_compute_dtype"] = torch.get_default_dtype()
    config = BitsAndBytesConfig(**nf4) if kind == "nf4" else BitsAndBytesConfig(load_in_8bit=True)
    return {"quantization_config": config, "device_map": {"": device}}
