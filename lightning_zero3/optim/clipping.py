"""Exact gradient clipping that moves no data: it only changes each accumulator's pending scale or bound."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_zero3.gradients.hooks import GradientHooks
from lightning_zero3.model.parameter import binding_of, bindings_of
from lightning_zero3.shards.chunk import Slot


def total_norm(hooks: GradientHooks, parameters: Iterable[Tensor]) -> float:
    """Return the 2-norm of their gradients. Collective."""
    norm, _, _ = _norm(hooks, list(parameters))
    hooks.assigned.hand_back()
    return norm


def clip_by_norm(
    hooks: GradientHooks, parameters: Iterable[Tensor], limit: float, error_if_nonfinite: bool = False
) -> float:
    """As `torch.nn.utils.clip_grad_norm_`. Collective."""
    norm, slots, plain = _norm(hooks, list(parameters))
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
    hooks.collect("clipping by value")
    slots, plain = _split(hooks, parameters)
    for slot in slots:
        total = hooks.accumulators.sums[slot]
        total.bound = min(total.bound, limit)
    for gradient in plain:
        gradient.detach().clamp_(-limit, limit)
    hooks.assigned.hand_back()


def _norm(hooks: GradientHooks, parameters: list[Tensor]) -> tuple[float, list[Slot], list[Tensor]]:
    """Return the norm, and what `_split` does. It blocks, since its callers branch on it."""
    accumulators = hooks.accumulators

    def summed() -> list[Slot]:
        return [bound.slot for bound in bindings_of(parameters) if bound.slot in accumulators.sums]

    if any(total.bound != math.inf for total in accumulators.sums.values()):
        hooks.collect("the norm of clamped gradients")
        accumulators.apply_bounds(summed())
    everyones = hooks.collect("the gradients' norm", lambda: accumulators.own_norm(summed()))
    slots, plain = _split(hooks, parameters)
    of_plain = float(torch.nn.utils.get_total_norm(plain)) if plain else 0
    return math.hypot(math.sqrt(sum(theirs * theirs for theirs in everyones)), of_plain), slots, plain


def _split(hooks: GradientHooks, parameters: Iterable[Tensor]) -> tuple[list[Slot], list[Tensor]]:
    """Split the gradients into sums, and ordinary ones: those of tensors outside the module, or with a graph."""
    slots, plain = [], []
    for parameter in parameters:
        bound = binding_of(parameter)
        if bound is not None and bound.slot in hooks.accumulators.sums:
            slots.append(bound.slot)
        elif parameter.grad is not None:
            plain.append(parameter.grad)
    return slots, plain
