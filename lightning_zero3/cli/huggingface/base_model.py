"""Takes the frozen weights that a checkpoint left out from the model that they were loaded from."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lightning_zero3.checkpoint import export, frozen
from lightning_zero3.checkpoint.export import Entry
from lightning_zero3.checkpoint.matching import listed
from lightning_zero3.cli.documents import read_json
from lightning_zero3.cli.huggingface import conversions
from lightning_zero3.cli.huggingface.configs import Repository
from lightning_zero3.cli.huggingface.weights import Weights, blank, computed

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {code: dtype for dtype, code in export.CODES.items()}


def left_out(model: Any, notes: Mapping[str, Any], source: Repository, dtype: torch.dtype) -> Weights:
    """Return the noted weights of `model`, in `dtype`. Each is compared with its note's sample when it is read."""
    base = _loaded(model, source, dtype)
    if unlike := [name for name in notes if name not in base or list(base[name].tensor.shape) != notes[name]["shape"]]:
        raise not_the_base(source, f"it lacks {listed(unlike)}, or has other shapes")

    def checked(name: str) -> Entry:
        def read() -> dict[str, Tensor]:
            weight = nn.Parameter(export.read(base[name]), requires_grad=False)
            if "sample" in notes[name] and frozen.differing(nn.ParameterList([weight]), {"0": notes[name]}):
                raise not_the_base(source, f"its {name} has other values")
            return {name: weight}

        return computed({name: blank(notes[name]["shape"], base[name].dtype)}, read)[name]

    alike: dict[tuple[int, str], Entry] = {}  # Tied weights stay one object, unless they differed in training.
    return {name: alike.setdefault((id(base[name]), str(notes[name])), checked(name)) for name in notes}


def compare(model: Any, matrices: Weights, source: Repository, dtype: torch.dtype) -> dict[str, bool]:
    """Say of each frozen matrix that can be compared whether the base has its middle row."""
    base, verdicts = _loaded(model, source, dtype), {}
    for name, entry in matrices.items():
        if name in base and base[name].tensor.shape[1:] == entry.tensor.shape[1:]:  # A vocabulary may have grown.
            row = min(len(entry.tensor), len(base[name].tensor)) // 2
            ours, theirs = (export.read(each)[row].float() for each in (entry, base[name]))
            verdicts[name] = torch.allclose(ours, theirs, frozen.RELATIVE_TOLERANCE, frozen.ABSOLUTE_TOLERANCE)
    return verdicts


def _loaded(model: Any, source: Repository, dtype: torch.dtype) -> Weights:
    if "quantization_config" in (source.configs().model or {}):
        raise ValueError(f"The base model {source.name!r} is quantized. Give --base-model what it was made from.")
    stored: Weights = {}
    for path in _files(source):
        stored |= _weights_in(path, dtype)
    base = conversions.as_loaded(model, stored)
    for name, original in model.all_tied_weights_keys.items():  # A file has either one of a tied pair.
        if tied := base.get(original) or base.get(name):
            base = {name: tied, original: tied} | base
    return base


def not_the_base(source: Repository, why: str) -> ValueError:
    return ValueError(
        f"{source.name!r} is not the base that the checkpoint was trained on: {why}. Give that one with --base-model. "
        "If the program made or changed frozen weights, export a whole model from a checkpoint that has them."
    )


def _files(source: Repository) -> list[Path]:
    if single := source.find(SINGLE_FILE):
        return [single]
    if not (index := source.find(INDEX)):
        raise ValueError(f"The base model {source.name!r} has no {SINGLE_FILE} and no {INDEX}.")
    paths = {name: source.find(name) for name in sorted(set(read_json(index).get("weight_map", {}).values()))}
    if absent := [name for name, path in paths.items() if path is None]:
        raise ValueError(f"The base model {source.name!r} lacks {listed(absent)}, which its index names.")
    return list(filter(None, paths.values()))


def _weights_in(path: Path, dtype: torch.dtype) -> Weights:
    def entry(name: str, header: Any) -> Entry:
        def read() -> dict[str, Tensor]:
            with safe_open(path, "pt") as file:  # A mapping of its own, whose pages go when the tensor does.
                return {name: file.get_tensor(name)}

        like = blank(header.get_shape(), _DTYPES.get(header.get_dtype(), dtype))
        return replace(computed({name: like}, read)[name], dtype=dtype if like.is_floating_point() else like.dtype)

    try:
        with safe_open(path, "pt") as file:
            return {name: entry(name, file.get_slice(name)) for name in list(file.keys())}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or corrupt: {error}. Copy or download it again.") from error
