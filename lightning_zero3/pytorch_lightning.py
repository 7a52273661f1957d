"""`Zero3Strategy` and `Zero3Precision` for users who import `pytorch_lightning`.

That package and `lightning.pytorch` are separate class trees, and each Trainer rejects the other's plugins. So the
adapters that import Lightning are run a second time here, with those imports redirected. Each copy is a module with
a name of its own, so that its classes can be pickled and given as a `class_path`.
"""

import builtins
import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

__all__ = ["Zero3Precision", "Zero3Strategy"]

_redirections = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def _redirected_import(name: str, *args: Any) -> ModuleType:
    """Serves `from module import name`, the one form that the adapters use."""
    for old, new in _redirections.items():
        if f"{name}.".startswith(f"{old}."):
            return builtins.__import__(new + name.removeprefix(old), *args)
    return builtins.__import__(name, *args)


def _mirror(adapter: str) -> ModuleType:
    original = find_spec(f"lightning_zero3.plugins.{adapter}")
    assert original is not None
    spec = spec_from_file_location(f"{__name__}.{adapter}", original.origin)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _redirected_import}
    spec.loader.exec_module(module)
    _redirections[original.name] = spec.name
    return module


precision = _mirror("precision")
checkpoints = _mirror("checkpoints")
requeue = _mirror("requeue")
strategy = _mirror("strategy")
Zero3Precision = precision.Zero3Precision
Zero3Strategy = strategy.Zero3Strategy
