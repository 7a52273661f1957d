"""A Llama whose layers' matrices are NF4. Each is quantized as it is made, so the 16-bit model never exists."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM


def build_nf4(config: Any, device: str) -> nn.Module:
    import bitsandbytes as bnb  # Only these jobs need it.

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    model.model.rotary_emb, model.is_loaded_in_4bit = type(model.model.rotary_emb)(config), True  # PEFT asks that.
    for name, blank in list(model.named_parameters()):
        path, values = name.removesuffix(".weight"), torch.ones_like(blank, device=device)
        if blank.ndim == 2:
            values.normal_(std=config.initializer_range)
        if path.endswith("_proj"):
            layer = bnb.nn.LinearNF4(*blank.shape[::-1], bias=False, compute_dtype=blank.dtype, device="meta")
            layer.weight = bnb.nn.Params4bit(values, quant_type="nf4").to(device)
            model.set_submodule(path, layer)
        else:
            model.get_submodule(path).weight = nn.Parameter(values)
    return model
