"""Finds and opens the files of a DeepSpeed checkpoint. Their tensors stay mapped, and none of their code runs."""

import errno
import pickle
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from lightning_zero3.checkpoint import files, reading
from lightning_zero3.checkpoint.agreement import Exchange, failing_together

_FIRST_MODEL_FILES = ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
_MOST_TAG_BYTES = 255
_OTHER_PARALLELISMS = {
    r"layer_\d+-model_.*": "pipeline",
    r"(.*_)?expp?_rank_.*|layer_\d+_expert_.*|expert_\d+_mp_rank_.*": "expert",
    r".*mp_rank_(?!00_)\d+_.*": "tensor or pipeline",
}


class Record:
    """Stands in for an object of DeepSpeed's, of which only the fields matter."""


def _stage(number: object) -> object:
    return number


def _member(owner: object, name: str) -> object:
    """A restricted `getattr` for unpickling: some Python versions pickle the stage as `getattr(enum, name)`."""
    if owner is not _stage:
        raise pickle.UnpicklingError("Unsupported global: GLOBAL builtins.getattr")
    return name


def _record_class() -> type:
    return type("Record", (Record,), {})  # torch's list of safe globals has one name for each class.


_STAND_INS: dict[str, Any] = {
    "deepspeed.runtime.fp16.loss_scaler.LossScaler": _record_class(),
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler": _record_class(),
    "deepspeed.runtime.fp16.loss_scaler.LossScaleConfig": _record_class(),
    "deepspeed.utils.tensor_fragment.fragment_address": _record_class(),
    "deepspeed.runtime.zero.config.ZeroStageEnum": _stage,
}


class _TrustingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in (("builtins", "getattr"), ("__builtin__", "getattr")):
            return lambda owner, name: (_member if owner is _stage else getattr)(owner, name)
        return _STAND_INS.get(f"{module}.{name}") or super().find_class(module, name)


class Contents(NamedTuple):
    folder: Path
    models: list[dict[str, Any]]  # One for each rank at stage 3, and else one in all.
    optimizers: list[dict[str, Any]]  # One for each rank.


def is_checkpoint(path: str | Path) -> bool:
    """Whether `path` looks like a DeepSpeed checkpoint, even a partial one: the folder with `latest`, or a tag's."""
    local = files.local_path(path)
    if local is None or not local.is_dir() or (local / files.INDEX).exists():
        return False
    return (local / "latest").is_file() or any(any(local.glob(f"{d}*rank_*_states.pt")) for d in ("", "checkpoint/"))


def read(path: str | Path, weights_only: bool, exchange: Exchange) -> Contents:
    """Verify and open all the files of a checkpoint. Collective: the ranks divide the checksums."""
    share = reading.share_of_checks(path, exchange)
    with failing_together(exchange, reading.LOADING):
        folder = _tagged_folder(files.local_path(path) or Path(path))
        _refuse_other_parallelisms(folder)
        first_file = next((folder / name for name in _FIRST_MODEL_FILES if (folder / name).exists()), None)
        if first_file is None:
            is_stage_3 = any(folder.glob("zero_pp_rank_*_model_states.pt"))
            raise _missing(folder / _FIRST_MODEL_FILES[is_stage_3], 0)
        first = _load(first_file, weights_only, reading.verify(first_file, slice(None)))
        others, optimizers = _other_files(folder, first, is_stage_3=first_file.name.startswith("zero"))
        is_zip = {file: reading.verify(file, share) for file in (*others, *optimizers)}
    with failing_together(exchange, reading.LOADING):
        return Contents(
            folder,
            [first, *(_load(file, weights_only, is_zip[file]) for file in others)],
            [_load(file, weights_only, is_zip[file]) for file in optimizers],
        )


def _tagged_folder(folder: Path) -> Path:
    if not (folder / "latest").is_file():
        return folder / "checkpoint" if (folder / "checkpoint").is_dir() else folder
    with (folder / "latest").open("rb") as file:
        tag = file.read(_MOST_TAG_BYTES).decode("utf-8-sig", "replace").strip()
    if tag not in {child.name for child in folder.iterdir() if child.is_dir()}:
        raise FileNotFoundError(errno.ENOENT, f"{folder / 'latest'} names the folder {tag!r}, which is not beside it")
    return folder / tag


def _refuse_other_parallelisms(folder: Path) -> None:
    for pattern, kind in _OTHER_PARALLELISMS.items():
        for name in sorted(file.name for file in folder.glob("*.pt") if re.fullmatch(pattern, file.name)):
            raise _parallel(folder, kind, f"it has the file {name!r}")


def _other_files(folder: Path, first: dict[str, Any], is_stage_3: bool) -> tuple[list[Path], list[Path]]:
    """Return the paths of the model files after the first, and those of the optimizer files."""
    degrees = {"mp_world_size": first.get("mp_world_size", 1), **first.get("checkpoint_parallel_dimensions", {})}
    for name, kind in (("pp_degree", "pipeline"), ("tp_degree", "tensor"), ("mp_world_size", "tensor")):
        if degrees.get(name, 1) != 1:
            raise _parallel(folder, kind, f"its {name} is {degrees[name]!r}")
    if not isinstance(size := first.get("dp_world_size"), int) or not first.get("param_shapes"):
        raise ValueError(
            f"The DeepSpeed checkpoint {folder} has no ZeRO partitions: it is of stage 0, or from a run without an "
            'optimizer. Only stages 1, 2 and 3 are read. At stage 0, the weights are under "module" in its one file.'
        )
    prefix = "bf16_" if any(folder.glob("bf16_zero_pp_rank_*")) else ""
    models, optimizers = [], []
    for rank in range(size):
        models += [folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"] * (is_stage_3 and rank > 0)
        optimizers.append(folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        for file in (*models[-1:], optimizers[-1]):
            if not file.exists():
                raise _missing(file, rank)
    return models, optimizers


def _load(file: Path, weights_only: bool, is_zip: bool) -> dict[str, Any]:
    stand_ins = [(value, name) for name, value in (_STAND_INS | {"builtins.getattr": _member}).items()]
    trusting = SimpleNamespace(__name__="pickle", Unpickler=_TrustingUnpickler, load=pickle.load)
    try:
        with torch.serialization.safe_globals(list(stand_ins)):
            unpickler = None if weights_only else trusting
            content = torch.load(file, "cpu", unpickler, weights_only=weights_only, mmap=is_zip)
    except pickle.UnpicklingError as error:
        if not weights_only or not (culprits := re.findall(r"GLOBAL (\S+)", str(error))):
            raise ValueError(f"Could not load {file}: {error}") from error
        raise pickle.UnpicklingError(
            f"{file} holds a {culprits[0]!r}, and loading that can run code. If you trust the checkpoint, pass "
            "`weights_only=False` with its path, or --trust-checkpoint to the command."
        ) from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} is not DeepSpeed's: it holds a {type(content).__name__}, not a dictionary.")
    return content


def _missing(file: Path, rank: int) -> FileNotFoundError:
    return FileNotFoundError(
        errno.ENOENT,
        f"The DeepSpeed checkpoint {file.parent} lacks {file.name}, the file of rank {rank}. If the nodes saved to "
        "disks of their own, copy all their files into one folder",
    )


def _parallel(folder: Path, kind: str, evidence: str) -> ValueError:
    return ValueError(
        f"The DeepSpeed checkpoint {folder} is from a run with {kind} parallelism: {evidence}. Only ZeRO's data "
        "parallelism is read. Merge its weights with the library that split the model."
    )
