"""The Triton kernels, for state on the GPU. They run on the current stream."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_zero3.ops.master import Master
from lightning_zero3.ops.reference import AdamStep

_BLOCK_NUMEL = 1024


def adam(master: Master, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamStep) -> None:
    weight, rest = master
    split, copy = weight.dtype == torch.bfloat16, weight.dtype == torch.float16
    if split:
        weight = weight.view(torch.int16)
    if numel := grad.numel():
        tensors = weight, weight if rest is None else rest, grad, exp_avg, exp_avg_sq
        _adam[(triton.cdiv(numel, _BLOCK_NUMEL),)](*tensors, numel, *map(float, step), split, copy, _BLOCK_NUMEL)


def accumulate(total: Tensor, value: Tensor, scale: float, overwrite: bool) -> float:
    blocks = triton.cdiv(total.numel(), _BLOCK_NUMEL)
    squares = torch.empty(blocks, dtype=torch.float32, device=total.device)
    if blocks:
        _accumulate[(blocks,)](total, value, squares, total.numel(), float(scale), overwrite, _BLOCK_NUMEL)
    return float(squares.sum(dtype=torch.float64))  # Blocks the calling thread, which is a worker.


@triton.jit
def _adam(  # type: ignore[no-untyped-def]
    weight_ptr,
    rest_ptr,
    grad_ptr,
    exp_avg_ptr,
    exp_avg_sq_ptr,
    numel,
    grad_scale,
    grad_bound,
    l2,
    shrink,
    one_minus_beta1,
    beta2,
    one_minus_beta2,
    root_correction,
    eps,
    step_size,
    SPLIT: tl.constexpr,
    COPY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < numel
    if SPLIT:
        high = tl.load(weight_ptr + at, inside).to(tl.int32)
        weight = ((high << 16) + tl.load(rest_ptr + at, inside).to(tl.int32)).to(tl.float32, bitcast=True)
    else:
        weight = tl.load(rest_ptr + at, inside)

    grad = tl.load(grad_ptr + at, inside).to(tl.float32) * grad_scale
    grad = tl.where(grad > grad_bound, grad_bound, tl.where(grad < -grad_bound, -grad_bound, grad))
    if l2 != 0:
        grad += weight * l2
    exp_avg = tl.load(exp_avg_ptr + at, inside)
    exp_avg += (grad - exp_avg) * one_minus_beta1
    exp_avg_sq = tl.load(exp_avg_sq_ptr + at, inside) * beta2 + grad * one_minus_beta2 * grad
    denominator = tl.sqrt_rn(exp_avg_sq) * root_correction + eps
    weight = weight * shrink - tl.div_rn(exp_avg * step_size, denominator)
    tl.store(exp_avg_ptr + at, exp_avg, inside)
    tl.store(exp_avg_sq_ptr + at, exp_avg_sq, inside)

    if SPLIT:
        bits = tl.where(weight != weight, 0x7FC00000, weight.to(tl.int32, bitcast=True))  # See `master.encode`.
        tl.store(weight_ptr + at, ((bits + 0x8000) >> 16).to(tl.int16), inside)
        tl.store(rest_ptr + at, bits.to(tl.int16), inside)
    else:
        tl.store(rest_ptr + at, weight, inside)
        if COPY:
            tl.store(weight_ptr + at, weight.to(tl.float16), inside)


@triton.jit
def _accumulate(  # type: ignore[no-untyped-def]
    total_ptr, value_ptr, squares_ptr, numel, scale, OVERWRITE: tl.constexpr, BLOCK: tl.constexpr
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < numel
    total = tl.load(value_ptr + at, inside, other=0.0).to(tl.float32) * scale
    if not OVERWRITE:
        total += tl.load(total_ptr + at, inside, other=0.0)
    tl.store(total_ptr + at, total, inside)
    tl.store(squares_ptr + tl.program_id(0), tl.sum(total * total))
