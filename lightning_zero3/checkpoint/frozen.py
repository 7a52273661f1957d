"""Leaves frozen weights out of a checkpoint, and makes sure on loading that the model has the same ones."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch import Tensor, nn

from lightning_zero3.checkpoint import extension, matching
from lightning_zero3.model.parameter import binding_of
from lightning_zero3.ops.master import Master
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.layout import Span

_SAMPLE_NUMEL = 8
# The run that resumes may have another precision: a step of bf16, and the smallest step of fp16.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 2**-7, 2**-24


def samples_of(module: nn.Module) -> dict[str, list[float]]:
    return {name: _sample(parameter) for name, parameter in module.named_parameters(remove_duplicate=False)}


def leave_out(
    checkpoint: dict[str, Any], module: nn.Module, trained: Collection[str], at_first: Mapping[str, list[float]]
) -> dict[str, Any]:
    """Replace each frozen weight in the checkpoint by a note of its shape and a few of its values.

    A weight stays if it was `trained` earlier, or if its sample differs from `at_first`, as a moving average's does.
    """
    weights, notes = copy(checkpoint.get("state_dict", {})), {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad and name not in trained and name in weights:
            sample = _sample(parameter)
            if sample == at_first.get(name, sample):
                notes[name] = {"shape": list(parameter.shape), "sample": sample}
                del weights[name]
    if not notes:
        return checkpoint
    if extension.UNAVERAGED in checkpoint:
        warnings.warn(
            "`exclude_frozen_parameters` has no effect with `WeightAveraging`, which resumes only from a checkpoint "
            "that has every weight.",
            stacklevel=1,
        )
        return checkpoint
    if masters := extension.part(checkpoint, "masters"):
        kept = {name: master for name, master in masters.items() if name not in notes}
        checkpoint = checkpoint | {extension.KEY: checkpoint[extension.KEY] | {"masters": kept}}
    return extension.adding(checkpoint | {"state_dict": weights}, "frozen", notes)


def left_out_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the notes of the weights that were left out, except those that a load hook has since supplied."""
    notes = extension.part(checkpoint, "frozen")
    return {name: note for name, note in notes.items() if name not in checkpoint["state_dict"]}


def differing(module: nn.Module, notes: Mapping[str, Any]) -> list[str]:
    """Return the names of the noted weights that the module lacks, or has with other values. Collective."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return [name for name, note in notes.items() if name not in parameters or not _is_as_noted(parameters[name], note)]


def report(names: Collection[str], strict: bool, path: object) -> None:
    message = (
        f"The checkpoint {path} was saved without its frozen weights, and the model does not have the ones that it "
        f"was trained with: {matching.listed(names)}."
    )
    if strict:
        raise RuntimeError(
            f"{message} No weight was loaded. Load the same base weights while the model is built, or set "
            "`strict_loading = False` on the module."
        )
    warnings.warn(message, stacklevel=1)


@contextmanager
def excusing(module: nn.Module, names: Collection[str]) -> Iterator[None]:
    """Within the block, a strict `load_state_dict` does not report `names` as missing."""

    def excuse(_: nn.Module, keys: Any) -> None:
        keys.missing_keys[:] = [name for name in keys.missing_keys if name not in names]

    with module.register_load_state_dict_post_hook(excuse):
        yield


def _is_as_noted(parameter: Tensor, note: Mapping[str, Any]) -> bool:
    return list(parameter.shape) == note["shape"] and all(
        math.isclose(ours, noted, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE)
        or (math.isnan(ours) and math.isnan(noted))
        for ours, noted in zip(_sample(parameter), note["sample"], strict=True)
    )


def _sample(parameter: Tensor) -> list[float]:
    """Return a few values from the middle of a parameter. The start would not do: an embedding's is often zeros."""
    middle = Span(parameter.numel() // 2, min(parameter.numel(), parameter.numel() // 2 + _SAMPLE_NUMEL))
    if (bound := binding_of(parameter)) and parameter.is_contiguous():  # Reads only the sample, not the whole weight.
        span = Span(bound.slot.span.start + middle.start, bound.slot.span.start + middle.stop)
        parts = (bound.slot.chunk.store.reader.fetch(buffer, span, HOST).wait() for buffer in bound.slot.chunk.buffers)
        values = Master(*parts).value().to(parameter.dtype)
    else:
        values = parameter.detach().flatten()[middle.slice]
    return [float(value.real) for value in values.tolist()]
