"""Chooses each kernel by where its data is, never by the optimizer class that the user named."""

import warnings
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from lightning_zero3.ops import reference
from lightning_zero3.ops.master import Master
from lightning_zero3.ops.native import NativeKernels
from lightning_zero3.ops.reference import AdamStep


class KernelSet(Protocol):
    """What `reference` defines."""

    def adam(self, master: Master, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamStep) -> None: ...

    def accumulate(self, total: Tensor, value: Tensor, scale: float, overwrite: bool) -> float: ...


class Kernels:
    """The kernels for optimizer state on `device`."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self._fast: KernelSet = reference
        try:
            self._fast = NativeKernels(threads) if device.type == "cpu" else _load_triton(device)
        except Exception as error:  # Triton reports a missing compiler or an old GPU by many types of exception.
            needs = "Reinstall lightning-zero3 with a C++ compiler" if device.type == "cpu" else "Install Triton, gcc"
            warnings.warn(
                f"The fused {device.type} kernels are not available ({error}), so the optimizer uses slower torch "
                f"operators. {needs} and Python's headers to get them.",
                stacklevel=1,
            )

    def for_state(self, dtype: torch.dtype) -> KernelSet:
        return self._fast if dtype == torch.float32 else reference

    def close(self) -> None:
        """End the threads."""
        self._fast = reference


def _load_triton(device: torch.device) -> KernelSet:
    kernels = cast(KernelSet, import_module("lightning_zero3.ops.gpu"))
    probe = torch.zeros(16, dtype=torch.float32, device=device)
    kernels.accumulate(probe, probe, 1.0, True)  # Triton compiles at the first launch: fail now, not in mid-step.
    return kernels
