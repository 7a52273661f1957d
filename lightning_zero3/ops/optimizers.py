"""Optimizers with the names, arguments, mathematics and state keys of DeepSpeed's.

"CPU" and "Fused" are only names here: each runs on any device. Each `_read` also serves DeepSpeed's own class, so it
uses nothing that the original lacks.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero3.ops import reference, rules
from lightning_zero3.ops.kernels import KernelSet
from lightning_zero3.ops.master import Master
from lightning_zero3.ops.stepping import Group, KernelOptimizer

Parameters = Iterable[Tensor] | Iterable[Group]
Constructor = TypeVar("Constructor", bound=Callable[..., None])


def _serving_the_cli(constructor: Constructor) -> Constructor:
    """Drop the `model_params=None` that LightningCLI passes after the real parameters, taking it for an option."""

    @wraps(constructor)
    def construct(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if args and kwargs.get("model_params") is None:
            kwargs.pop("model_params", None)
        constructor(optimizer, *args, **kwargs)

    return cast(Constructor, construct)


def _betas(group: Group) -> tuple[float, float]:
    """Return the betas rounded to fp32, as DeepSpeed has them. For 0.999 that changes the second moment by 1.3e-5."""
    beta1, beta2 = (float(np.float32(float(beta))) for beta in group["betas"])
    return beta1, beta2


def _read_adam(optimizer: Any, group: Group) -> rules.Adam:
    lr, eps, weight_decay = (float(group[name]) for name in ("lr", "eps", "weight_decay"))
    return rules.Adam(lr, *_betas(group), eps, weight_decay, bool(optimizer.adam_w_mode), group["bias_correction"])


def _read_lamb(group: Group) -> rules.Lamb:
    numbers = [float(group[name]) for name in ("eps", "weight_decay", "min_coeff", "max_coeff")]
    return rules.Lamb._make([float(group["lr"]), *_betas(group), *numbers, group["bias_correction"]])


class DeepSpeedCPUAdam(KernelOptimizer):
    """AdamW, or Adam with L2 decay.

    Args:
        model_params: The parameters, or groups of them.
        lr: The learning rate.
        bias_correction: Whether the moments are corrected for having started at zero.
        betas: How slowly the two moments forget.
        eps: Added to the root of the second moment.
        weight_decay: The decay of the weights.
        amsgrad: Must be False.
        adamw_mode: Whether the decay is decoupled, as in AdamW, or added to the gradient.
        fp32_optimizer_states: Whether a 16-bit parameter's moments are fp32. Under the strategy they always are.
    """

    _keys, _attributes = ("exp_avg", "exp_avg_sq"), ("adam_w_mode", "fp32_optimizer_states")
    _read = staticmethod(_read_adam)

    @_serving_the_cli
    def __init__(
        self,
        model_params: Any = None,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(model_params, defaults | {"bias_correction": bias_correction, "amsgrad": amsgrad})
        self.adam_w_mode, self.fp32_optimizer_states = adamw_mode, fp32_optimizer_states


class FusedAdam(KernelOptimizer):
    """AdamW, or Adam with L2 decay.

    Args:
        params: The parameters, or groups of them.
        lr: The learning rate.
        bias_correction: Whether the moments are corrected for having started at zero.
        betas: How slowly the two moments forget.
        eps: Added to the root of the second moment.
        adam_w_mode: Whether the decay is decoupled, as in AdamW, or added to the gradient.
        weight_decay: The decay of the weights.
        amsgrad: Must be False.
        set_grad_none: Whether `zero_grad` drops the gradients, or fills them with zeros.
    """

    _keys, _attributes = ("exp_avg", "exp_avg_sq"), ("adam_w_mode", "set_grad_none")
    _read = staticmethod(_read_adam)

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        self._check(defaults | {"amsgrad": amsgrad})
        super().__init__(params, defaults | {"bias_correction": bias_correction})
        self.adam_w_mode, self.set_grad_none = adam_w_mode, set_grad_none


class DeepSpeedCPUAdagrad(KernelOptimizer):
    """Adagrad. A sparse gradient updates only the rows that it has.

    Args:
        model_params: The parameters, or groups of them.
        lr: The learning rate.
        eps: Added to the root of the sum of squares.
        weight_decay: The decay of the weights, which is added to the gradient.
        amsgrad: Has no effect, as in DeepSpeed.
        fp32_optimizer_states: Whether a 16-bit parameter's sum is fp32. Under the strategy it always is.
    """

    _keys, _attributes = ("exp_avg_sq",), ("fp32_optimizer_states",)

    @_serving_the_cli
    def __init__(
        self,
        model_params: Any = None,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, {"lr": lr, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad})
        self.fp32_optimizer_states = fp32_optimizer_states

    @staticmethod
    def _read(optimizer: Any, group: Group) -> rules.Adagrad:
        return rules.Adagrad(float(group["lr"]), 0.0, float(group["eps"]), float(group["weight_decay"]), "exp_avg_sq")

    def _update_sparse(self, group: Group, count: int, tensors: Sequence[Tensor], grad: Tensor) -> None:
        grad = grad.coalesce()
        at = tuple(grad.indices())
        rows = [tensor[at] for tensor in tensors]
        self._update_dense(group, count, rows, grad.values())
        for tensor, values in zip(tensors, rows, strict=True):
            tensor[at] = values


class DeepSpeedCPULion(KernelOptimizer):
    """Lion. As in DeepSpeed, an element whose gradient and moment are zero moves down by the rate.

    Args:
        model_params: The parameters, or groups of them.
        lr: The learning rate.
        betas: The moment's share in the direction, and how slowly it forgets.
        weight_decay: The decoupled decay of the weights.
        fp32_optimizer_states: Whether a 16-bit parameter's moment is fp32. Under the strategy it always is.
    """

    _keys, _attributes = ("exp_avg",), ("fp32_optimizer_states",)

    @_serving_the_cli
    def __init__(
        self,
        model_params: Any = None,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        self.fp32_optimizer_states = fp32_optimizer_states

    @staticmethod
    def _read(optimizer: Any, group: Group) -> rules.Lion:
        return rules.Lion(float(group["lr"]), *_betas(group), float(group["weight_decay"]), sign_of_zero=1.0)

    def _state_of(self, parameter: Tensor) -> dict[str, Any]:
        state = super()._state_of(parameter)
        if "exp_avg_sq" not in state:  # DeepSpeed never uses it, so one zero will do.
            state["exp_avg_sq"] = state["exp_avg"].new_zeros(()).expand(parameter.shape)
        return state


class FusedLion(KernelOptimizer):
    """Lion. As in DeepSpeed, an element whose gradient and moment are zero moves up by the rate.

    Args:
        params: The parameters, or groups of them.
        lr: The learning rate.
        betas: The moment's share in the direction, and how slowly it forgets.
        weight_decay: The decoupled decay of the weights.
        set_grad_none: Whether `zero_grad` drops the gradients, or fills them with zeros.
    """

    _keys, _attributes = ("exp_avg",), ("set_grad_none",)

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        self.set_grad_none = set_grad_none

    @staticmethod
    def _read(optimizer: Any, group: Group) -> rules.Lion:
        return rules.Lion(float(group["lr"]), *_betas(group), float(group["weight_decay"]), sign_of_zero=-1.0)


class FusedLamb(KernelOptimizer):
    """LAMB: Adam's direction, scaled for each parameter by the ratio of its norm to the direction's.

    Args:
        params: The parameters, or groups of them.
        lr: The learning rate.
        bias_correction: Whether the rate is corrected for the moments' having started at zero.
        betas: How slowly the two moments forget.
        eps: Added to the root of the second moment.
        eps_inside_sqrt: Add `eps` before the root is taken. No kernel does that, so it is slower.
        weight_decay: The decay of the weights, which is added to the direction.
        max_grad_norm: Must be 0. Clip with `Trainer(gradient_clip_val=...)`.
        max_coeff: The largest ratio.
        min_coeff: The smallest ratio.
        amsgrad: Must be False.
    """

    _keys, _attributes = ("exp_avg", "exp_avg_sq"), ("eps_mode",)
    _takes_one_pass = False

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        self._check(defaults | {"amsgrad": amsgrad})
        limits = {"max_grad_norm": max_grad_norm, "max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(params, defaults | limits | {"bias_correction": bias_correction})
        self.eps_mode = 0 if eps_inside_sqrt else 1

    @staticmethod
    def _read(optimizer: Any, group: Group) -> rules.Lamb | None:
        return _read_lamb(group) if optimizer.eps_mode == 1 and not group["max_grad_norm"] else None

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group.get("max_grad_norm"):  # DeepSpeed's raises a TypeError at the step, unless its engine passes norms.
            raise ValueError("FusedLamb does not clip by `max_grad_norm`. Use `Trainer(gradient_clip_val=...)`.")

    def _update(
        self, kernels: KernelSet, group: Group, count: int, weight: Tensor, grad: Tensor, moments: Sequence[Tensor]
    ) -> None:
        """Take one LAMB step. The trust ratio stays on the device, so that the host need not synchronize."""
        lamb, direction = _read_lamb(group), weight.clone()
        kernels.update(Master(direction), grad, moments, lamb.direction)
        if self.eps_mode == 0:
            direction = moments[0] / (moments[1] + lamb.eps).sqrt_() + weight * lamb.weight_decay
        weight_norm, direction_norm = (
            reference.sum_of_squares(weight).sqrt(),
            reference.sum_of_squares(direction).sqrt(),
        )
        ratio = (weight_norm / direction_norm).clamp_(max=lamb.max_trust).clamp_(min=lamb.min_trust)
        trust = torch.where((weight_norm == 0) | (direction_norm == 0), 1.0, ratio)
        weight.addcmul_(direction, trust, value=-lamb.step_size(count))
