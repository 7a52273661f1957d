"""Leaves frozen weights out of a checkpoint, and makes sure on loading that the model has the same ones."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_zero3.checkpoint import extension, matching
from lightning_zero3.checkpoint.agreement import Exchange
from lightning_zero3.model import bnb
from lightning_zero3.model.parameter import binding_of
from lightning_zero3.model.weights import is_quantized_part, layer_of, weights_of
from lightning_zero3.ops.fingerprint import fingerprint
from lightning_zero3.ops.master import Master
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.layout import Span
from lightning_zero3.tensor.view import blank_like, flat_in_order_of

_SAMPLE_NUMEL = 8
# The run that resumes may have another precision: a step of bf16, and the smallest step of fp16.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 2**-7, 2**-24


class FirstValues(NamedTuple):
    """What tells whether a parameter still has the values that it had at set-up."""

    shape: tuple[int, ...]
    version: object
    fingerprints: dict[Span, int]  # Of each rank's part.

    def are_in(self, parameter: Tensor) -> bool:
        """One rank may ask alone, as when it saves after it has failed."""
        if self.version is not None and self.version == _version(parameter):
            return True
        return parameter.shape == self.shape and all(
            fingerprint(_values(parameter, part)) == first for part, first in self.fingerprints.items()
        )


def first_values(parameters: Mapping[str, Tensor], exchange: Exchange) -> dict[str, FirstValues]:
    """Collective."""
    own = {name: (part := _own_part(p), fingerprint(_values(p, part))) for name, p in parameters.items()}
    everyones = exchange("the hashing of the first weights", own)
    return {
        name: FirstValues(p.shape, _version(p), dict([*(each[name] for each in everyones if name in each), own[name]]))
        for name, p in parameters.items()
    }


def leave_out(
    checkpoint: dict[str, Any], module: nn.Module, trained: Collection[str], at_first: Mapping[str, FirstValues]
) -> dict[str, Any]:
    """Replace each frozen weight in the checkpoint by a note of its shape and a few of its values.

    A weight stays if it was `trained` earlier, or has changed in any other way, as a moving average does.
    """
    weights, notes = copy(checkpoint.get("state_dict", {})), {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if parameter.requires_grad or name in trained or (key := _key_of(name)) in trained or key not in weights:
            continue
        parts = {name + suffix: part for suffix, part in weights_of(layer_of(module, name), parameter).items()}
        if parts and all(each in at_first and at_first[each].are_in(part) for each, part in parts.items()):
            notes[key] = _note(layer_of(module, name), parameter)
            del weights[key]
    for key in [key for key in weights if "packed" in notes.get(bnb.weight_of_key(key) or "", ())]:
        del weights[key]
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
        kept = {name: master for name, master in masters.items() if _key_of(name) not in notes}
        checkpoint = checkpoint | {extension.KEY: checkpoint[extension.KEY] | {"masters": kept}}
    return extension.adding(checkpoint | {"state_dict": weights}, "frozen", notes)


def left_out_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the notes of the weights that were left out, except those that a load hook has since supplied."""
    notes = extension.part(checkpoint, "frozen")
    return {name: note for name, note in notes.items() if name not in checkpoint["state_dict"]}


def differing(module: nn.Module, notes: Mapping[str, Any]) -> list[str]:
    """Return the names of the noted weights that the module lacks, or has with other values. Collective."""
    named = module.named_parameters(remove_duplicate=False)
    found = {_key_of(name): (layer_of(module, name), parameter) for name, parameter in named}
    return [key for key, note in notes.items() if key not in found or not _is_as_noted(*found[key], note)]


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
        keys.missing_keys[:] = [name for name in keys.missing_keys if _key_of(name) not in names]

    with module.register_load_state_dict_post_hook(excuse):
        yield


def _key_of(name: str) -> str:
    """Return a parameter's key in `state_dict`, where torch's wrapper for activation checkpointing hides itself."""
    return name.replace("_checkpoint_wrapped_module.", "")


def _note(layer: nn.Module, parameter: Tensor) -> dict[str, Any]:
    """Of a quantized parameter, the sample is taken from its largest part, the packed values."""
    largest = max(weights_of(layer, parameter).values(), key=Tensor.numel, default=None)
    if largest is None:
        return {"shape": list(parameter.shape)}
    # The start would not do: an embedding's is often zeros. At its end are the rows of added tokens.
    middle, end = largest.numel() // 2, max(largest.numel() - _SAMPLE_NUMEL, 0)
    plain = {"shape": list(largest.shape), "sample": _sample(largest, middle), "end": _sample(largest, end)}
    return {"shape": bnb.unpacked_shape(parameter), "packed": plain} if is_quantized_part(largest) else plain


def _is_as_noted(layer: nn.Module, parameter: Tensor, note: Mapping[str, Any]) -> bool:
    if bnb.awaits_packing(parameter):
        return "packed" in note and list(parameter.shape) == note["shape"]
    own = _note(layer, parameter)
    return own.keys() - {"end"} == note.keys() - {"end"} and _are_alike(
        own.get("packed", own), note.get("packed", note)
    )


def _are_alike(own: Mapping[str, Any], note: Mapping[str, Any]) -> bool:
    if own["shape"] != note["shape"] or not _are_close(own["sample"], note["sample"], 0):
        return False
    # By default, transformers gives new rows the mean of the old ones and a trace of noise, which does no harm.
    noise = RELATIVE_TOLERANCE * max(filter(math.isfinite, map(abs, note["sample"])), default=0)
    return "end" not in note or _are_close(own["end"], note["end"], noise)


def _are_close(own: list[float], sample: list[float], noise: float) -> bool:
    return all(
        math.isclose(ours, noted, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE + noise)
        or (math.isnan(ours) and math.isnan(noted))
        for ours, noted in zip(own, sample, strict=True)
    )


def _sample(parameter: Tensor, start: int) -> list[float]:
    part = Span(start, min(parameter.numel(), start + _SAMPLE_NUMEL))
    values = _values(parameter, part) if parameter.is_contiguous() else parameter.detach().flatten()[part.slice]
    return [float(value.real) for value in values.tolist()]


def _own_part(parameter: Tensor) -> Span:
    bound = binding_of(parameter)
    return bound.slot.chunk.weight.piece(bound.slot.span)[1] if bound else Span(0, parameter.numel())


def _version(parameter: Tensor) -> tuple[int, object] | None:
    """Return what stays equal while a parameter is not written, or None if its writes are not seen."""
    if (bound := binding_of(parameter)) is None or bound.backing.own_copy is not None:
        return None
    return None if (weight := bound.slot.chunk.weight).is_exposed else (bound.slot.number, weight.version)


def _values(parameter: Tensor, part: Span) -> Tensor:
    """Return a part of a parameter, in the order of its memory. Of a sharded one, only that part is read."""
    if (bound := binding_of(parameter)) is None or bound.backing.own_copy is not None:
        return flat_in_order_of(blank_like(parameter), parameter)[part.slice]
    chunk, span = bound.slot.chunk, Span(bound.slot.span.start + part.start, bound.slot.span.start + part.stop)
    reader, is_own = chunk.store.reader, part == _own_part(parameter)
    parts = (
        reader.fetch_own(each, span) if is_own else reader.fetch(each, span, HOST).wait() for each in chunk.buffers
    )
    return Master(*parts).value().to(parameter.dtype) if chunk.is_cast else next(parts)
