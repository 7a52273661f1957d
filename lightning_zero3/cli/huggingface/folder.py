"""Writes a model's or an adapter's folder. Files that are neither weights nor configs, such as a tokenizer's, stay."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import split_state_dict_into_shards_factory

from lightning_zero3.checkpoint import export, files
from lightning_zero3.cli.huggingface import configs
from lightning_zero3.cli.huggingface.base_model import INDEX, SINGLE_FILE
from lightning_zero3.cli.huggingface.weights import Weights

_ADAPTER_FILE = "adapter_model.safetensors"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@dataclass(frozen=True)
class Contents:
    what: str  # For the user.
    weights: Weights
    is_adapter: bool
    save_configs: Callable[[Path], None]
    warnings: list[str]

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.weights.values())


def write(contents: Contents, folder: Path, shard_bytes: int, on_progress: Callable[[int], object]) -> None:
    """Write everything aside, and then move it in. In between the folder has no model, and never a mix of two."""
    _require_same_kind(contents, folder)
    with files.explaining_failure(folder), files.temporary_in(folder) as draft:
        draft.mkdir()
        contents.save_configs(draft)
        shards = _shards(contents, shard_bytes)
        for file_name, names in shards.items():
            entries = [replace(contents.weights[name], name=name) for name in names]
            with files.creating(draft / file_name) as file:
                export.write(export.Plan(entries, {}, []), file, on_progress)
        if len(shards) > 1:
            weight_map = {name: file_name for file_name, names in shards.items() for name in names}
            index = {"metadata": {"total_size": contents.nbytes}, "weight_map": weight_map}
            with files.creating(draft / INDEX) as file:
                file.write(json.dumps(index, indent=2, sort_keys=True).encode())
        for old in [path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name)]:
            old.unlink()
        for new in sorted(draft.iterdir(), key=lambda path: path.name in (SINGLE_FILE, INDEX, _ADAPTER_FILE)):
            new.replace(folder / new.name)
        files.sync_folder(folder)


def _shards(contents: Contents, shard_bytes: int) -> dict[str, list[str]]:
    if contents.is_adapter:  # PEFT reads one file only.
        return {_ADAPTER_FILE: list(contents.weights)}
    return split_state_dict_into_shards_factory(
        contents.weights,
        get_storage_size=lambda entry: entry.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    ).filename_to_tensors


def _require_same_kind(contents: Contents, folder: Path) -> None:
    """`from_pretrained` applies an adapter that it finds beside a model, which a merged model would then have twice."""
    others = (SINGLE_FILE, INDEX) if contents.is_adapter else (configs.ADAPTER,)
    if found := [name for name in others if (folder / name).exists()]:
        raise ValueError(f"{folder} has {found[0]}, and a model and an adapter cannot share a folder. Give another.")
