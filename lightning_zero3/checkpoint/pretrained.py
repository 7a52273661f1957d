"""Records the configs of a module's Hugging Face models as JSON text, from which `export --format hf` rebuilds them."""

import json
import sys
from contextlib import suppress
from typing import Any

from torch import nn

Record = dict[str, str]  # By kind: "model", "generation" and "adapter".
DEFAULT_GENERATION = "default generation"  # In place of a "generation" that nobody chose, and so yields to any other.
MERGED = "merged"  # Present if the adapter was merged into the weights, and also kept.


def records_of(module: nn.Module, prefix: str = "") -> dict[str, Record]:
    """Return a record for each outermost model of a type that transformers knows, by its weights' prefix."""
    if "transformers.modeling_utils" not in sys.modules:
        return {}
    library = sys.modules["transformers"]
    model_type = isinstance(module, library.PreTrainedModel) and getattr(module.config, "model_type", None)
    if model_type and model_type in library.CONFIG_MAPPING:
        return {prefix: _record(module)}
    children = (records_of(child, f"{prefix}{name}.") for name, child in module.named_children())
    return {name: record for records in children for name, record in records.items()}


def _record(model: Any) -> Record:
    """A config may hold anything, and raise anything. That must not fail a save, and `--config` can supply it."""
    record: Record = {}
    with suppress(Exception):
        settings = json.loads(model.config.to_json_string())
        record["model"] = json.dumps(settings | {"architectures": [type(model).__name__]})
    with suppress(Exception):
        is_default = (generation := model.generation_config) == generation.from_model_config(model.config)
        record[DEFAULT_GENERATION if is_default else "generation"] = generation.to_json_string()
    with suppress(Exception):  # Also if there are none, or several, which cannot be exported.
        (adapter,) = model.peft_config.values()
        record["adapter"] = json.dumps(adapter.to_dict(), default=sorted)
        if any(getattr(layer, "merged_adapters", None) for layer in model.modules()):
            record[MERGED] = "true"
    return record
