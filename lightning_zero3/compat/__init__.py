"""DeepSpeed's configs, names and checkpoints, turned into ours. See docs/deepspeed.md.

The public names are those in `__all__`, here and in the two modules that it lists. They load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_zero3.compat import checkpointing, zero
    from lightning_zero3.compat.deepspeed_strategy import DeepSpeedStrategy
    from lightning_zero3.compat.full_values import (
        safe_get_full_fp32_param,
        safe_get_full_grad,
        safe_get_full_optimizer_state,
        safe_set_full_fp32_param,
        safe_set_full_grad,
        safe_set_full_optimizer_state,
    )

__all__ = [
    "DeepSpeedStrategy",
    "checkpointing",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "zero",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("checkpointing", "zero"):
        return import_module(f"{__name__}.{name}")
    module = "deepspeed_strategy" if name == "DeepSpeedStrategy" else "full_values"
    return getattr(import_module(f"{__name__}.{module}"), name)
