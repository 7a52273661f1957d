"""Named weights whose values are read or computed only when they are written, so that no model is whole in memory."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from lightning_zero3.checkpoint.export import Entry
from lightning_zero3.storage.host import trim_heap
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.sharded import wrap
from lightning_zero3.tensor.source import Backing, Source

Weights = dict[str, Entry]  # Tied names have the same object. The keys count, and not the entries' own names.
Compute = Callable[[], Mapping[str, Tensor]]


PEFT_PREFIX = "base_model.model."
_WRAPPED = re.compile(r"(?<=\.)(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\.")


def bare_name(name: str) -> str:
    """Return what a weight that PEFT has wrapped is called in the model without adapters."""
    return _WRAPPED.sub("", name)


def computed(blanks: Mapping[str, Tensor], compute: Compute) -> Weights:
    """Return weights with the shapes and dtypes of `blanks`, which one call of `compute` makes together."""
    unread: dict[str, Tensor] = {}

    def take(name: str) -> Tensor:
        if name not in unread:
            trim_heap(blanks[name].nbytes)
            unread.update((each, values) for each, values in compute().items() if each in blanks)
        return unread.pop(name)

    def entry(name: str, like: Tensor) -> Entry:
        source = Source(name, like.numel(), _Computed(like.dtype, lambda: take(name)))
        return Entry(name, wrap(source, blank(like.shape, like.dtype), HOST), None, like.dtype)

    return {name: entry(name, like) for name, like in blanks.items()}


def blank(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def blanks_of(weights: Weights) -> dict[str, Tensor]:
    return {name: blank(entry.tensor.shape, entry.dtype) for name, entry in weights.items()}


def main_dtype(tensors: Iterable[Tensor]) -> torch.dtype | None:
    """Return the floating-point dtype that has the most elements."""
    numels: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        numels[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    return max(+numels, key=numels.__getitem__, default=None)


class _Computed(Backing):
    def __init__(self, dtype: torch.dtype, take: Callable[[], Tensor]) -> None:
        self.dtype, self._take = dtype, take

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._take().detach().to(device, dtype).flatten()
