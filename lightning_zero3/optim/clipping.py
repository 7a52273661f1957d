"""Exact gradient clipping that moves no data: it only changes each accumulator's pending scale or bound."""

import math
from collections.abc import Iterable
from functools import cache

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
    if (factor := factor_for(norm, limit)) != 1:
        for slot in slots:
            hooks.accumulators.sums[slot].multiply(factor)
        for gradient in plain:
            gradient.detach().mul_(factor)
    hooks.assigned.hand_back()
    return norm


def start_clipping_by_norm(hooks: GradientHooks, parameters: Iterable[Tensor], limit: float) -> None:
    """As `clip_by_norm`. A lone rank does not wait for the norm, and so prepares the step while backward still runs."""
    accumulators, parameters = hooks.accumulators, list(parameters)
    if accumulators.store.world.size == 1:
        hooks.collect("the gradients' norm")
        slots, plain = _split(hooks, parameters)
        if not plain and all(accumulators.sums[slot].bound == math.inf for slot in slots):
            norm = accumulators.start_norm(slots)
            factor = cache(lambda: factor_for(norm(), limit))
            for slot in slots:
                accumulators.sums[slot].multiply_later(factor)
            hooks.assigned.hand_back()
            return
    clip_by_norm(hooks, parameters, limit)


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


def factor_for(norm: float, limit: float) -> float:
    return min(limit / (norm + 1e-6), 1.0)  # In this order a NaN wins, and spreads to every gradient as in torch.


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
