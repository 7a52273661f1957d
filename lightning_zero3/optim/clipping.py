"""Exact gradient clipping that moves no data: it only changes each accumulator's pending scale or bound."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_zero3.gradients.hooks import GradientHooks
from lightning_zero3.model.parameter import binding_of
from lightning_zero3.shards.chunk import Slot


def total_norm(hooks: GradientHooks, parameters: Iterable[Tensor]) -> float:
    """Return the 2-norm of their gradients. Collective."""
    norm = _norm(hooks, *_gradients(hooks, parameters))
    hooks.assigned.hand_back()
    return norm


def clip_by_norm(
    hooks: GradientHooks, parameters: Iterable[Tensor], limit: float, error_if_nonfinite: bool = False
) -> float:
    """As `torch.nn.utils.clip_grad_norm_`. Collective."""
    slots, plain = _gradients(hooks, parameters)
    norm = _norm(hooks, slots, plain)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(
            "The gradients' norm is non-finite. To clip them all the same, set `error_if_nonfinite=False`."
        )
    factor = limit / (norm + 1e-6)
    if not factor >= 1:  # A NaN spreads to every gradient, as it does in torch.
        for slot in slots:
            hooks.accumulators.sums[slot].multiply(factor)
        for gradient in plain:
            gradient.detach().mul_(factor)
    hooks.assigned.hand_back()
    return norm


def clip_by_value(hooks: GradientHooks, parameters: Iterable[Tensor], limit: float) -> None:
    """As `torch.nn.utils.clip_grad_value_`. Collective."""
    slots, plain = _gradients(hooks, parameters)
    for slot in slots:
        total = hooks.accumulators.sums[slot]
        total.bound = min(total.bound, limit)
    for gradient in plain:
        gradient.detach().clamp_(-limit, limit)
    hooks.assigned.hand_back()


def _norm(hooks: GradientHooks, slots: list[Slot], plain: list[Tensor]) -> float:
    return math.hypot(hooks.accumulators.norm(slots), float(torch.nn.utils.get_total_norm(plain)) if plain else 0)


def _gradients(hooks: GradientHooks, parameters: Iterable[Tensor]) -> tuple[list[Slot], list[Tensor]]:
    """Split the gradients into sums, and ordinary ones: those of tensors outside the module, or with a graph."""
    hooks.collect()
    slots, plain = [], []
    for parameter in parameters:
        bound = binding_of(parameter)
        if bound is not None and bound.slot in hooks.accumulators.sums:
            slots.append(bound.slot)
        elif parameter.grad is not None:
            plain.append(parameter.grad)
    return slots, plain
