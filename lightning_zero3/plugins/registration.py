"""Puts our names in Lightning's strategy registries, now or whenever Lightning is imported.

Lightning has no entry point for strategies. So the wheel holds a second copy of this file, at its top level, which
`lightning_zero3.pth` imports at every start of Python. It must therefore stay tiny and import nothing slow.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing `typing` would cost more than the rest of this file.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_NAMES = {
    "zero3": ("none", "ZeRO-3 with all shards on the devices"),
    "zero3_offload": ("auto", "ZeRO-3 with weights and optimizer state offloaded"),
    "zero3_offload_nvme": ("nvme", "ZeRO-3 with weights and optimizer state on disk"),
}
_CLASS_FOR = {
    "lightning.pytorch.strategies": ("lightning_zero3", "Zero3Strategy"),
    "lightning.fabric.strategies": ("lightning_zero3", "Zero3FabricStrategy"),
    "pytorch_lightning.strategies": ("lightning_zero3.pytorch_lightning", "Zero3Strategy"),
    "lightning_fabric.strategies": ("lightning_zero3.pytorch_lightning", "Zero3FabricStrategy"),
}


def _register(strategies: ModuleType) -> None:
    def build(**options: Any) -> Any:
        from importlib import import_module

        package, class_name = _CLASS_FOR[strategies.__name__]
        return getattr(import_module(package), class_name)(**options)

    registry = strategies.STRATEGY_REGISTRY if "fabric" in strategies.__name__ else strategies.StrategyRegistry
    for name, (offload, description) in _NAMES.items():
        registry.register(
            name, build, description, override=True, offload_parameters=offload, offload_optimizer=offload
        )


class _RegisteringLoader:
    """Runs a module with its own loader, then registers."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register(module)


class _Finder:
    registers_lightning_zero3 = True  # By this mark the two copies of this file know each other's finder.

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _CLASS_FOR:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


if not any(hasattr(finder, "registers_lightning_zero3") for finder in sys.meta_path):
    sys.meta_path.insert(0, _Finder())
    for _name in _CLASS_FOR.keys() & sys.modules.keys():
        _register(sys.modules[_name])
