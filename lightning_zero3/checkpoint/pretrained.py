"""Records the configs of a module's Hugging Face models as JSON text, from which `export --format hf` rebuilds them."""

import json
import sys
from contextlib import suppress
from typing import Any

from torch import nn

Record = dict[str, str]  # By kind: "model", "generation" and "adapter".


def records_of(module: nn.Module, prefix: str = "") -> dict[str, Record]:
    """Return a record for each outermost model of transformers', by the prefix of its weights' names."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return {}
    if isinstance(module, library.PreTrainedModel):
        return {prefix: _record(module)}
    children = (records_of(child, f"{prefix}{name}.") for name, child in module.named_children())
    return {name: record for records in children for name, record in records.items()}


def _record(model: Any) -> Record:
    """A config that holds more than JSON can is left out. It must not fail a save, and `--config` can supply it."""
    record: Record = {}
    with suppress(TypeError, ValueError):
        settings = json.loads(model.config.to_json_string())
        record["model"] = json.dumps(settings | {"architectures": [type(model).__name__]})
    with suppress(TypeError, ValueError):
        if getattr(model, "generation_config", None) is not None:
            record["generation"] = model.generation_config.to_json_string()
    with suppress(TypeError, ValueError):  # Also if there are none, or several, which cannot be exported.
        (adapter,) = getattr(model, "peft_config", {}).values()
        record["adapter"] = json.dumps(adapter.to_dict(), default=sorted)
    return record
