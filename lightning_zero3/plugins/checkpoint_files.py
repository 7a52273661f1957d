"""Writes, opens and removes a strategy's checkpoints. Each is collective, and fails on every rank or on none."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.strategies import ParallelStrategy as FabricStrategy
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_warn

from lightning_zero3.checkpoint import archive, extension, files, reading
from lightning_zero3.checkpoint.agreement import SAVING, alone, failing_together
from lightning_zero3.checkpoint.background import Background, exchanging_on
from lightning_zero3.checkpoint.sharded import writing
from lightning_zero3.checkpoint.single import SingleSave
from lightning_zero3.engine.engine import Engine
from lightning_zero3.engine.options import read_choice

_FINDERS_FILES = (".lr_find_", ".scale_batch_size_")


class CheckpointFiles:
    def __init__(self, strategy: ParallelStrategy | FabricStrategy, engine: Engine, state_dict_type: object) -> None:
        self._strategy, self._engine = strategy, engine
        self._is_sharded = read_choice("state_dict_type", state_dict_type, {"full": False, "sharded": True})
        self._saving: Background | None = None
        self._may_go_on = True  # While a checkpoint is being written.
        self._finders_path: str | None = None

    def check_plugin(self) -> None:
        if self._is_sharded and not self._is_stock:
            raise ValueError(
                f'`state_dict_type="sharded"` has each rank write its own file, so it cannot use the `CheckpointIO` '
                f'{type(self._strategy.checkpoint_io).__name__}. Drop the plugin, or use `state_dict_type="full"`.'
            )

    def save(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any) -> None:
        if os.path.basename(path).startswith(_FINDERS_FILES):
            self._finders_path = str(path)
        self.finish_saving()
        if self._engine.run is not None:  # A hook of an optimizer's step may save.
            self._engine.run.store.workspace.close()
        plugin, is_first = self._strategy.checkpoint_io, self._strategy.is_global_zero
        if self._is_stock:
            if storage_options is not None:
                raise TypeError("`storage_options` are for a `CheckpointIO` of your own, and there is none.")
            in_background = type(plugin) is AsyncCheckpointIO and self._may_go_on
            return self._write(checkpoint, path, self._engine.snapshot_room_bytes() if in_background else None)
        self.check_plugin()
        with failing_together(self.exchange, SAVING):
            if is_first:
                plugin.save_checkpoint(archive.with_plain_tensors(checkpoint), path, storage_options=storage_options)

    @contextmanager
    def in_the_foreground(self) -> Iterator[None]:
        """Make the saves in this block synchronous, because the process may be ended right after them."""
        self._may_go_on = False
        try:
            yield
        finally:
            self._may_go_on = True

    def finish_saving(self, quietly: bool = False) -> None:
        """Wait for a background save, and raise its error on all ranks. With `quietly`, only wait, on this rank."""
        saving, self._saving = self._saving, None
        if saving is not None:
            with suppress(Exception) if quietly else failing_together(self.exchange, f"{SAVING} in the background"):
                saving.wait()

    def remove(self, path: str | Path) -> None:
        """Delete a checkpoint, after any background save has succeeded. Not collective."""
        if not self._strategy.is_global_zero:
            return
        if not self._is_stock:
            self._strategy.checkpoint_io.remove_checkpoint(path)
        elif self._saving is not None:
            self._saving.then(partial(files.remove, path))
        else:
            files.remove(path)

    def load(
        self, path: str | Path, weights_only: bool | None, restored: Collection[str] | None = reading.TRAINERS_PARTS
    ) -> dict[str, Any]:
        """Open a checkpoint. The `restored` entries (all, for None) may stay on disk until they are read."""
        self.finish_saving()
        if weights_only is None and str(path) == self._finders_path:
            weights_only = False  # A finder is going back to what this process has just saved, whatever that held.
        local = files.local_path(path)
        is_sharded = local is not None and (local / files.INDEX).exists()
        is_ours = is_sharded or (self._is_stock and not str(path).startswith(("http://", "https://")))
        if any(self.exchange(reading.LOADING, is_ours)):  # A rank that does not see the folder must say so in step.
            return reading.load(path, weights_only, self.exchange, restored)
        with failing_together(self.exchange, reading.LOADING):
            checkpoint = self._strategy.checkpoint_io.load_checkpoint(path, weights_only=weights_only)
            extension.check_version(checkpoint, path)
        return checkpoint

    def exchange(self, what: str, value: Any) -> list[Any]:
        """Exchange `value` among the ranks. Before they are launched, return it alone instead of launching them."""
        return self._engine.join_world().exchange(what, value) if torch.distributed.is_initialized() else [value]

    def _write(self, checkpoint: dict[str, Any], path: str | Path, room_bytes: int | None) -> None:
        rank = self._strategy.global_rank
        job = writing.prepare(checkpoint, rank, self.exchange) if self._is_sharded else SingleSave(checkpoint, rank)
        if room_bytes is None or not self._has_room_for(job, room_bytes):
            return job.write(path, self.exchange)
        with failing_together(self.exchange, SAVING):
            job.snapshot()
        # The thread has a group to itself. A single file is rank 0's work alone.
        exchange = exchanging_on(self._engine.join_world().host_group("checkpoints")) if self._is_sharded else alone
        self._saving = Background(partial(job.write, path, exchange), path, self._engine.timeout)

    def _has_room_for(self, job: SingleSave | writing.ShardedSave, room_bytes: int) -> bool:
        with failing_together(self.exchange, SAVING):
            nbytes = job.nbytes
        world = self._engine.join_world()
        needed = sum(theirs for rank, theirs in enumerate(world.exchange(SAVING, nbytes)) if rank in world.node)
        if not (has_room := all(world.exchange(SAVING, needed <= room_bytes))):
            rank_zero_warn(
                "Host memory, or `host_memory`, has no room for a copy of the checkpoint, so it is saved while "
                "training waits instead of in the background."
            )
        return has_room

    @property
    def _is_stock(self) -> bool:
        """Whether the plugin is Lightning's own `TorchCheckpointIO`, which our writer and reader replace."""
        plugin = self._strategy.checkpoint_io
        return type(plugin.checkpoint_io if type(plugin) is AsyncCheckpointIO else plugin) is TorchCheckpointIO
