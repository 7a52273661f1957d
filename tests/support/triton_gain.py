"""A layer whose forward and backward read the weight through its pointer."""

import torch
import triton
import triton.language as tl


@triton.jit
def _multiply(rows, gain, result, width):
    column = tl.arange(0, 64)
    at, inside = tl.program_id(0) * width + column, column < width
    tl.store(result + at, tl.load(rows + at, inside) * tl.load(gain + column, inside), inside)


def multiply(rows, gain):
    result = torch.empty_like(rows := rows.contiguous())
    _multiply[(len(rows),)](rows, gain, result, len(gain))
    return result


class Gain(torch.autograd.Function):
    @staticmethod
    def forward(context, rows, gain):
        context.save_for_backward(rows, gain)
        return multiply(rows, gain)

    @staticmethod
    def backward(context, gradient):
        rows, gain = context.saved_tensors
        return multiply(gradient, gain), (gradient * rows).sum(0)
