# mypy: disable-error-code="no-untyped-def"
"""The Triton kernels. They run on the current stream, and make the host wait for nothing.

Like the C++ kernels they avoid fused multiply-adds, so a weight gets the same bits wherever it is updated.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_zero3.ops.gpu_compact import load_state, store_state
from lightning_zero3.ops.master import Master
from lightning_zero3.ops.rules import MOST_STATES, Step

_BLOCK_NUMEL = 1024


def update(master: Master, grad: Tensor, state: Sequence[Tensor | None], step: Step) -> None:
    if numel := grad.numel():
        tensors = *master, grad, *state, *[None] * (MOST_STATES - len(state))
        launch = _update[(triton.cdiv(numel, _BLOCK_NUMEL),)]
        launch(*tensors, numel, *step.numbers, step.seed, step.rule, _BLOCK_NUMEL, enable_fp_fusion=False)


def copy_master(target: Master, source: Master) -> None:
    """As `target.assign(source.value())`, in one pass."""
    if numel := source.weight.numel():
        _copy_master[(triton.cdiv(numel, _BLOCK_NUMEL),)](*target, *source, numel, _BLOCK_NUMEL)


def accumulate(total: Tensor, value: Tensor, scale: float, overwrite: bool) -> Tensor:
    blocks = triton.cdiv(total.numel(), _BLOCK_NUMEL)
    norms = torch.empty(blocks, dtype=torch.float32, device=total.device)
    if blocks:
        launch = _accumulate[(blocks,)]
        launch(total, value, norms, total.numel(), float(scale), overwrite, _BLOCK_NUMEL, enable_fp_fusion=False)
    return torch.linalg.vector_norm(norms)


@triton.jit(do_not_specialize=["seed"])
def _update(
    weight_ptr,
    rest_ptr,
    grad_ptr,
    first_ptr,
    second_ptr,
    third_ptr,
    numel,
    grad_scale,
    grad_bound,
    l2,
    shrink,
    c0,
    c1,
    c2,
    c3,
    c4,
    c5,
    seed,
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Update one block of elements by `RULE`. See Note [The kernel frame]."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < numel
    weight = _load_master(weight_ptr, rest_ptr, at, inside)
    grad = tl.load(grad_ptr + at, inside).to(tl.float32) * grad_scale
    grad = tl.where(grad > grad_bound, grad_bound, tl.where(grad < -grad_bound, -grad_bound, grad))
    if l2 != 0:
        grad += weight * l2

    absent = tl.zeros_like(grad)
    first = absent if first_ptr is None else load_state(first_ptr + at, inside, BLOCK)
    second = absent if second_ptr is None else load_state(second_ptr + at, inside, BLOCK)
    third = absent if third_ptr is None else load_state(third_ptr + at, inside, BLOCK)
    if RULE == "adam":
        change, first, second = _adam(grad, first, second, c0, c1, c2, c3, c4, c5)
    elif RULE == "sgd":
        change, first = _sgd(grad, first, c0, c1, c2, c3)
    elif RULE == "adagrad":
        change, first = _adagrad(grad, first, c0, c1)
    elif RULE == "rmsprop":
        change, first, second, third = _rmsprop(grad, first, second, third, c0, c1, c2, c3, c4, c5)
    elif RULE == "lion":
        change, first = _lion(grad, first, c0, c1, c2, c3, c4, c5)
    if first_ptr is not None:
        store_state(first_ptr + at, first, inside, seed, 0, BLOCK)
    if second_ptr is not None:
        store_state(second_ptr + at, second, inside, seed, 1, BLOCK)
    if third_ptr is not None:
        store_state(third_ptr + at, third, inside, seed, 2, BLOCK)

    _store_master(weight_ptr, rest_ptr, at, inside, weight * shrink - change)


@triton.jit
def _copy_master(target_ptr, target_rest_ptr, source_ptr, source_rest_ptr, numel, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < numel
    _store_master(target_ptr, target_rest_ptr, at, inside, _load_master(source_ptr, source_rest_ptr, at, inside))


@triton.jit
def _load_master(weight_ptr, rest_ptr, at, inside):
    """See `Master.value`."""
    weight = tl.load(weight_ptr + at, inside)
    if weight_ptr.dtype.element_ty == tl.bfloat16:
        high = weight.to(tl.int16, bitcast=True).to(tl.int32) << 16
        value = (high + tl.load(rest_ptr + at, inside).to(tl.int32)).to(tl.float32, bitcast=True)
        value = tl.where(value != value, high.to(tl.float32, bitcast=True), value)
    elif weight_ptr.dtype.element_ty == tl.float16:
        value = tl.load(rest_ptr + at, inside)
        value = tl.where(value.to(tl.float16) == weight, value, weight.to(tl.float32))
    else:
        value = weight
    return value


@triton.jit
def _store_master(weight_ptr, rest_ptr, at, inside, value):
    """See `master.encode`."""
    if weight_ptr.dtype.element_ty == tl.bfloat16:
        bits = tl.where(value != value, 0x7FC00000, value.to(tl.int32, bitcast=True))
        tl.store(weight_ptr + at, ((bits + 0x8000) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), inside)
        tl.store(rest_ptr + at, bits.to(tl.int16), inside)
    elif weight_ptr.dtype.element_ty == tl.float16:
        tl.store(weight_ptr + at, value.to(tl.float16), inside)
        tl.store(rest_ptr + at, value, inside)
    else:
        tl.store(weight_ptr + at, value, inside)


@triton.jit
def _adam(grad, exp_avg, exp_avg_sq, one_minus_beta1, beta2, one_minus_beta2, root_correction, eps, step_size):
    exp_avg += (grad - exp_avg) * one_minus_beta1
    exp_avg_sq = exp_avg_sq * beta2 + grad * one_minus_beta2 * grad
    return tl.div_rn(exp_avg * step_size, tl.sqrt_rn(exp_avg_sq) * root_correction + eps), exp_avg, exp_avg_sq


@triton.jit
def _sgd(grad, buffer, momentum, grad_share, nesterov, lr):
    buffer = buffer * momentum + grad * grad_share
    return tl.where(nesterov != 0, grad + buffer * momentum, buffer) * lr, buffer


@triton.jit
def _adagrad(grad, squares, eps, step_size):
    squares += grad * grad
    return tl.div_rn(grad * step_size, tl.sqrt_rn(squares) + eps), squares


@triton.jit
def _rmsprop(grad, square_avg, buffer, grad_avg, alpha, one_minus_alpha, centering, eps, momentum, lr):
    square_avg = square_avg * alpha + grad * one_minus_alpha * grad
    grad_avg += (grad - grad_avg) * centering
    buffer = buffer * momentum + tl.div_rn(grad, tl.sqrt_rn(square_avg - grad_avg * grad_avg) + eps)
    return buffer * lr, square_avg, buffer, grad_avg


@triton.jit
def _lion(grad, exp_avg, beta1, one_minus_beta1, beta2, one_minus_beta2, lr, sign_of_zero):
    blend = exp_avg * beta1 + grad * one_minus_beta1
    direction = (blend > 0).to(tl.float32) - (blend < 0).to(tl.float32)
    direction += (1.0 - direction * direction) * sign_of_zero
    return direction * lr, exp_avg * beta2 + grad * one_minus_beta2


@triton.jit
def _accumulate(total_ptr, value_ptr, norms_ptr, numel, scale, OVERWRITE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < numel
    total = tl.load(value_ptr + at, inside, other=0.0).to(tl.float32) * scale
    if not OVERWRITE:
        total += tl.load(total_ptr + at, inside, other=0.0).to(tl.float32)
    stored = total.to(total_ptr.dtype.element_ty)
    tl.store(total_ptr + at, stored, inside)
    total = stored.to(tl.float32)
    tl.store(norms_ptr + tl.program_id(0), tl.sqrt_rn(tl.sum(total * total)))
