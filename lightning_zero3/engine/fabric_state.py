"""The modules and optimizers that a Fabric program hands to `save` and `load`."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero3.checkpoint import extension, masters, matching, pretrained
from lightning_zero3.checkpoint.agreement import Exchange, failing_together
from lightning_zero3.checkpoint.nesting import map_tensors
from lightning_zero3.checkpoint.pages import MappedPages
from lightning_zero3.engine.step_wrapper import StepWrapper
from lightning_zero3.model.parameter import bindings_of, masters_of


def unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, StepWrapper) else module


def with_masters(checkpoint: dict[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """Masters are training state, so they go with an optimizer. Each is named after its module's key."""
    if not any(isinstance(value, Optimizer) for value in state.values()):
        return checkpoint
    saved: dict[str, Tensor] = {
        f"{key}.{name}": master
        for key, value in state.items()
        if isinstance(value, nn.Module)
        for name, master in masters_of(unwrapped(value)).items()
        if name in checkpoint.get(key, ())
    }
    return extension.adding(checkpoint, "masters", saved)


def with_configs(checkpoint: dict[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    records: dict[str, pretrained.Record] = {}
    for key, value in state.items():
        if isinstance(value, nn.Module):
            records |= pretrained.records_of(unwrapped(value), f"{key}.")
    return extension.adding(checkpoint, "configs", records)


def restore(
    targets: Mapping[str, nn.Module | Optimizer],
    checkpoint: dict[str, Any],
    strict: bool,
    path: str | Path,
    exchange: Exchange,
) -> None:
    """Move each target's entry out of `checkpoint`. Nothing is overwritten unless all fit. Collective."""
    modules = {key: unwrapped(target) for key, target in targets.items() if isinstance(target, nn.Module)}
    optimizers = {key: target for key, target in targets.items() if isinstance(target, Optimizer)}
    with failing_together(exchange, "the check of a checkpoint"):
        for key, module in modules.items():
            matching.check_module(module, checkpoint[key], strict, path)
        states = [checkpoint[key] for key in optimizers]
        matching.check_optimizers(list(optimizers.values()), states, nn.ModuleList(modules.values()), path)
    pages = MappedPages()
    for key, module in modules.items():
        with pages:
            module.load_state_dict(checkpoint.pop(key), strict=strict)
        own = extension.part_under(checkpoint, "masters", key)
        if own and optimizers and not bindings_of(module.parameters()):
            warnings.warn(
                f"The fp32 masters of {key!r} are lost. Call `fabric.load` after `fabric.setup`.", stacklevel=1
            )
        if own:
            masters.restore(module, own)
    for key, optimizer in optimizers.items():
        is_served = "load_state_dict" in vars(optimizer)  # torch's own would keep what still depends on the file.
        saved = checkpoint.pop(key)
        optimizer.load_state_dict(pages.lazy_state(saved) if is_served else map_tensors(Tensor.clone, saved))
