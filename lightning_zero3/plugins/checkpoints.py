"""What we add to a Trainer's checkpoint, and how its weights and optimizer state get back into the shards."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ParallelStrategy

from lightning_zero3.checkpoint import extension, frozen, masters, matching, pretrained, scales
from lightning_zero3.checkpoint.agreement import failing_together
from lightning_zero3.checkpoint.pages import MappedPages
from lightning_zero3.compat.checkpoint import assembly, folder, naming
from lightning_zero3.engine.engine import Engine
from lightning_zero3.engine.options import read_switch
from lightning_zero3.model.weights import named_weights
from lightning_zero3.plugins.checkpoint_files import CheckpointFiles


class Checkpoints:
    def __init__(
        self, strategy: ParallelStrategy, engine: Engine, exclude_frozen: object, state_dict_type: object
    ) -> None:
        self._strategy, self._engine = strategy, engine
        self.files = CheckpointFiles(strategy, engine, state_dict_type)
        self._excludes_frozen = read_switch("exclude_frozen_parameters", exclude_frozen)
        self._trained: set[str] = set()  # Parameters that may differ from what the model is built with.
        self._first_values: dict[str, frozen.FirstValues] = {}
        self._loaded_path: str | Path = ""  # For errors: Lightning passes on the contents alone.

    def note_first_values(self) -> None:
        if self._excludes_frozen:
            weights = named_weights(self._module, remove_duplicate=False)
            new = {name: weight for name, weight in weights.items() if name not in self._first_values}
            self._first_values |= frozen.first_values(new, self.files.exchange)

    def note_what_is_trained(self) -> None:
        if self._excludes_frozen:
            parameters = self._module.named_parameters(remove_duplicate=False)
            self._trained.update(name for name, parameter in parameters if parameter.requires_grad)

    def save(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any) -> None:
        if "optimizer_states" in checkpoint:  # Masters are training state.
            checkpoint = extension.adding(checkpoint, "masters", dict(self._engine.masters()))
        if "state_dict" in checkpoint:
            checkpoint = extension.adding(checkpoint, "configs", pretrained.records_of(self._module))
        if self._excludes_frozen:
            checkpoint = frozen.leave_out(checkpoint, self._module, self._trained, self._first_values)
        self.files.save(checkpoint, path, storage_options)

    def load(self, path: str | Path, weights_only: bool | None) -> dict[str, Any]:
        self._loaded_path = path
        if any(self.files.exchange("the look for a DeepSpeed checkpoint", folder.is_checkpoint(path))):
            self.files.finish_saving()
            return assembly.load_for_lightning(path, weights_only, self.files.exchange)
        return self.files.load(path, weights_only)

    def restore_module(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        module, path = self._module, self._loaded_path
        with failing_together(self.files.exchange, "the check of a checkpoint's weights"):
            if "state_dict" not in checkpoint:
                raise KeyError(f'{path} has no "state_dict", so it is not a Lightning checkpoint.')
            left_out = frozen.left_out_of(checkpoint)
            weights, their_scales = scales.split_off(module, checkpoint["state_dict"])
            matching.check_module(module, weights, strict, path, left_out)
            if (names := frozen.differing(module, left_out)) and self._strategy.is_global_zero:  # Its values count.
                frozen.report(names, strict, path)
        with MappedPages(), frozen.excusing(module, left_out), scales.loading(module, their_scales):
            module.load_state_dict(weights, strict=strict)
        self._trained.update(checkpoint["state_dict"])  # Loaded weights may differ from those the model is built with.

    def restore_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        optimizers, states = self._strategy.optimizers, checkpoint["optimizer_states"]
        with failing_together(self.files.exchange, "the check of a checkpoint's optimizer state"):
            states = naming.fitted(states, optimizers, self._module)
            matching.check_optimizers(optimizers, states, self._module, self._loaded_path)
        masters.restore(self._module, extension.part(checkpoint, "masters"))
        pages, offloaded = MappedPages(), self._engine.offloaded
        for optimizer, state in zip(optimizers, states, strict=False):
            if id(optimizer) in offloaded:
                offloaded[id(optimizer)].load_state_dict(pages.lazy_state(state))
            else:
                optimizer.load_state_dict(state)
            parameters = self._module.named_parameters(remove_duplicate=False)
            self._trained.update(name for name, parameter in parameters if optimizer.state.get(parameter))

    @property
    def _module(self) -> LightningModule:
        assert self._strategy.lightning_module is not None
        return self._strategy.lightning_module
