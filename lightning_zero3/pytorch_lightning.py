"""The public classes, for users who import `pytorch_lightning` or `lightning_fabric`.

That package and `lightning.pytorch` are separate class trees, and each Trainer rejects the other's plugins. So the
adapters that import Lightning are run a second time here, with those imports redirected. Each copy is a module with
a name of its own, so that its classes can be pickled and given as a `class_path`.
"""

import builtins
import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

__all__ = ["DeepSpeedStrategy", "Zero3FabricStrategy", "Zero3Monitor", "Zero3Precision", "Zero3Strategy"]

# Each comes after those that it imports.
_ADAPTERS = ["lightning_private", "precision", "launching", "checkpoint_files", "checkpoints", "averaging"]
_ADAPTERS += ["signals.requeue", "signals.sigterm"]
_ADAPTERS += ["finders.tuning", "finders.range_test", "finders.rewinding", "finders.rate_finder"]
_ADAPTERS += ["strategy", "monitor", "fabric"]

_redirections = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def _redirected_import(name: str, *args: Any) -> ModuleType:
    """Serves `from module import name`, the one form that the adapters use."""
    for old, new in _redirections.items():
        if f"{name}.".startswith(f"{old}."):
            return builtins.__import__(new + name.removeprefix(old), *args)
    return builtins.__import__(name, *args)


def _mirror(adapter: str, folder: str = "plugins") -> ModuleType:
    original = find_spec(f"lightning_zero3.{folder}.{adapter}")
    assert original is not None
    spec = spec_from_file_location(f"{__name__}.{adapter.rpartition('.')[2]}", original.origin)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _redirected_import}
    spec.loader.exec_module(module)
    _redirections[original.name] = spec.name
    return module


_mirrors = {adapter.rpartition(".")[2]: _mirror(adapter) for adapter in _ADAPTERS}
_mirrors["deepspeed_strategy"] = _mirror("deepspeed_strategy", "compat")
globals().update(_mirrors)  # `lightning_zero3.pytorch_lightning.strategy` is how pickle and YAML name a class's module.
DeepSpeedStrategy = _mirrors["deepspeed_strategy"].DeepSpeedStrategy
Zero3FabricStrategy = _mirrors["fabric"].Zero3FabricStrategy
Zero3Monitor = _mirrors["monitor"].Zero3Monitor
Zero3Precision = _mirrors["precision"].Zero3Precision
Zero3Strategy = _mirrors["strategy"].Zero3Strategy
