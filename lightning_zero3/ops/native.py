"""The C++ kernels of `csrc`. They take addresses, so every tensor is checked here first."""

import math
from collections.abc import Sequence
from importlib import import_module
from itertools import pairwise

import torch
from torch import Tensor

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
        self._rules = dict(native.Rule.__members__)

    def update(
        self,
        master: Master,
        grad: Tensor,
        state: Sequence[Tensor | None],
        step: Step,
        into: tuple[Master, Sequence[Tensor | None]] | None = None,
    ) -> None:
        """With `into`, the results go to that master and state instead, or nowhere for a None."""
        numel, dtypes = grad.numel(), _dtypes(master, state)
        assert dtypes[1] == REST_DTYPE.get(master.weight.dtype) and set(dtypes[2:]) <= {torch.float32, None}
        if into is not None:
            assert _dtypes(*into) in (dtypes, dtypes[:2] + [None] * len(state))
        addresses = _addresses(master, state, numel)
        update = (
            addresses,
            addresses if into is None else _addresses(*into, numel),
            self._dtypes[master.weight.dtype],
            _address(grad, numel),
            self._dtypes[grad.dtype],
            numel,
            self._rules[step.rule],
            step.numbers,
        )
        self._runner.update([update])

    def update_all(self, jobs: Sequence[tuple[Sequence[Tensor], Tensor, Step]]) -> None:
        """`update` for fp32 tensors: each weight with its state, its gradient, and its step.

        A model has many small tensors, so the threads are woken once for all, unless weights overlap.
        """
        fp32, updates = self._dtypes[torch.float32], []
        for (weight, *state), grad, step in jobs:
            assert all(tensor.dtype == torch.float32 for tensor in (weight, *state, grad))
            numel, rule = grad.numel(), self._rules[step.rule]
            addresses = _addresses((weight, None), state, numel)
            updates.append((addresses, addresses, fp32, _address(grad, numel), fp32, numel, rule, step.numbers))
        spans = sorted((update[0][0], update[0][0] + torch.float32.itemsize * update[5]) for update in updates)
        overlap = any(stop > start for (_, stop), (start, _) in pairwise(spans))
        for batch in ([update] for update in updates) if overlap else [updates]:
            self._runner.update(batch)

    def update_state(self, grad: Tensor, state: Sequence[Tensor | None], step: Step) -> None:
        """What `update` does to the state, for a step in which that does not depend on the weight."""
        assert not step.l2 and all(tensor is None or tensor.dtype == torch.float32 for tensor in state)
        numel, dtype = grad.numel(), self._dtypes[grad.dtype]
        addresses = _addresses((None, None), state, numel)
        rule = self._rules[step.rule]
        self._runner.update([(addresses, addresses, dtype, _address(grad, numel), dtype, numel, rule, step.numbers)])

    def accumulate(self, total: Tensor, value: Tensor, scale: float, overwrite: bool) -> float:
        assert total.dtype == torch.float32
        numel = total.numel()
        squares = self._runner.accumulate(
            _address(total, numel), _address(value, numel), self._dtypes[value.dtype], numel, scale, overwrite
        )
        return math.sqrt(squares)


def _dtypes(master: Master, state: Sequence[Tensor | None]) -> list[torch.dtype | None]:
    return [None if tensor is None else tensor.dtype for tensor in (*master, *state)]


def _addresses(master: Sequence[Tensor | None], state: Sequence[Tensor | None], numel: int) -> list[int]:
    return [_address(tensor, numel) for tensor in (*master, *state)] + [0] * (MOST_STATES - len(state))


def _address(tensor: Tensor | None, numel: int) -> int:
    if tensor is None:
        return 0
    assert tensor.is_cpu and tensor.is_contiguous() and tensor.numel() == numel
    return tensor.data_ptr()
