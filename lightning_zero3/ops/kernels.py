"""Chooses each kernel by where its data is, never by the optimizer class that the user named."""

import warnings
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from lightning_zero3.ops import reference
from lightning_zero3.ops.master import Master, master_dtype
from lightning_zero3.ops.native import NativeKernels
from lightning_zero3.ops.rules import Step

_REMEDIES = {"cpu": "Reinstall lightning-zero3 with a C++ compiler", "cuda": "Install Triton, gcc"}


class KernelSet(Protocol):
    """The kernels that each implementation provides. `reference` defines their results."""

    def update(self, master: Master, grad: Tensor, state: Sequence[Tensor | None], step: Step) -> None: ...

    def accumulate(self, total: Tensor, value: Tensor, scale: float, overwrite: bool) -> Tensor | float: ...


class Kernels:
    """The kernels for data on some `devices`. The CPU's threads run where the calling thread may."""

    def __init__(self, devices: Iterable[torch.device], threads: int) -> None:
        self._fast: dict[str, KernelSet] = {}
        for device in devices:
            try:
                self._fast[device.type] = NativeKernels(threads) if device.type == "cpu" else load_triton(device)
            except Exception as error:  # Triton reports a missing compiler or an old GPU by many types of exception.
                warnings.warn(
                    f"The fused {device.type} kernels are not available ({error}), so the optimizer uses slower "
                    f"torch operators. {_REMEDIES[device.type]} and Python's headers to get them.",
                    stacklevel=1,
                )

    def on(self, device: torch.device, dtype: torch.dtype) -> KernelSet:
        """Return the kernels for masters and optimizer state of `dtype` on `device`."""
        return self._fast.get(device.type, reference) if dtype == torch.float32 else reference

    def accumulate(self, total: Tensor, value: Tensor, scale: float, overwrite: bool) -> Tensor | float:
        """As the reference's. The fast kernels keep a total in fp32 or bf16."""
        kernels = self.on(total.device, torch.float32 if total.dtype == torch.bfloat16 else total.dtype)
        return kernels.accumulate(total, value, scale, overwrite)

    def copy_master(self, target: Master, source: Master) -> None:
        """Copy masters from one form to another. A GPU has a kernel for that: torch's operators take six passes."""
        kernels = self.on(source.weight.device, master_dtype(source.weight.dtype))
        if fused := getattr(kernels, "copy_master", None):
            fused(target, source)
        else:
            target.assign(source.value())

    def native(self, weight_dtype: torch.dtype) -> NativeKernels | None:
        """Return the C++ kernels, which have extra methods, if they are built and support weights of this dtype."""
        kernels = self.on(torch.device("cpu"), master_dtype(weight_dtype))
        return kernels if isinstance(kernels, NativeKernels) else None

    def close(self) -> None:
        """End the threads."""
        self._fast = {}


def load_triton(device: torch.device) -> KernelSet:
    kernels = cast(KernelSet, import_module("lightning_zero3.ops.gpu"))
    probe = torch.zeros(16, dtype=torch.float32, device=device)
    kernels.accumulate(probe, probe, 1.0, True)  # Triton compiles at the first launch: fail now, not in mid-step.
    return kernels
