"""The strategy's checkpoint methods. Each is collective, and fails on every rank or on none."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_zero3.checkpoint import archive, extension, files, frozen, masters, matching, reading, shards
from lightning_zero3.checkpoint.agreement import SAVING, alone, failing_together
from lightning_zero3.checkpoint.background import Background, meeting_on
from lightning_zero3.checkpoint.nesting import map_tensors
from lightning_zero3.checkpoint.pages import MappedPages
from lightning_zero3.checkpoint.single import SingleSave
from lightning_zero3.optim.offload import OffloadOptimizer
from lightning_zero3.partition.team import Team
from lightning_zero3.plugins.options import read_choice

_BOOLEANS = {"true": True, "false": False}


class Checkpoints:
    def __init__(
        self,
        strategy: ParallelStrategy,
        join_team: Callable[[], Team],
        exclude_frozen: object,
        state_dict_type: object,
        timeout: timedelta,
    ) -> None:
        self._strategy, self._join_team = strategy, join_team
        self._excludes_frozen = read_choice("exclude_frozen_parameters", str(exclude_frozen), _BOOLEANS)
        self._is_sharded = read_choice("state_dict_type", state_dict_type, {"full": False, "sharded": True})
        self._timeout = timeout
        self._saving: Background | None = None
        self._may_go_on = True  # While a checkpoint is being written.
        self._trained: set[str] = set()  # Parameters that may differ from what the model is built with.
        self._first_samples: dict[str, list[float]] = {}
        self._loaded_path: str | Path = ""  # For errors: Lightning passes on the contents alone.

    def note_first_values(self) -> None:
        if self._excludes_frozen:
            self._first_samples = frozen.samples_of(self._module) | self._first_samples

    def note_what_is_trained(self) -> None:
        if self._excludes_frozen:
            parameters = self._module.named_parameters(remove_duplicate=False)
            self._trained.update(name for name, parameter in parameters if parameter.requires_grad)

    def check_plugin(self) -> None:
        if self._is_sharded and not self._is_stock:
            raise ValueError(
                f'`state_dict_type="sharded"` has each rank write its own file, so it cannot use the `CheckpointIO` '
                f'{type(self._strategy.checkpoint_io).__name__}. Drop the plugin, or use `state_dict_type="full"`.'
            )

    def save(
        self,
        checkpoint: dict[str, Any],
        all_masters: Mapping[str, Tensor],
        path: str | Path,
        storage_options: Any,
        room_bytes: int | None,
    ) -> None:
        """`room_bytes` is the host memory that a snapshot may take. None, outside a run: nobody would wait for it."""
        if "optimizer_states" in checkpoint:  # Masters are training state.
            checkpoint = extension.adding(checkpoint, "masters", dict(all_masters))
        if self._excludes_frozen:
            checkpoint = frozen.leave_out(checkpoint, self._module, self._trained, self._first_samples)
        self.finish_saving()
        plugin, is_first = self._strategy.checkpoint_io, self._strategy.is_global_zero
        if self._is_stock:
            if storage_options is not None:
                raise TypeError("`storage_options` are for a `CheckpointIO` of your own, and there is none.")
            in_background = type(plugin) is AsyncCheckpointIO and self._may_go_on
            return self._write(checkpoint, path, room_bytes if in_background else None)
        self.check_plugin()
        with failing_together(self._meet, SAVING):
            if is_first:
                plugin.save_checkpoint(archive.with_plain_tensors(checkpoint), path, storage_options=storage_options)

    @contextmanager
    def in_the_foreground(self) -> Iterator[None]:
        """For a save after which the process may be ended."""
        self._may_go_on = False
        try:
            yield
        finally:
            self._may_go_on = True

    def finish_saving(self, quietly: bool = False) -> None:
        """Wait for a save in the background, and raise its failure. `quietly`, after another failure, it is alone."""
        saving, self._saving = self._saving, None
        if saving is not None:
            with suppress(Exception) if quietly else failing_together(self._meet, f"{SAVING} in the background"):
                saving.wait()

    def remove(self, path: str | Path) -> None:
        """Not collective. An older checkpoint goes only once the one that is being saved is whole."""
        if not self._strategy.is_global_zero:
            return
        if not self._is_stock:
            self._strategy.checkpoint_io.remove_checkpoint(path)
        elif self._saving is not None:
            self._saving.then(partial(files.remove, path))
        else:
            files.remove(path)

    def load(self, path: str | Path, weights_only: bool | None) -> dict[str, Any]:
        self.finish_saving()
        self._loaded_path, local = path, files.local_path(path)
        is_sharded = local is not None and (local / files.INDEX).exists()
        is_ours = is_sharded or (self._is_stock and not str(path).startswith(("http://", "https://")))
        if any(self._meet(reading.LOADING, is_ours)):  # A rank that does not see the folder must say so in step.
            return reading.load(path, weights_only, self._meet)
        with failing_together(self._meet, reading.LOADING):
            checkpoint = self._strategy.checkpoint_io.load_checkpoint(path, weights_only=weights_only)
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

    def _write(self, checkpoint: dict[str, Any], path: str | Path, room_bytes: int | None) -> None:
        rank = self._strategy.global_rank
        job = shards.prepare(checkpoint, rank, self._meet) if self._is_sharded else SingleSave(checkpoint, rank)
        if room_bytes is None or not self._has_room_for(job, room_bytes):
            return job.write(path, self._meet)
        with failing_together(self._meet, SAVING):
            job.snapshot()
        # The thread has a group to itself. A single file is rank 0's work alone.
        meet = meeting_on(self._join_team().group("checkpoints", "gloo")) if self._is_sharded else alone
        self._saving = Background(partial(job.write, path, meet), path, self._timeout)

    def _has_room_for(self, job: SingleSave | shards.ShardedSave, room_bytes: int) -> bool:
        with failing_together(self._meet, SAVING):
            nbytes = job.nbytes
        team = self._join_team()
        needed = sum(theirs for rank, theirs in enumerate(team.meet(SAVING, nbytes)) if rank in team.node)
        if not (has_room := all(team.meet(SAVING, needed <= room_bytes))):
            rank_zero_warn(
                "Host memory, or `host_memory`, has no room for a copy of the checkpoint, so it is saved while "
                "training waits instead of in the background."
            )
        return has_room

    @property
    def _is_stock(self) -> bool:
        """Whether we may do the plugin's work for it."""
        plugin = self._strategy.checkpoint_io
        return type(plugin.checkpoint_io if type(plugin) is AsyncCheckpointIO else plugin) is TorchCheckpointIO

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
