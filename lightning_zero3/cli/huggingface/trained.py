"""The weights of a model as it was trained: those in the checkpoint, and the frozen ones that it left out."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from lightning_zero3.checkpoint import export
from lightning_zero3.checkpoint.matching import listed
from lightning_zero3.cli.huggingface import base_model
from lightning_zero3.cli.huggingface.configs import Repository
from lightning_zero3.cli.huggingface.skeleton import Skeleton
from lightning_zero3.cli.huggingface.weights import Weights, bare_name, main_dtype


class Trained:
    def __init__(
        self,
        model: Skeleton,
        saved: Weights,
        notes: Mapping[str, Any],
        base: Repository | None,
        dtype: torch.dtype | None,
    ) -> None:
        """`saved` and `notes` are the whole checkpoint's. The attributes are the model's, without its prefix."""
        self.saved = {name: saved[model.prefix + name] for name in model.shapes if model.prefix + name in saved}
        self.notes = {  # A hook or a filter leaves no note, and a quantized matrix may have been transposed.
            name: notes.get(model.prefix + name, {}) | {"shape": list(shape)}
            for name, shape in model.shapes.items()
            if name not in self.saved
        }
        self._model, self._base, self._others = model, base, len(saved) - len(self.saved)
        self._run_dtype = main_dtype(entry.tensor for entry in self.saved.values()) or torch.float32
        self._dtype = dtype or self._run_dtype

    def weights(self, names: Iterable[str]) -> Weights:
        names = list(names)
        if not (left_out := [name for name in names if name in self.notes]):
            return {name: self.saved[name] for name in names}
        if self._base is None:
            raise ValueError(f"The checkpoint leaves out frozen weights, {listed(left_out)}. Give --base-model.")
        found = self.saved | self._taken_from(self._base, left_out)
        return {name: found[name] for name in names}

    def beyond_the_adapter(self, in_adapter: Collection[str], stepped: int) -> list[str]:
        """Return warnings if the adapter on its base would not be the trained model. `stepped` parameters had state."""
        parameters = self._parameters()
        leaves_out_frozen = any(note.get("packed") != {} for note in self.notes.values())
        kept = [name for name in self.saved if name in parameters and name not in in_adapter and leaves_out_frozen]
        warnings = []
        if kept or self._has_trained_more(stepped):
            warnings.append(
                f"Weights outside the adapter seem to have been trained{f': {listed(kept)}' * bool(kept)}. The adapter "
                "lacks them, and --merge-lora keeps them."
            )
        return warnings

    def unlike_base(self, in_adapter: Collection[str], was_rewritten: bool) -> list[str]:
        """Return a warning if the base is at hand, and is not the model that the adapter was trained on."""
        if self._base is None:
            return []
        base = replace(self._base, downloads=False)
        noted = [name for name, note in self.notes.items() if "sample" in note and ".original_module." not in name]
        if noted:
            try:  # Every name and shape, but few values.
                found = self._taken_from(base, noted)
                for name in _one_of_each_kind(noted):
                    export.read(found[name])
            except ValueError as error:
                return [f"The adapter may not suit its base. {error}"]
        elif not was_rewritten:
            with suppress(ValueError):  # It is elsewhere, or quantized.
                verdicts = self._compare(base, in_adapter)
                if unlike := [name for name, is_same in verdicts.items() if not is_same]:
                    return [f"The adapter may not suit its base. {base.name!r} has other values in {listed(unlike)}."]
        return []

    def confirms_base(self, stepped: int) -> bool:
        """Say whether anything in the checkpoint shows that the base is its own. Raise if it shows the opposite."""
        if any("sample" in note for note in self.notes.values()):  # Each is checked as it is read.
            return True
        assert self._base is not None
        verdicts = self._compare(self._base)
        if verdicts and not any(verdicts.values()) and not self._has_trained_more(stepped):
            raise base_model.not_the_base(self._base, f"its {listed(verdicts)} have other values")
        return any(verdicts.values())

    def _compare(self, base: Repository, ignored: Collection[str] = ()) -> dict[str, bool]:
        """Say of some frozen matrices that the checkpoint has whether the base has them too."""
        frozen = [name for name, each in self._parameters().items() if each.ndim > 1 and not each.requires_grad]
        names = _one_of_each_kind(name for name in frozen if name in self.saved and name not in ignored)
        matrices = {bare_name(name): self.saved[name] for name in names}
        return base_model.compare(self._model.bare, matrices, base, self._run_dtype)

    def _parameters(self) -> dict[str, Any]:
        """Those of a model with an adapter, whose `requires_grad` says what that trains. Otherwise there are none."""
        adapted = self._model.adapted
        return {} if adapted is None else dict(adapted.get_base_model().named_parameters())

    def _has_trained_more(self, stepped: int) -> bool:
        return stepped > sum(parameter.requires_grad for parameter in self._parameters().values()) + self._others

    def _taken_from(self, base: Repository, names: list[str]) -> Weights:
        notes = {bare_name(name): self.notes[name] for name in names}
        found = base_model.left_out(self._model.bare, notes, base, self._run_dtype)
        cast = {id(e): replace(e, dtype=self._dtype) if e.dtype.is_floating_point else e for e in found.values()}
        return {name: cast[id(found[bare_name(name)])] for name in names}


def _one_of_each_kind(names: Iterable[str]) -> list[str]:
    """The last layer's, since whatever is done to some layers is mostly done to that one."""
    return list({re.sub(r"\d+", "", name): name for name in names}.values())
