"""The C++ kernels of `csrc`. They take addresses, so every tensor is checked here first."""

import math
from collections.abc import Sequence
from importlib import import_module
from itertools import pairwise

import torch
from torch import Tensor

from lightning_zero3.ops.compact import BLOCK_NUMEL
from lightning_zero3.ops.master import REST_DTYPE, Master
from lightning_zero3.ops.rules import MOST_STATES, Step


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
        self._formats = {getattr(torch, name): each for name, each in native.Format.__members__.items()}
        self._rules = dict(native.Rule.__members__)

    def update(
        self, master: Master, grad: Tensor, state: Sequence[Tensor | None], step: Step, stores_state: bool = True
    ) -> None:
        assert (None if master.rest is None else master.rest.dtype) == REST_DTYPE.get(master.weight.dtype)
        self._runner.update([self._job(master, grad, state, step, stores_state)])

    def update_all(self, jobs: Sequence[tuple[Sequence[Tensor], Tensor, Step]]) -> None:
        """Run `update` on many fp32 tensors. Each job is a weight with its state, its gradient, and its step.

        A model has many small tensors, so the threads are woken once for all, unless weights overlap.
        """
        assert all(weight.dtype == torch.float32 for (weight, *_), _, _ in jobs)
        updates = [self._job((weight, None), grad, state, step) for (weight, *state), grad, step in jobs]
        spans = sorted((weight.data_ptr(), weight.data_ptr() + weight.nbytes) for (weight, *_), _, _ in jobs)
        overlap = any(stop > start for (_, stop), (start, _) in pairwise(spans))
        for batch in ([update] for update in updates) if overlap else [updates]:
            self._runner.update(batch)

    def update_state(self, grad: Tensor, state: Sequence[Tensor | None], step: Step) -> None:
        """Do what `update` does to the state, for a step in which that does not depend on the weight."""
        assert not step.l2
        self._runner.update([self._job((None, None), grad, state, step)])

    def accumulate(self, total: Tensor, value: Tensor, scale: float, overwrite: bool) -> float:
        assert total.dtype in (torch.float32, torch.bfloat16)
        numel = total.numel()
        operands = _address(total, numel), self._dtypes[total.dtype], _address(value, numel), self._dtypes[value.dtype]
        return math.sqrt(self._runner.accumulate(*operands, numel, scale, overwrite))

    def _job(
        self,
        master: Sequence[Tensor | None],
        grad: Tensor,
        state: Sequence[Tensor | None],
        step: Step,
        stores_state: bool = True,
    ) -> tuple[object, ...]:
        dtypes = [torch.float32 if tensor is None else tensor.dtype for tensor in state]
        formats = [self._formats[dtype] for dtype in dtypes + [torch.float32] * (MOST_STATES - len(state))]
        assert all(tensor is None or tensor.itemsize == dtypes[0].itemsize for tensor in state)
        assert not dtypes or dtypes[0] == torch.float32 or grad.numel() % BLOCK_NUMEL == 0
        numel, weight = grad.numel(), grad if master[0] is None else master[0]
        addresses = [_address(tensor, numel) for tensor in (*master, *state)] + [0] * (MOST_STATES - len(state))
        weight_dtype, grad_dtype, rule = self._dtypes[weight.dtype], self._dtypes[grad.dtype], self._rules[step.rule]
        gradient = _address(grad, numel), grad_dtype
        return addresses, formats, stores_state, weight_dtype, *gradient, numel, rule, step.numbers, step.seed


def _address(tensor: Tensor | None, numel: int) -> int:
    if tensor is None:
        return 0
    assert tensor.is_cpu and tensor.is_contiguous() and tensor.numel() == numel
    return tensor.data_ptr()
