"""On what, and how, the ranks of either strategy are started."""

from typing import Any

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


def start_method_for(wanted: str, ranks: int, in_notebook: bool) -> Any:
    """None for no launcher: Lightning refuses the one for scripts in a notebook, even if it has nothing to start."""
    if wanted != "auto":
        return wanted
    if not in_notebook:
        return "popen"
    return "fork" if ranks > 1 else None
