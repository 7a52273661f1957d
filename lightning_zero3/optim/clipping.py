"""Exact gradient clipping that moves no data: it only changes each accumulator's pending scale or bound."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_zero3.partition.chunk import Slot
from lightning_zero3.partition.partitioner import Partitioner, binding_of


def total_norm(partitioner: Partitioner, parameters: Iterable[Tensor]) -> float:
    """The 2-norm of their gradients. Collective."""
    return _norm(partitioner, *_gradients(partitioner, parameters))


def clip_by_norm(
    partitioner: Partitioner, parameters: Iterable[Tensor], limit: float, error_if_nonfinite: bool = False
) -> float:
    """As `torch.nn.utils.clip_grad_norm_`. Collective."""
    slots, plain = _gradients(partitioner, parameters)
    norm = _norm(partitioner, slots, plain)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(
            "The gradients' norm is non-finite. To clip them all the same, set `error_if_nonfinite=False`."
        )
    factor = limit / (norm + 1e-6)
    if not factor >= 1:  # A NaN spreads to every gradient, as it does in torch.
        for slot in slots:
            partitioner.accumulators.sums[slot].multiply(factor)
        for gradient in plain:
            gradient.detach().mul_(factor)
    return norm


def clip_by_value(partitioner: Partitioner, parameters: Iterable[Tensor], limit: float) -> None:
    """As `torch.nn.utils.clip_grad_value_`. Collective."""
    slots, plain = _gradients(partitioner, parameters)
    for slot in slots:
        total = partitioner.accumulators.sums[slot]
        total.bound = min(total.bound, limit)
    for gradient in plain:
        gradient.detach().clamp_(-limit, limit)


def _norm(partitioner: Partitioner, slots: list[Slot], plain: list[Tensor]) -> float:
    return math.hypot(partitioner.accumulators.norm(slots), float(torch.nn.utils.get_total_norm(plain)) if plain else 0)


def _gradients(partitioner: Partitioner, parameters: Iterable[Tensor]) -> tuple[list[Slot], list[Tensor]]:
    """Those in the accumulators, and the ordinary ones: of tensors outside the module, or with a graph."""
    partitioner.collect_gradients()
    slots, plain = [], []
    for parameter in parameters:
        bound = binding_of(parameter)
        if bound is not None and bound.slot in partitioner.accumulators.sums:
            slots.append(bound.slot)
        elif parameter.grad is not None:
            plain.append(parameter.grad)
    return slots, plain
