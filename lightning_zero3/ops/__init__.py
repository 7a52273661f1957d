"""Kernels: C++ for the CPU, Triton for the GPU, and a torch reference for each.

The public names are the optimizers in `__all__`, which stand in for DeepSpeed's. They load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_zero3.ops.optimizers import (
        DeepSpeedCPUAdagrad,
        DeepSpeedCPUAdam,
        DeepSpeedCPULion,
        FusedAdam,
        FusedLamb,
        FusedLion,
    )

__all__ = ["DeepSpeedCPUAdagrad", "DeepSpeedCPUAdam", "DeepSpeedCPULion", "FusedAdam", "FusedLamb", "FusedLion"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.optimizers"), name)
