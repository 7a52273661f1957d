"""Chooses the device type and the start method for the ranks of either strategy."""

from typing import Any

import torch.distributed as dist
from lightning.fabric import accelerators as fabrics
from lightning.pytorch import accelerators as trainers


def device_type_of(accelerator: object) -> str | None:
    if accelerator is None:
        return None
    if isinstance(accelerator, trainers.CUDAAccelerator | fabrics.CUDAAccelerator):
        return "cuda"
    if isinstance(accelerator, trainers.CPUAccelerator | fabrics.CPUAccelerator):
        return "cpu"
    raise ValueError(
        f"lightning-zero3 runs on CUDA and on the CPU, not with {type(accelerator).__name__}. "
        'Pass `accelerator="cuda"` or `"cpu"`.'
    )


def prepare_start(wanted: str, ranks: int, in_notebook: bool) -> Any:
    """Return the start method, or None for no launcher: a notebook refuses "popen" even for a single rank."""
    if in_notebook and ranks > 1 and dist.is_initialized() and dist.get_world_size() == 1:
        dist.destroy_process_group()  # An earlier cell trained on one device. Forked ranks would each keep its group.
    if wanted != "auto":
        return wanted
    if not in_notebook:
        return "popen"
    return "fork" if ranks > 1 else None
