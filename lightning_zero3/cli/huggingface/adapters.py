"""Takes a LoRA adapter out of a model, or merges it into the weights. PEFT does the arithmetic, a layer at a time."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from lightning_zero3.checkpoint import export
from lightning_zero3.checkpoint.matching import listed
from lightning_zero3.cli.huggingface.configs import Settings
from lightning_zero3.cli.huggingface.weights import (
    PEFT_PREFIX,
    Weights,
    bare_name,
    blank,
    blanks_of,
    computed,
    main_dtype,
)

Fetch = Callable[[Iterable[str]], Weights]  # By the names of the model as it was trained.

_REWRITING_INITS = ("pissa", "corda", "astra", "olora", "loftq", "lora_ga")  # They leave a residual in the base.


class Adapter:
    def __init__(self, settings: Settings, name: str) -> None:
        if (kind := str(settings.get("peft_type")).upper()) != "LORA":
            raise ValueError(f"The adapter's config is for {kind}, and only LoRA can be exported with --format hf.")
        if settings.get("megatron_config"):
            raise ValueError("The adapter's config has a megatron_config, which would import a module that it names.")
        self.name = name
        try:
            saved = {key: value for key, value in settings.items() if key != "runtime_config"}
            self._config: Any = peft.PeftConfig.from_peft_type(**saved | {"peft_type": kind})
        except Exception as error:
            raise ValueError(f"PEFT {peft.__version__} refuses the adapter's config: {error}") from error

    def put_into(self, model: Any) -> Any:
        config = deepcopy(self._config)
        config.init_lora_weights, config.base_model_name_or_path = True, None  # PiSSA and others would need values.
        config.inference_mode = False  # So that `requires_grad` says what was trained.
        return peft.get_peft_model(model, config, self.name)

    @property
    def rewrites_base(self) -> bool:
        return str(self._config.init_lora_weights).lower().startswith(_REWRITING_INITS)

    def require_unchanged_base(self, is_merged: bool) -> None:
        """Call before merging into weights that cannot be compared with those that were trained with."""
        if is_merged or self.rewrites_base:
            cause = "`merge_adapter`" if is_merged else f"`init_lora_weights={self._config.init_lora_weights!r}`"
            raise ValueError(
                f"{cause} has changed the base, and the checkpoint does not have those weights unquantized. Leave "
                "--merge-lora out, load that adapter with PEFT, and call `merge_and_unload`."
            )

    def saved_names(self, adapted: Any) -> dict[str, str]:
        """Map the names in the adapter's file to those of the model as it was trained."""
        adapted.peft_config[self.name].base_model_name_or_path = self._config.base_model_name_or_path
        blanks = adapted.state_dict()
        names = {id(tensor): name.removeprefix(PEFT_PREFIX) for name, tensor in blanks.items()}
        saved = peft.get_peft_model_state_dict(adapted, blanks, self.name)
        return {name: names[id(tensor)] for name, tensor in saved.items()}

    def save_config(self, bare: Any, folder: Path) -> None:
        config = deepcopy(self._config)
        config.inference_mode = True
        model_class = {"base_model_class": type(bare).__name__, "parent_library": type(bare).__module__}
        config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else model_class)


def merged(adapted: Any, bare: Any, fetch: Fetch, is_merged: bool) -> Weights:
    """Return the weights of the model without adapters that computes what the adapted one does.

    If it `is_merged`, the base layers have the adapter in them already.
    """
    model, wanted = adapted.get_base_model(), bare.state_dict()
    weights = fetch(name for name in model.state_dict() if ".original_module." not in name)  # Its copy was trained.
    results: Weights = {}
    for prefix, layer in _adapted_layers(model, ""):
        inputs = {name: weights.pop(prefix + name) for name in layer.state_dict()}
        results |= _merged_layer(layer, inputs, bare_name(prefix), is_merged)
    results |= {bare_name(name): entry for name, entry in weights.items()}
    if results.keys() != wanted.keys():
        raise ValueError(
            f"The adapter changes the model's structure, at {listed(sorted(results.keys() ^ wanted.keys()))}, so the "
            "config would not describe the merged model. Leave --merge-lora out."
        )
    return {name: results[name] for name in wanted}


def _adapted_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the outermost of PEFT's layers. Those for several parameters of one module are nested."""
    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer):
            yield f"{prefix}{name}.", child
        elif name != "original_module":
            yield from _adapted_layers(child, f"{prefix}{name}.")


def _merged_layer(skeleton: Any, inputs: Weights, prefix: str, is_merged: bool) -> Weights:
    dtype = main_dtype(blanks_of(inputs).values()) or torch.float32
    exact = torch.promote_types(dtype, torch.float32)

    def merge() -> dict[str, Tensor]:
        layer = deepcopy(skeleton)
        values = {name: export.read(replace(entry, dtype=exact)) for name, entry in inputs.items()}
        layer.load_state_dict(values, assign=True)
        if hasattr(layer, "unload_and_optionally_merge_module"):
            layer.unload_and_optionally_merge_module(merge=not is_merged, safe_merge=False, adapter_names=None)
        elif not is_merged:
            layer.merge()
        return layer.get_base_layer().state_dict(prefix=prefix)

    blanks = skeleton.get_base_layer().state_dict(prefix=prefix)
    results = computed({name: blank(tensor.shape, exact) for name, tensor in blanks.items()}, merge)
    return {name: replace(entry, dtype=dtype) for name, entry in results.items()}
