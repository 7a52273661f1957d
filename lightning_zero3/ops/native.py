"""The C++ kernels of `csrc`. They take addresses, so every tensor is checked here first."""

from importlib import import_module

import torch
from torch import Tensor

from lightning_zero3.ops.master import REST_DTYPE, Master
from lightning_zero3.ops.reference import AdamStep


def instruction_sets() -> list[str]:
    """What this CPU can run, fastest first. Raises ImportError if nothing was compiled."""
    return import_module("lightning_zero3._native").instruction_sets()


class NativeKernels:
    """The kernels for one instruction set, with threads that end when this object does."""

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        native = import_module("lightning_zero3._native")
        self.instruction_set = instruction_set or instruction_sets()[0]
        self._runner = native.Runner(self.instruction_set, threads)
        self._dtypes = {getattr(torch, name): dtype for name, dtype in native.Dtype.__members__.items()}

    def adam(self, master: Master, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamStep) -> None:
        (weight, rest), numel = master, grad.numel()
        assert (None if rest is None else rest.dtype) == REST_DTYPE.get(weight.dtype)
        assert exp_avg.dtype == exp_avg_sq.dtype == torch.float32
        self._runner.adam(
            _address(weight, numel),
            0 if rest is None else _address(rest, numel),
            self._dtypes[weight.dtype],
            _address(grad, numel),
            self._dtypes[grad.dtype],
            _address(exp_avg, numel),
            _address(exp_avg_sq, numel),
            numel,
            step,
        )

    def accumulate(self, total: Tensor, value: Tensor, scale: float, overwrite: bool) -> float:
        assert total.dtype == torch.float32
        numel = total.numel()
        return self._runner.accumulate(
            _address(total, numel), _address(value, numel), self._dtypes[value.dtype], numel, scale, overwrite
        )


def _address(tensor: Tensor, numel: int) -> int:
    assert tensor.is_cpu and tensor.is_contiguous() and tensor.numel() == numel
    return tensor.data_ptr()
