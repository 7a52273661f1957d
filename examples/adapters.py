"""LoRA for the examples."""

from torch import nn


def with_adapters(model: nn.Module, rank: int, task_type: str | None = None) -> nn.Module:
    from peft import LoraConfig, get_peft_model  # It takes seconds to import.

    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type=task_type)
    return get_peft_model(model, config)
