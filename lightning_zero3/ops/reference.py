"""Each kernel in plain torch. This defines the mathematics, serves float64, and is the fallback.

All kernels take flat, contiguous tensors of one length on one device, and work in place.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_zero3.ops.master import Master


class AdamStep(NamedTuple):
    """The constants of one Adam or AdamW step, in the order of `AdamStep` in csrc/kernels.h."""

    grad_scale: float
    grad_bound: float  # The scaled gradient is clamped to plus or minus this.
    l2: float
    shrink: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    root_correction: float
    eps: float
    step_size: float


class AdamOptions(NamedTuple):
    """One parameter group's hyperparameters."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    maximize: bool = False

    def step(self, count: float, grad_scale: float = 1.0, grad_bound: float = math.inf) -> AdamStep:
        """The constants of step number `count`, which starts at 1."""
        return AdamStep(
            grad_scale=-grad_scale if self.maximize else grad_scale,
            grad_bound=grad_bound,
            l2=0.0 if self.decoupled else self.weight_decay,
            shrink=1 - self.lr * self.weight_decay if self.decoupled else 1.0,
            one_minus_beta1=1 - self.beta1,
            beta2=self.beta2,
            one_minus_beta2=1 - self.beta2,
            root_correction=(1 - self.beta2**count) ** -0.5,
            eps=self.eps,
            step_size=self.lr / (1 - self.beta1**count),
        )


def adam(master: Master, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamStep) -> None:
    weight = master.value()
    grad = (grad.to(weight.dtype) * step.grad_scale).clamp_(-step.grad_bound, step.grad_bound)
    if step.l2:
        grad.add_(weight, alpha=step.l2)
    exp_avg.lerp_(grad, step.one_minus_beta1)
    exp_avg_sq.mul_(step.beta2).addcmul_(grad, grad, value=step.one_minus_beta2)
    denominator = exp_avg_sq.sqrt().mul_(step.root_correction).add_(step.eps)
    master.assign(weight.mul_(step.shrink).addcdiv_(exp_avg, denominator, value=-step.step_size))


def accumulate(total: Tensor, value: Tensor, scale: float, overwrite: bool) -> float:
    """Add `scale * value` to `total`, or overwrite it with that. Return the total's sum of squares."""
    if overwrite:
        total.copy_(value).mul_(scale)
    else:
        total.add_(value, alpha=scale)
    return float(norm(total)) ** 2


def norm(value: Tensor) -> Tensor:
    """The 2-norm, in at least fp32, without making the host wait."""
    return torch.linalg.vector_norm(value, dtype=torch.promote_types(value.dtype, torch.float32))
