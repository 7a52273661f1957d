"""Decides what `export --format hf` writes: a whole model, an adapter, or the two merged."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lightning_zero3.checkpoint import export, extension
from lightning_zero3.checkpoint.matching import listed
from lightning_zero3.checkpoint.pretrained import DEFAULT_GENERATION, MERGED, Record
from lightning_zero3.cli.documents import read_json
from lightning_zero3.cli.huggingface import configs, conversions, skeleton
from lightning_zero3.cli.huggingface.base_model import INDEX, SINGLE_FILE
from lightning_zero3.cli.huggingface.configs import Configs, Repository
from lightning_zero3.cli.huggingface.folder import Contents
from lightning_zero3.cli.huggingface.skeleton import Skeleton
from lightning_zero3.cli.huggingface.trained import Trained
from lightning_zero3.cli.huggingface.weights import Weights, blanks_of, main_dtype
from lightning_zero3.model import bnb

_WRAPPERS = re.compile(r"(^|(?<=\.))(_orig_mod|_forward_module)\.")  # Of `torch.compile` and of Fabric.
_LORA = re.compile(r"\.lora_(?:embedding_)?A\.([^.]+)")
_ANY_ADAPTER = re.compile(r"\.base_layer\.|\bprompt_encoder\.[^.]+\.embedding\.")
_BY_PEFT = "Load the checkpoint into your module, and call the model's `save_pretrained`."


@dataclass(frozen=True)
class Request:
    output: Path
    configs: list[str]
    base_model: str | None
    merge_lora: bool
    prefix: str
    dtype: torch.dtype | None
    key: str | None


def contents_of(checkpoint: Mapping[str, Any], request: Request) -> Contents:
    saved, notes = _saved_and_left_out(checkpoint, request)
    within = request.prefix and _WRAPPERS.sub("", request.prefix.removesuffix(".") + ".")
    shapes = {name: tuple(entry.tensor.shape) for name, entry in saved.items()}
    shapes |= {name: tuple(note["shape"]) for name, note in notes.items()}

    lora_name = _name_of_lora([name for name in shapes if name.startswith(within)])
    records = _records(checkpoint, request.key, within)
    given, base = _configs(request, records, has_lora=bool(lora_name))
    if given.adapter:
        configs.library("peft", "A checkpoint with LoRA")
        from lightning_zero3.cli.huggingface import adapters
    adapter = adapters.Adapter(given.adapter, lora_name) if given.adapter and lora_name else None
    packed = {name for name, note in notes.items() if "packed" in note}
    model = skeleton.find(_model_config(given), shapes, packed, within, adapter.put_into if adapter else None)
    trained = Trained(model, saved, notes, base, request.dtype)
    warnings = _about(model, [name for name in shapes if name.startswith(within)])
    is_merged = any(MERGED in record for record in records.values())

    if adapter and not request.merge_lora:
        names = adapter.saved_names(model.adapted)
        weights = {name: trained.saved[own] for name, own in names.items() if own in trained.saved}
        warnings += trained.beyond_the_adapter(set(names.values()), _count_stepped(checkpoint))
        warnings += trained.unlike_base(set(names.values()), is_merged or adapter.rewrites_base)
        what = f"a LoRA adapter for {model.class_name}"
        return Contents(what, weights, True, lambda folder: adapter.save_config(model.bare, folder), warnings)
    if adapter and any("sample" not in note for note in trained.notes.values()):
        adapter.require_unchanged_base(is_merged)
    fetch = trained.weights
    weights = adapters.merged(model.adapted, model.bare, fetch, is_merged) if adapter else fetch(model.shapes)
    if request.base_model and not trained.notes:
        warnings.append("No weight is taken from --base-model, since the checkpoint has them all.")
    if any("packed" in note for note in trained.notes.values()):
        warnings.append(
            "The adapter was trained on a quantized base, and is merged into the unquantized one. If the program "
            "changed that base, as by merging another adapter into it, the change is lost."
            if adapter
            else "The base's unquantized weights replace the quantized ones, so whatever was merged into those is lost."
        )
    if trained.notes and not trained.confirms_base(_count_stepped(checkpoint)):
        warnings.append("The checkpoint has no frozen weight to compare, so nothing shows that this base is its own.")
    generation = given.generation or _other_generation(request.output, records, warnings)
    return _whole_model(model, weights, generation, warnings)


def _saved_and_left_out(checkpoint: Mapping[str, Any], request: Request) -> tuple[Weights, dict[str, Any]]:
    """Return the checkpoint's weights, and the notes of those that it left out or that are quantized."""
    state = checkpoint[key := export.chosen_key(checkpoint, request.key)]
    packed = {name: {"shape": list(each.shape), "packed": {}} for name, each in state.items() if export.has_parts(each)}
    plain = {name: value for name, value in state.items() if name not in packed}
    plan = export.plan({**checkpoint, key: plain}, request.dtype, "", key)
    entries = {entry.name: entry for entry in plan.entries}
    entries |= {name: entries[first] for name, first in plan.ties.items()}
    notes = {name: note for name, note in extension.part(checkpoint, "frozen").items() if name not in entries} | packed
    saved = {_WRAPPERS.sub("", name): entry for name, entry in entries.items()}
    return _without_quantized(saved, {_WRAPPERS.sub("", name): note for name, note in notes.items()})


def _name_of_lora(names: list[str]) -> str | None:
    """Return the name of the LoRA adapter that these weights have, if any. Raise for other adapters."""
    found = sorted({match[1] for name in names if (match := _LORA.search(name))})
    if len(found) > 1:
        raise ValueError(f"The checkpoint has the adapters {listed(found)}. Only one can be exported. {_BY_PEFT}")
    if not found and (adapted := list(filter(_ANY_ADAPTER.search, names))):
        raise ValueError(f"The checkpoint has an adapter, at {listed(adapted)}, and only LoRA is exported. {_BY_PEFT}")
    return next(iter(found), None)


def _without_quantized(saved: Weights, notes: dict[str, Any]) -> tuple[Weights, dict[str, Any]]:
    """Treat the weights that bitsandbytes packed as if the checkpoint had left them out."""
    packed: dict[str, Any] = {}
    for key, entry in saved.items():
        if (name := bnb.weight_of_key(key)) in saved and key.endswith("SCB"):
            packed[name] = {"shape": list(saved[name].tensor.shape), "packed": {}}
        elif name in saved and ".quant_state." in key:  # JSON, in a tensor of bytes.
            packed[name] = {"shape": json.loads(bytes(export.read(entry).tolist()))["shape"], "packed": {}}
    return {key: entry for key, entry in saved.items() if (bnb.weight_of_key(key) or key) not in packed}, notes | packed


def _records(checkpoint: Mapping[str, Any], key: str | None, within: str) -> dict[str, Record]:
    """Return the recorded configs of the models that are `within` a prefix, or that it is a part of."""
    found = extension.part_under(checkpoint, "configs", export.chosen_key(checkpoint, key))
    records = {_WRAPPERS.sub("", prefix): record for prefix, record in found.items()}
    return {prefix: records[prefix] for prefix in records if prefix.startswith(within) or within.startswith(prefix)}


def _configs(request: Request, records: Mapping[str, Record], has_lora: bool) -> tuple[Configs, Repository | None]:
    """Return the configs, and where the base model is. Those given go before the checkpoint's and the base's."""
    given = Configs()
    for source in request.configs:
        if (found := configs.read(source)).model is None and found.adapter is None:
            raise ValueError(f"{source!r} has no {configs.MODEL} and no {configs.ADAPTER}.")
        given |= found
    if len(records) == 1:
        recorded = configs.recorded(*records.values())
        given |= recorded if has_lora else replace(recorded, adapter=None)
    elif records and not request.configs:
        places = listed([prefix.rstrip(".") for prefix in records])
        raise ValueError(f"The checkpoint has models under {places}. Choose one with --strip-prefix.")
    if has_lora and not given.adapter:
        raise ValueError(
            f"The checkpoint has a LoRA adapter. Give --config its {configs.ADAPTER}, as "
            '`model.peft_config["default"].save_pretrained(folder)` writes it.'
        )
    if not has_lora and (given.adapter or request.merge_lora):
        raise ValueError("The checkpoint has no LoRA adapter. Leave --merge-lora and the adapter's config out.")
    base = Repository(request.base_model) if request.base_model else None
    if given.adapter and base:
        given = replace(given, adapter=given.adapter | {"base_model_name_or_path": base.name, "revision": None})
    elif given.adapter and (named := given.adapter.get("base_model_name_or_path")):
        base = Repository(str(named), given.adapter.get("revision"))
    sources = [*map(Repository, request.configs), *filter(None, [base])]
    if any(each.is_at(request.output) and any(map(each.find, (SINGLE_FILE, INDEX))) for each in sources):
        raise ValueError(
            f"{request.output} is the base model, or --config's, which would be lost. Give another folder."
        )
    if base and (request.base_model or not given.model):
        given |= replace(base.configs(), adapter=None)
    elif base and not given.generation:
        with suppress(ValueError):  # It may have moved, and is not needed.
            given |= replace(base.configs(), adapter=None)
    return given, base


def _other_generation(output: Path, records: Mapping[str, Record], warnings: list[str]) -> configs.Settings | None:
    """Return the generation config that is in the folder already, or else the one that nobody chose."""
    text = next(iter(records.values())).get(DEFAULT_GENERATION) if len(records) == 1 else None
    default = configs.recorded({"generation": text}).generation if text else None
    if not (path := output / configs.GENERATION).is_file():
        return default
    if (earlier := read_json(path)) != default and (output / configs.MODEL).is_file():
        warnings.append(
            f"{path} stays as it is. If it is that of the model that was there, delete it and export again."
        )
    return earlier


def _model_config(given: Configs) -> Any:
    if not given.model:
        raise ValueError(
            f"The model's {configs.MODEL} is needed. Give --config that file, its folder, or a Hugging Face name."
        )
    try:
        return configs.model_config(given.model)
    except Exception as error:  # A config's class may raise anything at values that it does not like.
        raise ValueError(f"Cannot use the model's config: {str(error).rstrip('.')}.") from error


def _whole_model(
    model: Skeleton, weights: Weights, generation: configs.Settings | None, warnings: list[str]
) -> Contents:
    config, ties = model.config, model.bare.all_tied_weights_keys
    untied = [name for name, original in ties.items() if weights[name] is not weights[original]]
    # T5's flag also scales its output. transformers leaves two weights apart anyway, if a file has both.
    if untied and not config.is_encoder_decoder:
        warnings.append(f"The config ties {listed(untied)} to other weights, and training did not. It no longer does.")
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    else:
        weights = {name: entry for name, entry in weights.items() if name not in ties or name in untied}
    config.architectures = [model.class_name]
    for each in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        each.dtype = main_dtype(blanks_of(weights).values())

    if model.bare.can_generate() and not generation:
        warnings.append(
            f"No {configs.GENERATION} was found, so one is made from the model's config. If the model had its own, "
            "such as more tokens to stop at, add its folder or name with --config."
        )

    def save_configs(folder: Path) -> None:
        config.save_pretrained(folder)
        if model.bare.can_generate() and generation:
            (folder / configs.GENERATION).write_text(json.dumps(generation, indent=2))
        elif model.bare.can_generate():
            model.bare.generation_config.save_pretrained(folder)

    return Contents(f"a {model.class_name}", conversions.as_saved(model.bare, weights), False, save_configs, warnings)


def _about(model: Skeleton, names: list[str]) -> list[str]:
    warnings, own = [], {model.prefix + name for name in model.shapes}
    if others := [name for name in names if name not in own]:
        warnings.append(f"These are not part of the {model.class_name}, and are left out: {listed(others)}.")
    if not model.is_named and (named := model.config.architectures):
        warnings.append(f"The config names {listed(named)}, but the weights are those of a {model.class_name}.")
    return warnings


def _count_stepped(checkpoint: Mapping[str, Any]) -> int:
    """Return the most parameters that any one optimizer has state for."""
    return max((len(saved.get("state", ())) for saved in checkpoint.get("optimizer_states", ())), default=0)
