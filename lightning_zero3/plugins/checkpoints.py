"""The strategy's checkpoint methods. Each is collective, and fails on every rank or on none."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from lightning_zero3.checkpoint import archive, extension, files, frozen, masters, matching, reading
from lightning_zero3.checkpoint.agreement import failing_together
from lightning_zero3.checkpoint.nesting import map_tensors
from lightning_zero3.checkpoint.pages import MappedPages
from lightning_zero3.optim.offload import OffloadOptimizer
from lightning_zero3.partition.team import Team
from lightning_zero3.plugins.options import read_choice

_BOOLEANS = {"true": True, "false": False}
_SAVING = "the saving of a checkpoint"


class Checkpoints:
    def __init__(self, strategy: ParallelStrategy, join_team: Callable[[], Team], exclude_frozen: object) -> None:
        self._strategy, self._join_team = strategy, join_team
        self._excludes_frozen = read_choice("exclude_frozen_parameters", str(exclude_frozen), _BOOLEANS)
        self._trained: set[str] = set()  # Parameters that may differ from what the model is built with.
        self._loaded_path: str | Path = ""  # For errors: Lightning passes on the contents alone.

    def note_what_is_trained(self) -> None:
        if self._excludes_frozen:
            parameters = self._module.named_parameters(remove_duplicate=False)
            self._trained.update(name for name, parameter in parameters if parameter.requires_grad)

    def save(
        self, checkpoint: dict[str, Any], all_masters: Mapping[str, Tensor], path: str | Path, storage_options: Any
    ) -> None:
        if "optimizer_states" in checkpoint:  # Masters are training state.
            checkpoint = extension.adding(checkpoint, "masters", dict(all_masters))
        if self._excludes_frozen:
            checkpoint = frozen.leave_out(checkpoint, self._module, self._trained)
        plugin = self._strategy.checkpoint_io
        with failing_together(self._meet, _SAVING):  # The other ranks serve rank 0's reads from this meeting.
            if not self._strategy.is_global_zero:
                return
            if type(plugin) is TorchCheckpointIO and storage_options is None:
                with files.replacing(path) as file:
                    archive.save(checkpoint, file)
            else:
                plugin.save_checkpoint(archive.with_plain_tensors(checkpoint), path, storage_options=storage_options)

    def load(self, path: str | Path, weights_only: bool | None) -> dict[str, Any]:
        self._loaded_path, plugin = path, self._strategy.checkpoint_io
        if type(plugin) is TorchCheckpointIO and not str(path).startswith(("http://", "https://")):
            return reading.load(path, weights_only, self._meet)
        with failing_together(self._meet, "the loading of a checkpoint"):
            checkpoint = plugin.load_checkpoint(path, weights_only=weights_only)
            extension.check_version(checkpoint, path)
        return checkpoint

    def restore_module(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        module, path = self._module, self._loaded_path
        with failing_together(self._meet, "the check of a checkpoint's weights"):
            if "state_dict" not in checkpoint:
                raise KeyError(f'{path} has no "state_dict", so it is not a Lightning checkpoint.')
            left_out = frozen.left_out_of(checkpoint)
            matching.check_module(module, checkpoint["state_dict"], strict, path, left_out)
            if (names := frozen.differing(module, left_out)) and self._strategy.is_global_zero:  # Its values count.
                frozen.report(names, strict, path)
        with MappedPages(), frozen.excusing(module, left_out):
            module.load_state_dict(checkpoint["state_dict"], strict=strict)
        if left_out:  # So what it does have is not to be had elsewhere.
            self._trained.update(checkpoint["state_dict"])

    def restore_optimizers(self, checkpoint: Mapping[str, Any], offloaded: Mapping[int, OffloadOptimizer]) -> None:
        optimizers, states = self._strategy.optimizers, checkpoint["optimizer_states"]
        with failing_together(self._meet, "the check of a checkpoint's optimizer state"):
            matching.check_optimizers(optimizers, states, self._module, self._loaded_path)
        masters.restore(self._module, extension.part(checkpoint, "masters"))
        pages = MappedPages()
        for optimizer, state in zip(optimizers, states, strict=False):
            if id(optimizer) in offloaded and "state" in state:
                lazy = {key: _lazy_entries(entries, pages) for key, entries in state["state"].items()}
                state = state | {"state": lazy}
            offloaded.get(id(optimizer), optimizer).load_state_dict(state)
            parameters = self._module.named_parameters(remove_duplicate=False)
            self._trained.update(name for name, parameter in parameters if optimizer.state.get(parameter))

    @property
    def _module(self) -> LightningModule:
        assert self._strategy.lightning_module is not None
        return self._strategy.lightning_module

    def _meet(self, what: str, value: Any) -> list[Any]:
        """Before the ranks are launched there is nobody to meet, and this is no reason to launch them."""
        return self._join_team().meet(what, value) if torch.distributed.is_initialized() else [value]


def _lazy_entries(entries: Any, pages: MappedPages) -> Any:
    """One parameter's state. What is nested deeper, such as LBFGS's history, is kept as it is, so is copied."""
    if not isinstance(entries, dict):
        return map_tensors(Tensor.clone, entries)
    return {
        key: pages.lazily(value) if isinstance(value, Tensor) else map_tensors(Tensor.clone, value)
        for key, value in entries.items()
    }
