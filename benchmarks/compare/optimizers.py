"""Optimizers that people bring in the place of torch's AdamW."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn


def adamw_class(name: str) -> type[torch.optim.Optimizer]:
    if name == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit  # Only this row needs it.

        return AdamW8bit
    return {"adamw": torch.optim.AdamW, "handwritten": HandwrittenAdamW}[name]


class HandwrittenAdamW(torch.optim.Optimizer):
    """AdamW from torch's operators, a tensor at a time."""

    def __init__(self, parameters: Iterable[Tensor], **settings: Any) -> None:
        super().__init__(parameters, settings)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        loss = closure and closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)
        return loss

    @torch.no_grad()
    def _update(self, parameter: Tensor, group: dict[str, Any]) -> None:
        (first, second), gradient = group["betas"], parameter.grad
        if not (state := self.state[parameter]):
            state |= {"step": 0, "mean": torch.zeros_like(parameter), "square": torch.zeros_like(parameter)}
        state["step"] += 1
        state["mean"].lerp_(gradient, 1 - first)
        state["square"].mul_(second).addcmul_(gradient, gradient, value=1 - second)
        root = (state["square"] / (1 - second ** state["step"])).sqrt_().add_(group["eps"])
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.addcdiv_(state["mean"], root, value=-group["lr"] / (1 - first ** state["step"]))


class MuonBesideAdamW(torch.optim.Optimizer):
    """torch's Muon for the layers' matrices and AdamW for the rest, as one optimizer that shares their groups."""

    def __init__(self, model: nn.Module, layers: nn.Module, settings: dict[str, Any]) -> None:
        matrices = dict.fromkeys(p for p in layers.parameters() if p.ndim == 2 and p.requires_grad)
        others = [p for p in model.parameters() if p not in matrices and p.requires_grad]
        self.parts: list[torch.optim.Optimizer] = [
            torch.optim.Muon(list(matrices), settings["lr"], settings["weight_decay"], adjust_lr_fn="match_rms_adamw"),
            *([torch.optim.AdamW(others, **settings)] if others else []),
        ]
        super().__init__([group for part in self.parts for group in part.param_groups], {})
        for part in self.parts:
            part.state = self.state

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        loss = closure and closure()
        for part in self.parts:
            part.step()
        return loss
