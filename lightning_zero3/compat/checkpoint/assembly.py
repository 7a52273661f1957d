"""Makes an ordinary Lightning checkpoint of DeepSpeed's files. A parameter's values are joined only when they are read.

Weights are the fp32 masters. The optimizer's state is by position, as torch wants, and also has the parameters' names:
DeepSpeed drops frozen ones from the groups, so positions alone may not fit the user's optimizer.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_zero3.checkpoint import extension
from lightning_zero3.checkpoint.agreement import Exchange, alone, failing_together
from lightning_zero3.checkpoint.nesting import identity
from lightning_zero3.checkpoint.pages import MappedPages
from lightning_zero3.checkpoint.reading import LOADING
from lightning_zero3.compat.checkpoint import folder, layout
from lightning_zero3.compat.checkpoint.naming import NAMES
from lightning_zero3.compat.loss_scale import saved_state
from lightning_zero3.ops.master import master_dtype
from lightning_zero3.storage.host import trim_heap
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.sharded import wrap
from lightning_zero3.tensor.source import Backing, Source

Shapes = Mapping[str, Sequence[int]]

_ENGINE_KEYS = {"module", "buffer_names", "optimizer", "param_shapes", "shared_params", "lr_scheduler", "data_sampler"}
_ENGINE_KEYS |= {"frozen_param_shapes", "frozen_param_fragments", "random_ltd", "sparse_tensor_module_names"}
_ENGINE_KEYS |= {"skipped_steps", "global_steps", "global_samples", "dp_world_size", "mp_world_size", "ds_config"}
_ENGINE_KEYS |= {"ds_version", "checkpoint_parallel_dimensions", "universal_checkpoint_info"}
_LIGHTNINGS = "pytorch-lightning_version"
_OLD_PREFIX = "_forward_module."  # Of every name, before Lightning 2.1.
_POWER_OF_THE_GRADIENT = dict.fromkeys(["exp_avg", "exp_inf", "grad_avg", "momentum_buffer"], 1)
_POWER_OF_THE_GRADIENT |= dict.fromkeys(["exp_avg_sq", "max_exp_avg_sq", "sum", "square_avg"], 2)


def load(path: str | Path, weights_only: bool | None, exchange: Exchange = alone) -> dict[str, Any]:
    """Read a DeepSpeed checkpoint as a dictionary in Lightning's layout. Collective."""
    contents = folder.read(path, weights_only is not False, exchange)
    with failing_together(exchange, LOADING):
        try:
            return _Assembly(contents).checkpoint()
        except (layout.MisfitError, KeyError, IndexError) as error:
            cause = f"one has no entry {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"The files of the DeepSpeed checkpoint {path} do not belong together, or are of a kind that is not "
                f"read: {cause}. Copy the checkpoint again, into an empty folder."
            ) from error


def load_for_lightning(path: str | Path, weights_only: bool | None, exchange: Exchange) -> dict[str, Any]:
    checkpoint = load(path, weights_only, exchange)
    if _LIGHTNINGS not in checkpoint:
        raise ValueError(
            f"{path} was saved by DeepSpeed without Lightning, so it has no loop state. Make a file of it with "
            '`lightning-zero3 convert`, and load its "state_dict" into the model.'
        )
    return checkpoint


class _Assembly:
    def __init__(self, contents: folder.Contents) -> None:
        self._folder, self._models, self._model = contents.folder, contents.models, contents.models[0]
        self._ranks = [saved["optimizer_state_dict"] for saved in contents.optimizers]
        self._is_stage_3 = "fp32_flat_groups" in self._ranks[0]
        self._shapes: list[Shapes] = self._model["param_shapes"]
        self._config = self._model.get("ds_config") or {}
        self._pages = cache(MappedPages)  # Made at the first read, when every file is mapped.
        for rank in self._ranks:
            counts = rank["partition_count"]
            if set(counts if isinstance(counts, list) else [counts]) != {len(self._ranks)}:
                raise layout.MisfitError(f"one is from a run on {counts} ranks, and another on {len(self._ranks)}")
        if len({model.get("global_steps") for model in self._models}) > 1:
            raise layout.MisfitError("the ranks saved them at different steps")

    def checkpoint(self) -> dict[str, Any]:
        key = "fp32_flat_groups" if self._is_stage_3 else "single_partition_of_fp32_groups"
        masters: dict[str, Tensor] = {}
        for index in range(len(self._shapes)):
            masters |= self._parameters(index, [rank[key][index] for rank in self._ranks])
        checkpoint = deepcopy({key: value for key, value in self._model.items() if key not in _ENGINE_KEYS})
        for state in checkpoint.get("callbacks", {}).values():
            if isinstance(state, dict) and "best_model_path" in state:
                _spare_folders(state)
        if hasattr(scaler := self._ranks[0].get("loss_scaler"), "last_overflow_iter"):
            checkpoint["MixedPrecision"] = saved_state(scaler)
        checkpoint["state_dict"] = _renamed(dict(self._state_dict(masters)))
        if (optimizer := self._optimizer_state()) is not None:
            checkpoint["optimizer_states"] = [optimizer]
        return extension.adding(checkpoint, "masters", _renamed(masters))

    def _state_dict(self, masters: Mapping[str, Tensor]) -> Iterator[tuple[str, Any]]:
        """Yield each name in `module` with its values. Ties share memory before stage 3; at 3 most are empty."""
        module, known = self._model["module"], {**dict(self._frozen()), **masters}
        aliases = self._model.get("shared_params") or {}
        twins = {identity(module[name]): name for name in known if _has_values(module.get(name))}
        for name, value in module.items():
            if _has_values(value) and identity(value) in twins:
                yield name, known[twins[identity(value)]]
            elif name in known or aliases.get(name) in known:
                yield name, known[name if name in known else aliases[name]]
            elif name in self._model["buffer_names"]:
                yield name, value.detach().to(master_dtype(value.dtype))  # As DeepSpeed's converter does.
            elif not (self._is_stage_3 and isinstance(value, Tensor) and value.numel() == 0):  # It was left out.
                yield name, deepcopy(value)

    def _frozen(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the frozen parameters. Before stage 3 they are whole in `module`, and at stage 1 only there."""
        shapes = self._model.get("frozen_param_shapes") or {}
        fragments: list[Any] = [model.get("frozen_param_fragments") for model in self._models]
        if not self._is_stage_3:
            others, fragments = set(self._model["buffer_names"]).union(*self._shapes), [self._model["module"]]
            names = (name for name in fragments[0] if name not in others and not name.endswith("_extra_state"))
            shapes = {name: fragments[0][name].shape for name in names if _has_values(fragments[0][name])}
        for name, shape in shapes.items():
            flats = [of_rank[name].reshape(-1) for of_rank in fragments]
            (parts,) = layout.cut_one_by_one([math.prod(shape)], [len(flat) for flat in flats])
            yield name, self._joined(name, shape, flats, parts)

    def _optimizer_state(self) -> dict[str, Any] | None:
        states = [rank["optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"] for rank in self._ranks]
        if not isinstance(states[0], dict):
            warnings.warn(
                f"{self._folder} was saved with `elastic_checkpoint`, which leaves the optimizer's groups out. Only "
                "its weights are read.",
                stacklevel=1,
            )
            return None
        names: list[str] = []
        state, groups, accumulation = dict[int, Any](), [], self._accumulation()
        for group in states[0]["param_groups"]:
            first = len(names)
            for index in group["params"]:
                entries = self._entries(index, [saved["state"].get(index, {}) for saved in states], accumulation)
                for name in self._in_the_users_order(list(self._shapes[index])):
                    state |= {len(names): entries[name]} if entries[name] else {}
                    names.append(name.removeprefix(_OLD_PREFIX))
            options = {key: value for key, value in group.items() if key not in ("params", "param_names", "step")}
            groups.append(deepcopy(options) | {"params": list(range(first, len(names)))})
        if len(names) != sum(map(len, self._shapes)):
            raise layout.MisfitError("the optimizer's groups do not have all the parameters")
        return {"state": state, "param_groups": groups, NAMES: names}

    def _entries(self, index: int, states: Sequence[Mapping[str, Any]], accumulation: int) -> dict[str, dict[str, Any]]:
        """Split the ranks' optimizer state for one flat tensor into each parameter's state, by name."""
        entries: dict[str, dict[str, Any]] = {name: {} for name in self._shapes[index]}
        if len({float(state.get("step", 0)) for state in states}) > 1:
            raise layout.MisfitError("the ranks saved them at different steps")
        for key, value in states[0].items():
            if isinstance(value, Tensor) and value.ndim > 0:
                is_ratio = key == "momentum_buffer" and "square_avg" in states[0]  # RMSprop's.
                factor = 1 if is_ratio else accumulation ** _POWER_OF_THE_GRADIENT.get(key, 0)
                values = self._parameters(index, [state[key] for state in states], factor)
            else:
                values = {name: deepcopy(value) for name in entries}
            for name in entries:
                entries[name][key] = values[name]
        return entries

    def _accumulation(self) -> int:
        """Return the factor by which gradients were too small: Lightning and DeepSpeed both divide the loss by it."""
        steps = self._config.get("gradient_accumulation_steps", 1) if _LIGHTNINGS in self._model else 1
        if steps != 1:
            warnings.warn(
                f"{self._folder} was trained with `accumulate_grad_batches={steps}`, under which Lightning's DeepSpeed "
                f"strategy makes gradients {steps} times too small. Here they have their true size, so the optimizer's "
                "moments are scaled up to match. `eps`, clipping and SGD's rate now act on the larger gradients.",
                stacklevel=1,
            )
        return steps

    def _in_the_users_order(self, names: list[str]) -> list[str]:
        zero = self._config.get("zero_optimization")
        is_dealt = (
            not self._is_stage_3 and isinstance(zero, dict) and zero.get("round_robin_gradients") in (True, "true")
        )
        return layout.before_round_robin(names, len(self._ranks)) if is_dealt else names

    def _parameters(self, index: int, flats: Sequence[Tensor], factor: int = 1) -> dict[str, Tensor]:
        shapes = self._shapes[index]
        numels = [math.prod(shape) for shape in shapes.values()]
        if self._is_stage_3:
            numel = layout.shard_numel(numels, len(flats))
            flats = [self._swapped_in(flat, rank, numel) for rank, flat in enumerate(flats)]
            parts = layout.cut_one_by_one(numels, [len(flat) for flat in flats])
        else:
            paddings = self._ranks[0].get("param_alignment_paddings")
            padding = paddings[index] if paddings else [0] * len(numels)
            parts = layout.cut_as_one(numels, padding, [len(flat) for flat in flats])
        return {
            name: self._joined(name, shape, flats, own, factor)
            for (name, shape), own in zip(shapes.items(), parts, strict=True)
        }

    def _swapped_in(self, flat: Tensor, rank: int, numel: int) -> Tensor:
        """Return `flat`, or map its swap file if it was on NVMe: it is then saved empty, with the file's name."""
        if flat.numel() or not (name := getattr(flat, "ds_id", None)):
            return flat
        file = self._folder / "offloaded_tensors" / f"rank{rank:02d}" / Path(f"{name}.tensor.swp").name
        if not file.is_file() or file.stat().st_size < numel * flat.dtype.itemsize:
            raise layout.MisfitError(f"{file.name!r}, of rank {rank}, is missing or too short")
        return torch.from_file(str(file), shared=False, size=numel, dtype=flat.dtype, device=HOST)

    def _joined(
        self, name: str, shape: Sequence[int], flats: Sequence[Tensor], parts: layout.Parts, factor: int = 1
    ) -> Tensor:
        geometry = torch.empty(tuple(shape), dtype=flats[0].dtype, device="meta")
        backing = _InParts(
            [flats[rank].detach()[span.slice] for rank, span in parts], geometry.dtype, factor, self._pages
        )
        return wrap(Source(f"{name} of {self._folder}", geometry.numel(), backing), geometry, HOST)


class _InParts(Backing):
    copies_lazily = True

    def __init__(self, parts: list[Tensor], dtype: torch.dtype, factor: int, pages: Callable[[], MappedPages]) -> None:
        self._parts, self.dtype, self._factor, self._pages = parts, dtype, factor, pages

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        lengths = [len(part) for part in self._parts]
        trim_heap(sum(lengths) * self.dtype.itemsize)
        values = torch.empty(sum(lengths), dtype=self.dtype, device=HOST)
        for place, part in zip(values.split(lengths), self._parts, strict=False):
            place.copy_(part)
            self._pages().release(part)
        return (values if self._factor == 1 else values.mul_(self._factor)).to(device, dtype)


def _spare_folders(state: dict[str, Any]) -> None:
    """Edit `ModelCheckpoint`'s remembered paths, so that it does not save its next file over a DeepSpeed folder."""
    state.pop("last_model_path", None)
    for key in ("best_model_path", "kth_best_model_path"):
        if state.get(key):
            state[key] = f"{state[key]}/"
    state["best_k_models"] = {f"{path}/": score for path, score in state.get("best_k_models", {}).items()}


def _has_values(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.numel() > 0


def _renamed(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(_OLD_PREFIX): value for name, value in values.items()}
