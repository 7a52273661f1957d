"""Fits optimizer state that has its parameters' names to the positions of a live optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_zero3.checkpoint.matching import listed

NAMES = "parameter_names"  # Beside "state" and "param_groups": the name for each number.


def fitted(states: Sequence[Any], optimizers: Sequence[Optimizer], module: nn.Module) -> Sequence[Any]:
    """Renumber a DeepSpeed checkpoint's state to match the first optimizer. Other states are returned as they are."""
    has_names = len(states) == 1 and isinstance(states[0], Mapping) and NAMES in states[0]
    return [_fitted(states[0], optimizers[0], module)] if has_names and optimizers else states


def _fitted(saved: Mapping[str, Any], optimizer: Optimizer, module: nn.Module) -> dict[str, Any]:
    """Match saved state to the optimizer's parameters by name. Frozen ones, which DeepSpeed leaves out, get none."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    numbers = {id(parameters[name]): number for number, name in enumerate(saved[NAMES]) if name in parameters}
    group_of = {number: index for index, group in enumerate(saved["param_groups"]) for number in group["params"]}
    state, groups, count = dict[int, Any](), [], 0
    for index, group in enumerate(optimizer.param_groups):
        found = {at: numbers[id(p)] for at, p in enumerate(group["params"], count) if id(p) in numbers}
        sources = {group_of.pop(number) for number in found.values() if number in group_of}
        if len(sources) > 1:
            raise ValueError(
                f"Group {index} of the optimizer has parameters from groups {sorted(sources)} of the DeepSpeed "
                "checkpoint. Group the parameters as they were when it was saved."
            )
        options = saved["param_groups"][sources.pop()] if sources else group
        groups.append({**options, "params": list(range(count, count := count + len(group["params"])))})
        state |= {at: saved["state"][number] for at, number in found.items() if number in saved["state"]}
    if group_of:
        raise ValueError(
            f"The DeepSpeed checkpoint has optimizer state for {listed([saved[NAMES][n] for n in group_of])}, which "
            "the optimizer does not have. Give it the parameters that it had when the checkpoint was saved."
        )
    return {"state": state, "param_groups": groups}
