"""Each kernel in plain torch. This defines the mathematics, serves float64, and is the fallback.

All kernels take flat, contiguous tensors of one length on one device, and work in place.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_zero3.ops import compact
from lightning_zero3.ops.master import Master
from lightning_zero3.ops.rules import Step


def update(master: Master, grad: Tensor, state: Sequence[Tensor | None], step: Step) -> None:
    """Apply one optimizer step to `master` and `state`. See Note [The kernel frame]."""
    weight = master.value()
    grad = (grad.to(weight.dtype) * step.grad_scale).clamp_(-step.grad_bound, step.grad_bound)
    if step.l2:
        grad.add_(weight, alpha=step.l2)
    present = [_in_full(tensor, weight) for tensor in state]
    master.assign(weight.mul_(step.shrink).sub_(_RULES[step.rule](grad, *present, *step.constants)))
    for which, (stored, values) in enumerate(zip(state, present, strict=True)):
        if stored is not None and stored is not values:
            stored.copy_(compact.encode(values, stored.dtype, step.seed, which))


def accumulate(total: Tensor, value: Tensor, scale: float, overwrite: bool) -> Tensor:
    """Add `scale * value` to `total`, or overwrite it with that. Return the total's norm."""
    if overwrite:
        torch.mul(value.to(torch.promote_types(value.dtype, total.dtype)), scale, out=total)
    else:
        total.add_(value, alpha=scale)
    return norm(total)


def norm(value: Tensor) -> Tensor:
    """The 2-norm, in at least fp32, without making the host wait."""
    return torch.linalg.vector_norm(value, dtype=torch.promote_types(value.dtype, torch.float32))


def sum_of_squares(value: Tensor) -> Tensor:
    """Return the sum of squares. Slower than `norm`, but that is off by 2e-4 at 50M elements on the CPU."""
    return value.square().sum()


def _in_full(state: Tensor | None, weight: Tensor) -> Tensor:
    if state is None:
        return torch.zeros_like(weight)
    return compact.decode(state).to(weight.dtype) if state.dtype in compact.DTYPES else state


def _adam(grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, *constants: float) -> Tensor:
    one_minus_beta1, beta2, one_minus_beta2, root_correction, eps, step_size = constants
    exp_avg.lerp_(grad, one_minus_beta1)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=one_minus_beta2)
    return exp_avg * step_size / (exp_avg_sq.sqrt() * root_correction + eps)


def _sgd(grad: Tensor, buffer: Tensor, *constants: float) -> Tensor:
    momentum, grad_share, nesterov, lr = constants
    buffer.mul_(momentum).add_(grad, alpha=grad_share)
    return (grad + buffer * momentum if nesterov else buffer) * lr


def _adagrad(grad: Tensor, squares: Tensor, *constants: float) -> Tensor:
    eps, step_size = constants
    return grad * step_size / (squares.addcmul_(grad, grad).sqrt() + eps)


def _rmsprop(grad: Tensor, square_avg: Tensor, buffer: Tensor, grad_avg: Tensor, *constants: float) -> Tensor:
    alpha, one_minus_alpha, centering, eps, momentum, lr = constants
    square_avg.mul_(alpha).addcmul_(grad, grad, value=one_minus_alpha)
    grad_avg.lerp_(grad, centering)
    return buffer.mul_(momentum).addcdiv_(grad, (square_avg - grad_avg * grad_avg).sqrt() + eps) * lr


def _lion(grad: Tensor, exp_avg: Tensor, *constants: float) -> Tensor:
    beta1, one_minus_beta1, beta2, one_minus_beta2, lr, sign_of_zero = constants
    direction = (exp_avg * beta1 + grad * one_minus_beta1).sign()
    exp_avg.mul_(beta2).add_(grad, alpha=one_minus_beta2)
    return direction.masked_fill_(direction == 0, sign_of_zero) * lr


_RULES: dict[str, Callable[..., Tensor]] = {
    "adam": _adam,
    "sgd": _sgd,
    "adagrad": _adagrad,
    "rmsprop": _rmsprop,
    "lion": _lion,
}
