"""ZeRO-3 with offload for PyTorch Lightning.

The public names are those in `__all__`, here and in `lightning_zero3.pytorch_lightning`. They load on first use, so
that a user of one of Lightning's two namespaces does not import the other.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_zero3.plugins import registration as _registration  # noqa: F401  Importing it registers the names.

if TYPE_CHECKING:
    from lightning_zero3.plugins.fabric import Zero3FabricStrategy
    from lightning_zero3.plugins.monitor import Zero3Monitor
    from lightning_zero3.plugins.precision import Zero3Precision
    from lightning_zero3.plugins.strategy import Zero3Strategy
    from lightning_zero3.tensor.gathered import gathered

__all__ = ["Zero3FabricStrategy", "Zero3Monitor", "Zero3Precision", "Zero3Strategy", "gathered"]

_MODULES = {
    "Zero3FabricStrategy": "plugins.fabric",
    "Zero3Monitor": "plugins.monitor",
    "Zero3Precision": "plugins.precision",
    "Zero3Strategy": "plugins.strategy",
    "gathered": "tensor.gathered",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
